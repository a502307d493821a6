"""Every change that this package makes to verl's own functions, from 0.9.0 on.

This runs in the middle of `import verl`, in every process, so on import it only sets hooks and loads nothing heavy.
In a job whose rollout has another name, each hook passes its call on, whatever its arguments are.
"""

from __future__ import annotations

import functools
import inspect
import os
from contextlib import suppress
from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.integrations.seam import Function
from verl_sglang_fast.integrations.verl.names import ROLLOUT, follow, is_ours, our_rollouts, was_ours
from verl_sglang_fast.integrations.verl.v09 import seams
from verl_sglang_fast.integrations.verl.v09.heap import freeze_heap
from verl_sglang_fast.intercept import hydra_job

# The driver tells Ray's workers these through their environment.
_TRUSTS_CODE = "VERL_SGLANG_FAST_TRUSTS_CODE"
_STACK_REPORTED = "VERL_SGLANG_FAST_STACK_REPORTED"
_OFFLOAD = "VERL_SGLANG_FAST_OFFLOAD"
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"

_last_prepared: list[object] = []
_unlogged: list[Any] = []
"""The manager of the last sync to standalone replicas, until its metrics are logged."""


@after_import("verl.workers.rollout.base")
def _register_adapter(module: object) -> None:
    registry = follow(module, "_ROLLOUT_REGISTRY")
    if isinstance(registry, dict):
        registry[ROLLOUT_NAME, "async"] = "verl_sglang_fast.integrations.verl.v09.adapter.FastServerAdapter"


@after_import("verl.workers.rollout.replica")
def _register_replica(module: object) -> None:
    register = follow(module, "RolloutReplicaRegistry.register")
    if callable(register):
        with suppress(TypeError):  # another signature, which the check of the seams reports
            register(name=ROLLOUT_NAME, loader=_load_replica)


@after_import("verl.checkpoint_engine.base")
def _register_checkpoint_engine(module: object) -> None:
    register = follow(module, "CheckpointEngineRegistry.register")
    if callable(register):
        with suppress(TypeError):
            register(ROLLOUT_NAME)(_LazyCheckpointEngine())


class _LazyCheckpointEngine:
    """verl only calls the class and its `build_topology`. Jobs that do neither must not load our sync."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)

    def build_topology(self, *args: Any, **kwargs: Any) -> Any:
        return self._load().build_topology(*args, **kwargs)

    def _load(self) -> Any:
        from verl_sglang_fast.integrations.verl.v09.checkpoint_engine import FastCheckpointEngine

        return FastCheckpointEngine


def _load_replica() -> type:
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    from verl_sglang_fast.integrations.verl.stack import V09, check_stack
    from verl_sglang_fast.log import logger

    for warning in check_stack(V09):  # this process may import other copies than the driver
        if not os.environ.get(_STACK_REPORTED):
            logger.warning("sglang_fast: %s", warning)
    RolloutReplicaRegistry.get("sglang")  # verl prepares SGLang's imports here
    from verl_sglang_fast.integrations.verl.v09.replica import FastReplica

    _log_our_metrics()
    return FastReplica


@seams.REPLICA_CLASS.wrap
def _serve_prefill_and_decode(verls_choice: Function, *args: Any, **kwargs: Any) -> Any:
    """verl's registry has no place for these classes."""
    name, disaggregated = (_argument(key, verls_choice, args, kwargs) for key in ("rollout", "disaggregation_enabled"))
    if name != ROLLOUT_NAME or not disaggregated:
        return verls_choice(*args, **kwargs)
    _load_replica()
    from verl_sglang_fast.integrations.verl.v09.disaggregated import FastPDReplica

    return FastPDReplica


@seams.CHECK_ROLLOUT.wrap
def _allow_prefill_and_decode(verls_check: Function, config: Any, *args: Any, **kwargs: Any) -> Any:
    """verl allows them by the rollout's name. Its configs are frozen."""
    if follow(config, "name") != ROLLOUT_NAME or not config.disaggregation.get("enabled"):
        return verls_check(config, *args, **kwargs)
    vars(config)["name"] = "sglang"
    try:
        return verls_check(config, *args, **kwargs)
    finally:
        vars(config)["name"] = ROLLOUT_NAME


@functools.cache
def _log_our_metrics() -> None:
    """verl drops what a colocated sync returns, but logs whatever this method gives it."""
    from verl_sglang_fast.integrations.verl.v09.metrics import step_metrics

    @seams.SYNC_METRICS.wrap
    def add_ours(verls_metrics: Function, trainer: Any) -> dict[str, float]:
        # Where a job has both kinds, only the standalone replicas get a sync at every step.
        manager = getattr(trainer, "standalone_checkpoint_manager", trainer.checkpoint_manager)
        _unlogged.clear()
        update_s = getattr(trainer, "timing_raw", {}).get("update_weights")
        return {**verls_metrics(trainer), **step_metrics(manager.replicas, update_s)}

    @seams.LOG_METRICS.wrap
    def add_ours_elsewhere(verls_log: Function, tracking: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """The fully asynchronous trainer and the one-step-off one have no such method."""
        if _unlogged:
            data = {**data, **step_metrics(_unlogged.pop().replicas)}
        return verls_log(tracking, data, *args, **kwargs)


@seams.BUILD_GROUP.wrap
def _keep_our_group(verls_build: Function, manager: Any, *args: Any, **kwargs: Any) -> Any:
    build, replicas = functools.partial(verls_build, manager, *args, **kwargs), follow(manager, "replicas")
    if not isinstance(replicas, list) or not any(is_ours(replica, "config") for replica in replicas):
        return build()
    _log_our_metrics()  # another process may have made the replicas
    _unlogged[:] = [manager]
    if manager.backend != ROLLOUT_NAME:
        return build()
    from verl_sglang_fast.integrations.verl.v09.standalone import build_if_members_changed

    return build_if_members_changed(
        build, manager.actor_wg, _argument("rollout", verls_build, (manager, *args), kwargs)
    )


@seams.VALIDATE_CONFIG.wrap
def _check_before_ray_starts(verls_check: Function, *args: Any, **kwargs: Any) -> Any:
    _prepare(_argument("config", verls_check, args, kwargs))
    return verls_check(*args, **kwargs)


@seams.RUN_PPO.wrap
def _check_at_other_entry_points(verls_run: Function, *args: Any, **kwargs: Any) -> Any:
    """The fully asynchronous trainer never validates its config, and the one-step-off one only after Ray starts."""
    config = _argument("config", verls_run, args, kwargs)
    if not any(config is prepared for prepared in _last_prepared):
        _prepare(config)
    if is_ours(config, ROLLOUT):
        from verl_sglang_fast.integrations.verl.v09.running_ray import with_our_variables

        return with_our_variables(verls_run, follow(config, _VARIABLES), *args, **kwargs)
    return verls_run(*args, **kwargs)


def _prepare(config: object) -> None:
    from omegaconf import DictConfig, OmegaConf

    if not isinstance(config, DictConfig) or not our_rollouts(config):
        return
    from verl_sglang_fast.integrations.verl.v09.stock_fallback import fall_back_where_needed

    if is_ours(config, ROLLOUT):
        from verl_sglang_fast.integrations.verl.v09.checks import check_config
        from verl_sglang_fast.integrations.verl.v09.standalone import choose_backend, merge_lora_for_engines_apart

        merge_lora_for_engines_apart(config)
        check_config(config, quiet_about_stack=bool(os.environ.get(_STACK_REPORTED)))
        choose_backend(config)
        OmegaConf.update(config, f"{_VARIABLES}.{_STACK_REPORTED}", "1", force_add=True)
        OmegaConf.update(config, f"{_VARIABLES}.{_OFFLOAD}", _offload_mode(config), force_add=True)
        if config.actor_rollout_ref.model.trust_remote_code:
            OmegaConf.update(config, f"{_VARIABLES}.{_TRUSTS_CODE}", "1", force_add=True)
    fall_back_where_needed(config)
    _last_prepared[:] = [config]


def _offload_mode(config: Any) -> str:
    from verl_sglang_fast.integrations.verl.config import parse_job
    from verl_sglang_fast.integrations.verl.v09.offload_mode import choose_offload

    return choose_offload(parse_job(config)).mode


@seams.COMPOSE_CONFIG.wrap
def _explain_removed_settings(hydras_compose: Function, *args: Any, **kwargs: Any) -> Any:
    """Hydra would stop at the first setting that verl has removed, and advise adding it back with a "+"."""
    try:
        return hydras_compose(*args, **kwargs)
    except Exception:
        overrides = _argument("overrides", hydras_compose, args, kwargs) or []
        if not any(override.endswith(f"rollout.name={ROLLOUT_NAME}") for override in overrides):
            raise
    from verl_sglang_fast.integrations.verl.v09.checks import check_config
    from verl_sglang_fast.integrations.verl.v09.stale import CommandLine

    call = inspect.signature(hydras_compose).bind(*args, **kwargs)
    line = CommandLine(call.arguments.get("config_name"), overrides)
    call.arguments["overrides"] = line.without_removed()
    check_config(hydras_compose(*call.args, **call.kwargs), line)
    return hydras_compose(*args, **kwargs)


@seams.RUN_JOB.wrap
def _before_hydra_runs_the_job(hydras_run: Function, *args: Any, **kwargs: Any) -> Any:
    if hydra_job.ORDER in os.environ:  # under `plan` or `try`, in a script that may have replaced PYTHONPATH
        return hydra_job.run_job(hydras_run, *args, **kwargs)
    config = _argument("config", hydras_run, args, kwargs)
    # This entry point calls none of verl's functions between Hydra and Ray.
    if is_ours(config, ROLLOUT) and follow(config, "hydra.job.name") == "main_generation_server":
        from verl_sglang_fast.integrations.verl.v09.stock_fallback import fall_back_for_generation

        fall_back_for_generation(config)
    return hydras_run(*args, **kwargs)


@seams.INIT_MODEL.wrap
def _prepare_the_trainer(verls_init: Function, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """In the worker and not the rollout, since a trainer that feeds a checkpoint engine may have no rollout."""
    if not is_ours(worker, "config.rollout"):
        return verls_init(worker, *args, **kwargs)
    _mend_megatron()
    result = verls_init(worker, *args, **kwargs)
    if worker.actor is not None:
        _prepare_the_actor(worker)
    freeze_heap()
    return result


def _prepare_the_actor(worker: Any) -> None:
    from verl_sglang_fast.integrations.verl.v09.agreement import compare_in_first_step
    from verl_sglang_fast.integrations.verl.v09.standalone import attach_trainer
    from verl_sglang_fast.integrations.verl.v09.trainer import gather_when_training_ends, mend_fsdp_export

    if worker.config.actor.strategy == "megatron":
        gather_when_training_ends(worker.actor.engine)
    if worker.config.rollout.checkpoint_engine.backend == ROLLOUT_NAME:
        attach_trainer(worker)
    else:
        mend_fsdp_export(worker.actor.engine)
    compare_in_first_step(worker)


@seams.INIT_DRIVER.wrap
@seams.SCORE_RESPONSE.wrap
@seams.INIT_REWARD_WORKER.wrap
def _shorten_garbage_collections(verls_method: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """The last response passes through each of these on its way to training, while all GPUs idle.

    An agent worker's start-up ends only with its first response, since its first request imports SGLang.
    """
    result = verls_method(owner, *args, **kwargs)
    if is_ours(owner, f"config.{ROLLOUT}"):
        freeze_heap()
    return result


@seams.INITIALIZE.wrap
def _move_the_trainer_ourselves(verls_initialize: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """By the environment, since a critic's worker never sees the rollout's settings."""
    if _OFFLOAD in os.environ:
        _mend_megatron()
    initialize, mode = functools.partial(verls_initialize, trainer, *args, **kwargs), os.environ.get(_OFFLOAD, "stock")
    if mode == "stock":
        return initialize()
    from verl_sglang_fast.integrations.verl.v09.offload import initialize_with_store

    return initialize_with_store(trainer, initialize, mode)


@seams.BUILD_REPLAY_BUFFER.wrap
def _train_as_soon_as_the_batch_is_complete(verls_build: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    replay_buffer = verls_build(trainer, *args, **kwargs)
    if is_ours(trainer, f"config.{ROLLOUT}") and follow(trainer, "config.trainer.v1.trainer_mode") == "sync":
        from verl_sglang_fast.integrations.verl.v09.batch_handover import poll_often

        poll_often(replay_buffer)
    return replay_buffer


@seams.BALANCE_BATCH.wrap
def _balance_the_batch_quickly(verls_balance: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (is_ours(trainer, f"config.{ROLLOUT}") and seams.PARTITION.exists):
        return verls_balance(trainer, *args, **kwargs)
    from verl_sglang_fast.integrations.verl.v09.batch_handover import on_plain_numbers

    with seams.PARTITION.replaced(on_plain_numbers(seams.PARTITION.get())):
        return verls_balance(trainer, *args, **kwargs)


@seams.GENERATE.wrap
def _send_video_as_sglang_takes_it(verls_generate: Function, client: object, *args: Any, **kwargs: Any) -> Any:
    """Under any other name than "sglang", verl sends raw frames. See https://github.com/verl-project/verl/pull/7802"""
    if is_ours(client, f"config.{ROLLOUT}") and seams.PROCESSED_VIDEO.exists and seams.GENERATE.exists:
        kwargs["video_data"] = kwargs.get("mm_processor_output")
    return verls_generate(client, *args, **kwargs)


@seams.TEACHER_REQUEST.wrap
def _ask_teachers_what_sglang_takes(verls_parameters: Function, *args: Any, **kwargs: Any) -> Any:
    """verl adds an argument of vLLM's, on which SGLang raises. See https://github.com/verl-project/verl/pull/7648"""
    asked = verls_parameters(*args, **kwargs)
    if any(was_ours(argument, "inference") for argument in (*args, *kwargs.values())):
        asked.pop("detokenize", None)
    return asked


def _mend_megatron() -> None:
    from verl_sglang_fast.integrations.megatron.query_norm import leave_out_query_norm
    from verl_sglang_fast.integrations.verl.v09.checkpoints import keep_checkpoints_whole

    leave_out_query_norm()
    keep_checkpoints_whole()


def _use_the_models_own_tokenizer() -> None:
    """Moonlight has DeepSeek-V3's model type and a tokenizer of its own, which three things here would break."""

    @after_import("transformers.models.auto.tokenization_auto")
    def run_its_code(module: object) -> None:
        """See https://github.com/huggingface/transformers/pull/44801"""
        getattr(module, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", set()).discard("deepseek_v3")

    @after_import("transformers.models.gpt2.tokenization_gpt2")
    def restore_what_it_imports(module: object) -> None:
        if seams.BYTES_TO_UNICODE.exists:
            vars(module).setdefault("bytes_to_unicode", seams.BYTES_TO_UNICODE.get())

    @seams.TOKEN_BUILDER.wrap
    def join_turns_without_deepseeks_tokens(verls_create: Function, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("hf_model_type") == "deepseek_v3" and seams.DEEPSEEK_EOS.exists:
            number = tokenizer.convert_tokens_to_ids(seams.DEEPSEEK_EOS.get())
            if number in (None, tokenizer.unk_token_id):
                kwargs.setdefault("model_family", "default")
        return verls_create(tokenizer, *args, **kwargs)


def _argument(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a call gives that parameter. None if the function has no such parameter."""
    try:
        return inspect.signature(function).bind(*args, **kwargs).arguments.get(name)
    except TypeError:  # the call itself is about to say so
        return None


if hydra_job.ORDER in os.environ:  # under `plan` or `try`, in a script that may have replaced PYTHONPATH
    after_import("ray")(hydra_job.guard_ray)

# Ray's workers load the tokenizer before they see the config.
if os.environ.get(_TRUSTS_CODE):
    _use_the_models_own_tokenizer()
