"""A verl job in the terms that we need. `config` makes one from verl's config, and nothing else reads that."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.options import Options

ROLES = {"actor": "actor_rollout_ref.actor", "ref": "actor_rollout_ref.ref", "critic": "critic"}
"""Where each model's settings are, for messages and remedies."""
DEFAULT_FRACTION = 0.5
"""verl's. We tune it, unless the user has typed it."""
NO_ENGINE = "no engine"
"""For `plan`, the mode of a trainer's GPUs when all replicas are on others."""


@dataclass(frozen=True)
class RolloutSpec:
    """One group of engine replicas, and the model that they serve."""

    options: Options
    model_path: str
    use_shm: bool
    trust_remote_code: bool
    tp: int
    dp: int
    ep: int
    pp: int
    own_nodes: int
    """Those that hold standalone replicas."""
    own_gpus_per_node: int
    dtype: str
    quantization: str | None
    sglang_arguments: Mapping[str, Any]
    """The user's own."""
    fraction: float | None
    """The user's `gpu_memory_utilization`, or None if we choose."""
    has_default_fraction: bool
    """The config holds verl's 0.5, which can stand if we cannot choose."""
    prompt_length: int
    response_length: int
    max_model_len: int | None
    max_num_seqs: int | None
    samples: int
    """For each prompt."""
    multi_turn: bool
    enforce_eager: bool
    frees_cache: bool
    lora: Literal["adapter", "merged"] | None
    lora_rank: int
    lora_targets: tuple[str, ...]
    """As SGLang names them."""
    has_draft: bool
    trains_draft: bool
    """The draft model is the trainer's own MTP layer, and not a model from elsewhere or a table of n-grams."""
    draft_arguments: Mapping[str, object]
    """Those that verl gives SGLang for MTP."""
    replays_routes: bool
    disaggregated_sizes: tuple[int, ...]
    """Of a replica's engine for prefill and those for decode, if it has such. `tp` is then their common divisor."""
    checkpoint_backend: str
    checkpoint_bucket_mb: int

    @property
    def engine_size(self) -> int:
        return self.tp * self.dp

    @property
    def attention_groups(self) -> int:
        """With DP attention, each has a KV cache of its own."""
        return self.dp if self.sglang_arguments.get("enable_dp_attention") else 1

    @property
    def needs_tuning(self) -> bool:
        """The config asks for `auto`, and so has no fraction to fall back on."""
        return self.fraction is None and not self.has_default_fraction

    @property
    def sequence_length(self) -> int:
        return self.prompt_length + self.response_length


@dataclass(frozen=True)
class MicroBatch:
    """For one GPU."""

    sequences: int
    max_tokens: int | None
    dynamic: bool
    """Then `max_tokens` counts, and not `sequences`."""


@dataclass(frozen=True)
class OptimizerSpec:
    name: str
    distributed: bool
    precision_aware: bool
    gradient_itemsize: int
    moments_itemsize: int
    """Of both together."""
    on_cpu: bool
    """It is Megatron's optimizer for the CPU, whatever its `host_fraction`."""
    host_fraction: float
    """Of the parameters, whose optimizer state is on the host."""


@dataclass(frozen=True)
class ModelSpec:
    """One model in the trainer's processes: the actor, the reference or the critic."""

    role: str
    strategy: str
    section: str
    """The key under its role that holds the settings of its back end, such as `megatron`."""
    ranks: int
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    vpp: int | None
    ulysses: int
    fsdp_size: int
    itemsize: int
    param_offload: bool
    optimizer_offload: bool
    fsdp_offload_policy: bool
    megatron_fsdp: bool
    uses_mbridge: bool
    """And not Megatron-Bridge."""
    registers_buffers: bool
    """Megatron's `nccl_ub`."""
    transformer: Mapping[str, Any]
    """Megatron's `override_transformer_config`."""
    has_mtp: bool
    fuses_logits: bool
    recomputes: bool
    optimizer: OptimizerSpec
    mini_batch: int
    """In prompts."""
    training: MicroBatch
    scoring: MicroBatch
    """For log-probabilities."""
    saves: tuple[str, ...]
    """The contents of its checkpoints."""
    saves_shards: bool
    """Its `model` is not in Hugging Face's format."""

    @property
    def is_megatron(self) -> bool:
        return self.strategy == "megatron"

    @property
    def data_size(self) -> int:
        return max(1, self.ranks // (self.tp * self.pp * self.cp))

    @property
    def sequence_split(self) -> int:
        """The ranks that share one sequence. verl multiplies a micro-batch's limit of tokens by this."""
        return self.cp * self.ulysses

    @property
    def quantized_by(self) -> str | None:
        """The setting, if any, under which it holds its parameters as Transformer Engine's quantized tensors."""
        for setting in ("fp8_param", "fp4_param"):
            if self.is_megatron and self.transformer.get(setting):
                return setting
        return None


@dataclass(frozen=True)
class TrainerSpec:
    nodes: int
    gpus_per_node: int
    models: Mapping[str, ModelSpec]
    """By role, whether or not the job uses that role."""
    roles: tuple[str, ...]
    """Those for which the job builds a model."""
    prompts_at_once: int | None
    """The most that the trainer has the engines work on together. None if only the engines limit that."""
    prompts_per_step: int
    shares_gpus: bool
    """With engines."""
    synchronous: bool
    """Each step generates, scores, trains and syncs, in that order."""
    hosts_reward_model: bool
    """It takes the trainer's GPUs between the engines' sleep and the first pass. A teacher always has its own."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def actor(self) -> ModelSpec:
        return self.models["actor"]

    @property
    def micro_batches(self) -> dict[str, tuple[ModelSpec, MicroBatch]]:
        """Of each pass of a step, by how its keys begin."""
        batches = {}
        for role in self.roles:
            model = self.models[role]
            if role == "ref":
                batches[f"{ROLES[role]}.log_prob"] = model, model.scoring
            else:
                batches[f"{ROLES[role]}.ppo"] = model, model.training
        batches[f"{ROLLOUT}.log_prob"] = self.actor, self.actor.scoring
        return batches


@dataclass(frozen=True)
class Origin:
    """The config that a spec came from, so that a remedy can be tried on it."""

    config: DictConfig
    parse: Callable[[DictConfig], JobSpec]

    def changed(self, settings: Mapping[str, object]) -> JobSpec:
        config = pickle.loads(pickle.dumps(self.config))  # much quicker than a deep copy, and a search makes dozens
        for key, value in settings.items():
            OmegaConf.update(config, key, value, force_add=True)
        return self.parse(config)

    def not_yet(self, settings: Mapping[str, object]) -> dict[str, object]:
        """Those that would change the config."""
        absent = object()
        return {
            key: value for key, value in settings.items() if OmegaConf.select(self.config, key, default=absent) != value
        }

    def has(self, key: str) -> bool:
        absent = object()
        return OmegaConf.select(self.config, key, default=absent) is not absent


@dataclass(frozen=True)
class JobSpec:
    rollout: RolloutSpec
    trainer: TrainerSpec | None = None
    """None unless these replicas share their GPUs with it."""
    mode: str = "hybrid"
    """The value of verl's RolloutMode, or `NO_ENGINE`."""
    gets_syncs: bool = True
    """Reward models and teachers do not."""
    wakes_at_once: bool = False
    """SGLang cannot wake its weights without its KV cache."""
    origin: Origin | None = field(default=None, compare=False, repr=False)

    @property
    def why_not_drop(self) -> str | None:
        """Why sleep must not throw the engine's weights away, if it must not."""
        if not self.gets_syncs:
            return "no sync ever rewrites its weights"
        if self.rollout.lora == "adapter":
            return "LoRA is served as an adapter"
        if self.mode == "colocated":
            return "it wakes without a sync"
        return None
