"""Parse verl's config into a `JobSpec`. A key that a release lacks takes the value that describes that release."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import gcd
from typing import Any, Literal, Protocol

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.names import RECOMPUTES_UNDER_FSDP, ROLLOUT
from verl_sglang_fast.glue.verl.spec import (
    DEFAULT_FRACTION,
    ROLES,
    JobSpec,
    MicroBatch,
    ModelSpec,
    OptimizerSpec,
    Origin,
    RolloutSpec,
    TrainerSpec,
)
from verl_sglang_fast.options import PREFIX, Options

TYPED_FRACTION = "custom._has_typed_fraction"
"""Under the rollout. It is set where the command line is known, since the config alone does not show it."""
_LAYER_COUNTS = ("num_layers", "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_ITEMSIZES = {"fp8": 1, "bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2}


class Section(Protocol):
    """A part of verl's config: Hydra's node, one of verl's dataclasses, or a dict."""

    def get(self, key: str, /) -> Any: ...


def parse_job(config: DictConfig) -> JobSpec:
    """For the replicas that share their GPUs with the trainer. Bad values are left to `option_faults`."""
    rollout = parse_rollout(setting(config, ROLLOUT), setting(config, "actor_rollout_ref.model"))
    return JobSpec(rollout, parse_trainer(config), origin=Origin(config, parse_job))


def parse_rollout(rollout: Section, model: Section) -> RolloutSpec:
    options = Options()
    fraction = None
    with suppress(ConfigError):
        options = Options.from_custom(rollout.get("custom"))
    with suppress(ConfigError):
        fraction = _users_fraction(rollout)
    targets = setting(model, "target_modules", "all-linear")
    agent_loop = setting(rollout, "agent.default_agent_loop", "single_turn_agent")
    tp = _size(rollout, "tensor_model_parallel_size")
    disaggregated_sizes: tuple[int, ...] = ()
    if setting(rollout, "disaggregation.enabled"):
        decode = _size(rollout, "disaggregation.decode_tensor_model_parallel_size", default=tp)
        disaggregated_sizes = (tp, *[decode] * _size(rollout, "disaggregation.decode_replicas"))
    return RolloutSpec(
        options=options,
        model_path=str(setting(model, "path", "")),
        use_shm=bool(setting(model, "use_shm")),
        trust_remote_code=bool(setting(model, "trust_remote_code")),
        tp=gcd(tp, *disaggregated_sizes),
        dp=_size(rollout, "data_parallel_size"),
        ep=_size(rollout, "expert_parallel_size"),
        pp=_size(rollout, "pipeline_model_parallel_size"),
        own_nodes=_size(rollout, "nnodes", default=0),
        own_gpus_per_node=_size(rollout, "n_gpus_per_node"),
        dtype=setting(rollout, "dtype", "bfloat16"),
        quantization=setting(rollout, "quantization"),
        sglang_arguments=_plain(rollout, "engine_kwargs.sglang"),
        fraction=fraction,
        has_default_fraction=setting(rollout, "gpu_memory_utilization") == DEFAULT_FRACTION,
        prompt_length=_size(rollout, "prompt_length"),
        response_length=_size(rollout, "response_length"),
        max_model_len=setting(rollout, "max_model_len"),
        max_num_seqs=setting(rollout, "max_num_seqs"),
        samples=_size(rollout, "n"),
        multi_turn=bool(setting(rollout, "multi_turn.enable")) or agent_loop != "single_turn_agent",
        enforce_eager=bool(setting(rollout, "enforce_eager")),
        frees_cache=bool(setting(rollout, "free_cache_engine")),
        lora=_lora(model),
        lora_rank=max(_size(model, "lora_rank", default=0), _size(model, "lora.rank", default=0)),
        lora_targets=("all",) if isinstance(targets, str) else tuple(targets),
        has_draft=_draft_algorithm(rollout) is not None,
        trains_draft=_trains_draft(rollout, model),
        draft_arguments=_draft_arguments(rollout),
        replays_routes=bool(setting(rollout, "enable_rollout_routing_replay")),
        disaggregated_sizes=disaggregated_sizes,
        checkpoint_backend=setting(rollout, "checkpoint_engine.backend", "naive"),
        checkpoint_bucket_mb=setting(rollout, "checkpoint_engine.update_weights_bucket_megabytes", 0),
    )


def parse_trainer(config: DictConfig) -> TrainerSpec:
    nodes = _size(config, "trainer.nnodes")
    gpus_per_node = _size(config, "trainer.n_gpus_per_node")
    prompts = max(_size(config, "data.train_batch_size"), _size(config, "data.gen_batch_size"))
    validates = setting(config, "trainer.val_before_train", True) or setting(config, "trainer.test_freq", 0) > 0
    mode = setting(config, "trainer.v1.trainer_mode", "sync") if setting(config, "trainer.use_v1") else "sync"
    overlaps_steps = mode != "sync" or "async_training" in config
    models = {role: _parse_model(config, role, nodes * gpus_per_node) for role in ROLES}
    reward_model = setting(config, "reward.reward_model")
    return TrainerSpec(
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        models=models,
        roles=_roles(config),
        prompts_at_once=None if validates or overlaps_steps else prompts,
        prompts_per_step=prompts,
        shares_gpus=bool(setting(config, "actor_rollout_ref.hybrid_engine", True)),
        synchronous=not overlaps_steps,
        hosts_reward_model=bool(setting(reward_model, "enable") and not setting(reward_model, "enable_resource_pool")),
    )


def option_faults(rollout: Section) -> Iterator[str]:
    """What is wrong with our own settings, whatever the job."""
    try:
        Options.from_custom(rollout.get("custom"))
    except ConfigError as error:
        yield str(error)
    try:
        _users_fraction(rollout)
    except ConfigError as error:
        yield str(error)
    for key in ("engine_kwargs", "engine_kwargs.sglang"):
        value = setting(rollout, key, {})
        if not isinstance(value, Mapping):
            example = f"+{ROLLOUT}.engine_kwargs.sglang.page_size=1"
            yield f"{ROLLOUT}.{key} is {value!r}, but it holds settings. Write, for example, {example}"
    if setting(rollout, f"engine_kwargs.{ROLLOUT_NAME}"):
        yield (
            f"verl ignores {ROLLOUT}.engine_kwargs.{ROLLOUT_NAME}. SGLang's arguments stay under "
            f"{ROLLOUT}.engine_kwargs.sglang, and our options go under {PREFIX}."
        )


def size_faults(config: DictConfig) -> Iterator[str]:
    """The counts of nodes, GPUs, ranks and layers that are not whole numbers."""
    required = "trainer.nnodes", "trainer.n_gpus_per_node", f"{ROLLOUT}.tensor_model_parallel_size"
    sizes = {key: setting(config, key) for key in required}
    megatron = f"{ROLES['actor']}.megatron"
    for section in (ROLLOUT, megatron, f"{megatron}.override_transformer_config"):
        value = setting(config, section, {})
        if not isinstance(value, Mapping):
            yield f"{section} is {value!r}, but it holds settings. Write +{section}.NAME=VALUE."
        for name in _plain(config, section, resolve=False):
            if name.endswith("_parallel_size") or name in _LAYER_COUNTS:
                sizes.setdefault(f"{section}.{name}", setting(config, f"{section}.{name}", 1))
    for key, size in sizes.items():
        if not _is_size(size):
            yield f"{key} is {size!r}. Use a whole number of 1 or more."
    own_nodes = setting(config, f"{ROLLOUT}.nnodes", 0)
    if type(own_nodes) is not int or own_nodes < 0:
        yield f"{ROLLOUT}.nnodes is {own_nodes!r}. Use a whole number."


def setting(section: Section | None, key: str, default: object = None) -> Any:
    """The value under a dotted key, or `default` if that is absent or null."""
    value: Any = section
    for name in key.split("."):
        try:
            value = value.get(name) if hasattr(value, "get") else None
        except (InterpolationResolutionError, MissingMandatoryValue):  # verl says so, if the job needs this value
            return default
    return default if value is None else value


def _roles(config: DictConfig) -> tuple[str, ...]:
    """As verl's `need_reference_policy` and `need_critic` decide, which take ten seconds to import."""
    roles = ["actor"]
    needs_kl = setting(config, "algorithm.use_kl_in_reward") or setting(config, f"{ROLES['actor']}.use_kl_loss")
    if needs_kl and not _lora(setting(config, "actor_rollout_ref.model")):  # with LoRA it is the actor itself
        roles.append("ref")
    if setting(config, "critic.enable", setting(config, "algorithm.adv_estimator") == "gae"):
        roles.append("critic")
    return tuple(roles)


def _parse_model(config: DictConfig, role: str, ranks: int) -> ModelSpec:
    model = setting(config, ROLES[role], {})
    strategy = setting(model, "strategy", "")
    # verl names FSDP's settings differently for each role.
    section = next((key for key in (strategy, "fsdp_config", "fsdp") if key in model), strategy)
    backend = setting(model, section, {})
    transformer = _plain(backend, "override_transformer_config")
    turbo = setting(backend, "turbo_config") if strategy == "fsdp_turbo" else None
    if strategy == "megatron":
        itemsize = _itemsize(setting(backend, "dtype", "bfloat16"))
        recomputes = transformer.get("recompute_granularity") == "full"
    else:
        itemsize = _itemsize(setting(backend, "model_dtype"))
        recomputes = bool(setting(config, RECOMPUTES_UNDER_FSDP) or setting(turbo, "memory.recompute"))
    tp = _size(backend, "tensor_model_parallel_size")
    ulysses = max(_size(each, "ulysses_sequence_parallel_size") for each in (backend, model))  # the latter is older
    ulysses = max(ulysses, setting(turbo, "distributed.ulysses_parallel_size", 1))
    has_mtp = bool(setting(config, "actor_rollout_ref.model.mtp.enable"))
    scorer = model if role == "ref" else setting(config, ROLLOUT)
    return ModelSpec(
        role=role,
        strategy=strategy,
        section=section,
        ranks=ranks,
        tp=tp,
        pp=_size(backend, "pipeline_model_parallel_size"),
        cp=_size(backend, "context_parallel_size"),
        ep=_size(backend, "expert_model_parallel_size"),
        etp=_size(backend, "expert_tensor_parallel_size", default=tp),
        vpp=setting(backend, "virtual_pipeline_model_parallel_size"),
        ulysses=1 if strategy == "megatron" else ulysses,
        fsdp_size=setting(backend, "fsdp_size", -1),
        itemsize=itemsize,
        param_offload=bool(setting(backend, "param_offload")),
        optimizer_offload=bool(setting(backend, "optimizer_offload")),
        fsdp_offload_policy=bool(setting(backend, "offload_policy")),
        megatron_fsdp=bool(setting(backend, "use_megatron_fsdp")),
        uses_mbridge=bool(setting(backend, "vanilla_mbridge")),
        registers_buffers=bool(setting(backend, "override_ddp_config.nccl_ub")),
        transformer=transformer,
        has_mtp=has_mtp,
        fuses_logits=bool(setting(config, "actor_rollout_ref.model.use_fused_kernels"))
        and not has_mtp
        and role != "critic",
        recomputes=recomputes,
        optimizer=_parse_optimizer(setting(model, "optim", {}), backend),
        mini_batch=_size(model, "ppo_mini_batch_size"),
        training=_parse_micro_batch(model, "ppo", dynamic="use_dynamic_bsz"),
        scoring=_parse_micro_batch(scorer, "log_prob", dynamic="log_prob_use_dynamic_bsz"),
        saves=tuple(setting(model, "checkpoint.save_contents", ())),
        saves_shards=strategy != "megatron" or bool(setting(backend, "use_dist_checkpointing")),
    )


def _parse_optimizer(optim: Section, backend: Section) -> OptimizerSpec:
    def chosen(name: str, default: object = None) -> Any:
        return setting(optim, f"override_optimizer_config.{name}", setting(optim, name, default))

    precision_aware = bool(chosen("use_precision_aware_optimizer"))
    gradient = 4
    moments = 8
    if precision_aware:
        gradient = _itemsize(chosen("main_grads_dtype"))
        moments = _itemsize(chosen("exp_avg_dtype")) + _itemsize(chosen("exp_avg_sq_dtype"))
    in_fp32 = setting(backend, "override_ddp_config.grad_reduce_in_fp32")
    if in_fp32 is not None:
        gradient = 4 if in_fp32 else 2
    return OptimizerSpec(
        name=setting(optim, "optimizer", "adam"),
        distributed=bool(setting(backend, "use_distributed_optimizer")),
        precision_aware=precision_aware,
        gradient_itemsize=gradient,
        moments_itemsize=moments,
        on_cpu=bool(chosen("optimizer_cpu_offload")),
        host_fraction=chosen("optimizer_offload_fraction", 0) if chosen("optimizer_cpu_offload") else 0,
    )


def _parse_micro_batch(section: Section, prefix: str, dynamic: str) -> MicroBatch:
    return MicroBatch(
        sequences=_size(section, f"{prefix}_micro_batch_size_per_gpu"),
        max_tokens=setting(section, f"{prefix}_max_token_len_per_gpu"),
        dynamic=bool(setting(section, dynamic)),
    )


def _users_fraction(rollout: Section) -> float | None:
    name = "engine_kwargs.sglang.mem_fraction_static"
    value = setting(rollout, name)
    if value is None:
        name = "gpu_memory_utilization"
        value = setting(rollout, name)
        if value in (None, "auto") or (value == DEFAULT_FRACTION and not setting(rollout, TYPED_FRACTION)):
            return None
    if type(value) not in (int, float) or not 0 < value <= 1:
        raise ConfigError(
            f"{ROLLOUT}.{name} is {value!r}. Use a fraction above 0 and up to 1, or just gpu_memory_utilization=auto."
        )
    return float(value)


def _lora(model: Section) -> Literal["adapter", "merged"] | None:
    if not (setting(model, "lora_rank") or setting(model, "lora.rank")):
        return None
    return "merged" if setting(model, "lora.merge") else "adapter"


def _draft_algorithm(rollout: Section) -> str | None:
    if setting(rollout, "mtp.enable") and setting(rollout, "mtp.enable_rollout"):
        return str(setting(rollout, "mtp.speculative_algorithm"))
    return setting(rollout, "engine_kwargs.sglang.speculative_algorithm") or None


def _draft_arguments(rollout: Section) -> dict[str, object]:
    if not (setting(rollout, "mtp.enable") and setting(rollout, "mtp.enable_rollout")):
        return {}
    names = (f"speculative_{name}" for name in ("algorithm", "num_steps", "eagle_topk", "num_draft_tokens"))
    return {name: setting(rollout, f"mtp.{name}") for name in names}


def _trains_draft(rollout: Section, model: Section) -> bool:
    own_files = setting(rollout, "engine_kwargs.sglang.speculative_draft_model_path")
    if not setting(rollout, "mtp.enable") or own_files not in (None, setting(model, "path")):
        return False
    return str(_draft_algorithm(rollout)).upper() in ("EAGLE", "NEXTN")


def _plain(section: Section, key: str, resolve: bool = True) -> dict[str, Any]:
    value = setting(section, key, {})
    if isinstance(value, DictConfig):
        value = OmegaConf.to_container(value, resolve=resolve)
    return dict(value) if isinstance(value, Mapping) else {}


def _size(section: Section, key: str, default: int = 1) -> int:
    value = setting(section, key)
    return value if _is_size(value) else default


def _is_size(value: object) -> bool:
    return type(value) is int and value >= 1


def _itemsize(dtype: object) -> int:
    return _ITEMSIZES.get(str(dtype), 4)
