"""The memory of verl's training engines, from their settings and the parameters that a rank holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from verl_sglang_fast.memory import estimates
from verl_sglang_fast.memory.estimates import ModelDims
from verl_sglang_fast.memory.inputs import ParameterCounts
from verl_sglang_fast.memory.job import Model

ROLES = {"actor": "actor_rollout_ref.actor", "ref": "actor_rollout_ref.ref", "critic": "critic"}
_ITEMSIZES = {"fp8": 1, "bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2}


@dataclass(frozen=True)
class Role:
    name: str
    job: Any
    ranks: int

    @property
    def node(self) -> Any:
        return self.job.critic if self.name == "critic" else self.job.actor_rollout_ref[self.name]

    @property
    def engine_key(self) -> str:
        """verl names the FSDP engine's settings differently for each role."""
        strategy = self.node.strategy
        return next(key for key in (strategy, "fsdp_config", "fsdp") if key in self.node)

    @property
    def engine(self) -> Any:
        return self.node[self.engine_key]

    def size(self, kind: str) -> int:
        """Of one kind of Megatron's parallelism. ETP follows TP unless it is set."""
        default = self.size("tensor_model") if kind == "expert_tensor" else 1
        return int(self.engine.get(f"{kind}_parallel_size") or default)

    @property
    def parallel_kinds(self) -> int:
        """How many sets of NCCL communicators it will open in its first step."""
        model_parallel = [self.size(kind) for kind in ("tensor_model", "pipeline_model", "context")]
        others = self.size("expert_model"), self.size("expert_tensor"), self.data_size
        return sum(size > 1 for size in (*model_parallel, *others))

    @property
    def data_size(self) -> int:
        return max(1, self.ranks // (self.size("tensor_model") * self.size("pipeline_model") * self.size("context")))


def model_of(role: Role, share: ParameterCounts, dims: ModelDims) -> Model:
    tensors = _megatron_tensors(role, share) if role.engine_key == "megatron" else _sharded_tensors(role, share)
    return replace(
        tensors,
        activations=_activations(role, share, dims, 1.0),
        likely_activations=_activations(role, share, dims, estimates.SHORTEST_LIKELY),
    )


def _megatron_tensors(role: Role, share: ParameterCounts) -> Model:
    engine, trained = role.engine, share.dense + share.expert
    parameters, stay = _itemsize(engine.dtype) * (trained + share.frozen), not engine.param_offload
    if role.name == "ref":
        return Model(role.name, parameters, parameters_stay=stay)

    owned = trained
    if engine.use_distributed_optimizer:
        stage = role.ranks // role.size("pipeline_model")
        expert_replicas = max(1, stage // (role.size("expert_model") * role.size("expert_tensor")))
        owned = share.dense // max(1, stage // role.size("tensor_model")) + share.expert // expert_replicas
    optim = {**role.node.optim, **(role.node.optim.get("override_optimizer_config") or {})}
    narrow = optim.get("use_precision_aware_optimizer")
    gradient, first, second = (
        _itemsize(optim.get(f"{name}_dtype")) if narrow else 4 for name in ("main_grads", "exp_avg", "exp_avg_sq")
    )
    if (wide := (engine.override_ddp_config or {}).get("grad_reduce_in_fp32")) is not None:
        gradient = 4 if wide else 2
    on_host = int(owned * optim.get("optimizer_offload_fraction", 0)) if optim.get("optimizer_cpu_offload") else 0
    masters, moments = 4 * (owned - on_host), (first + second) * (owned - on_host)
    if narrow:  # that optimizer makes its own masters, at its first step
        masters, moments = 0, masters + moments
    return Model(
        role.name,
        parameters,
        gradient * trained,
        masters,
        moments,
        on_host=16 * on_host,  # masters, gradients and both moments, in fp32
        parameters_stay=stay,
        gradients_stay=stay,
        optimizer_stays=not engine.optimizer_offload,
    )


def _sharded_tensors(role: Role, share: ParameterCounts) -> Model:
    """FSDP, and the engines that are built on it. Gradients go at the end of each step."""
    engine, itemsize = role.engine, _itemsize(role.engine.get("model_dtype"))
    trained = itemsize * (share.dense + share.expert)
    parameters = trained + itemsize * share.frozen
    if role.name == "ref":
        return Model(role.name, 0, on_host=parameters)
    if engine.get("offload_policy"):
        return Model(role.name, 0, on_host=parameters + 3 * trained)
    return Model(
        role.name,
        parameters,
        trained,
        moments=2 * trained,
        parameters_stay=not engine.param_offload,
        gradients_stay=False,
        optimizer_stays=not engine.optimizer_offload,
    )


def _activations(role: Role, share: ParameterCounts, dims: ModelDims, fullness: float) -> int:
    """The peak of its passes, when sequences are that share of their greatest length."""
    node, rollout = role.node, role.job.actor_rollout_ref.rollout
    length = fullness * (rollout.prompt_length + rollout.response_length)
    tp, stages = role.size("tensor_model"), role.size("pipeline_model")
    split = role.size("context") * role.size("ulysses_sequence")
    last = share.stage == stages - 1

    def micro_batch(settings: Any, prefix: str, dynamic: bool) -> int:
        """In tokens, of which tensor parallelism leaves each rank an equal part."""
        if dynamic:
            return int(settings[f"{prefix}_max_token_len_per_gpu"]) // tp
        return ceil((settings.get(f"{prefix}_micro_batch_size_per_gpu") or 1) * length / split / tp)

    def forward(tokens: int) -> int:
        return estimates.layer_activations(dims, tokens) + last * estimates.logits(dims, tokens)

    scoring = 0
    if role.name != "critic":
        settings = node if role.name == "ref" else rollout
        scoring = forward(micro_batch(settings, "log_prob", settings.log_prob_use_dynamic_bsz))
    if role.name == "ref":
        return scoring

    tokens = micro_batch(node, "ppo", node.use_dynamic_bsz)
    mini_batch = ceil(node.ppo_mini_batch_size * rollout.n * length / role.data_size / split / tp)
    in_flight = min(tokens * (stages - share.stage), max(tokens, mini_batch))
    if role.engine_key == "megatron":
        recomputes = role.engine.override_transformer_config.get("recompute_granularity") == "full"
    else:
        recomputes = role.job.actor_rollout_ref.model.enable_gradient_checkpointing
    saved = estimates.layer_input if recomputes else estimates.layer_activations
    return max(scoring, (share.layers or dims.layers) * saved(dims, in_flight) + forward(tokens))


def _itemsize(dtype: object) -> int:
    return _ITEMSIZES.get(str(dtype), 4)
