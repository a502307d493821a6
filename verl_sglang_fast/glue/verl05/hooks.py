"""Every change that this package makes to verl 0.5.0.

On import it only sets hooks. Nothing here changes a run whose rollout has another name.
"""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.names import ROLLOUT, is_ours
from verl_sglang_fast.glue.verl.remote import run_in_worker
from verl_sglang_fast.glue.verl05 import seams
from verl_sglang_fast.glue.verl05.importing_str import ImportingStr

if TYPE_CHECKING:
    from torch import nn
    from verl import DataProto
    from verl.experimental.agent_loop import AgentLoopManager
    from verl.single_controller.base import Worker
    from verl.single_controller.base.megatron.worker import MegatronWorker

_neighbours: dict[str, list[nn.Module]] = {}
"""The chunks of each other model in this process, by role."""


@seams.BUILD_ROLLOUT.wrap
def _build_our_manager(verls_build: Function, worker: MegatronWorker, *args: object, **kwargs: object) -> object:
    """verl tests for the literal name "sglang", and imports its classes where it builds them."""
    if not is_ours(worker, "config.rollout"):
        return verls_build(worker, *args, **kwargs)
    from verl_sglang_fast.glue.verl05.checks import check_config

    check_config(worker.config)  # first: on another verl or SGLang, the imports below would fail obscurely
    from verl_sglang_fast.glue.sglang.v04.patches import in_new_schedulers
    from verl_sglang_fast.glue.verl.config import parse_rollout
    from verl_sglang_fast.glue.verl05 import engine, manager, tuning
    from verl_sglang_fast.glue.verl05.agreement import compare_in_first_step
    from verl_sglang_fast.glue.verl05.checkpoints import keep_checkpoints_whole
    from verl_sglang_fast.transport.rank_group import RankGroup

    settings = worker.config.rollout
    spec = parse_rollout(worker.config.rollout, worker.config.model)
    group = RankGroup(spec.options.timeout_s)
    launch = tuning.tune(worker, _neighbours, group)
    our_manager = functools.partial(manager.FastMegatronSGLangShardingManager, launch=launch, team=group)
    our_engine = functools.partial(engine.start, seams.ENGINE_CLASS.get(), spec, launch)
    settings.name = "sglang"
    try:
        with (
            seams.ROLLOUT_CLASS.replaced(manager.FastSGLangRollout),
            seams.ENGINE_CLASS.replaced(our_engine),
            seams.MANAGER_CLASS.replaced(our_manager),
            in_new_schedulers(launch.options.sleep),
        ):
            rollout, sharding_manager = verls_build(worker, *args, **kwargs)
    finally:
        settings.name = ROLLOUT_NAME
    _finish_param_gather_after_updates(worker)
    compare_in_first_step(worker, spec.options)
    keep_checkpoints_whole(sharding_manager.export)
    if settings.mode == "sync":
        sharding_manager.prepare_now()
    elif group.rank == 0:
        _make_the_driver_import_us()
    return rollout, sharding_manager


def _finish_param_gather_after_updates(worker: MegatronWorker) -> None:
    """verl offloads the parameters as soon as this method returns."""
    from verl_sglang_fast.glue.megatron.param_gather import finish_param_gather

    verls_update = worker.actor.update_policy

    def update_policy(*args: object, **kwargs: object) -> object:
        metrics = verls_update(*args, **kwargs)
        finish_param_gather(worker.actor_module)
        return metrics

    worker.actor.update_policy = update_policy


@seams.BUILD_POLICY.wrap
def _check_early_and_note_the_reference(
    verls_build: Function, worker: MegatronWorker, *args: object, **kwargs: object
) -> object:
    """The reference and the critic share the actor's process, and are built first. The budget needs their sizes."""
    if not is_ours(worker, "config.rollout"):
        return verls_build(worker, *args, **kwargs)
    from verl_sglang_fast.glue.verl05.checks import check_config

    check_config(worker.config)  # before the minutes that loading a model takes
    with _keeping_mla_settings():
        built = verls_build(worker, *args, **kwargs)
    if not worker._is_rollout and worker._is_ref:
        _neighbours["ref"] = built[0]
    return built


@seams.BUILD_CRITIC.wrap
def _note_the_critic(verls_build: Function, worker: MegatronWorker, *args: object, **kwargs: object) -> object:
    get_root = getattr(getattr(worker, "config", None), "_get_root", None)
    if get_root is None or not is_ours(get_root(), ROLLOUT):
        return verls_build(worker, *args, **kwargs)
    with _keeping_mla_settings():
        built = verls_build(worker, *args, **kwargs)
    _neighbours["critic"] = built[0]
    return built


def _keeping_mla_settings() -> AbstractContextManager[object]:
    """verl drops the settings that a plain TransformerConfig lacks, and so gives every MLA Megatron's default sizes.

    See https://github.com/verl-project/verl/pull/2933
    """
    verls_filter = seams.CONFIG_FILTER.get()

    def keep_known(settings: dict[str, object]) -> object:
        if "kv_lora_rank" not in settings:
            return verls_filter(settings)
        with seams.PLAIN_CONFIG.replaced(seams.MLA_CONFIG.get()):
            return verls_filter(settings)

    return seams.CONFIG_FILTER.replaced(keep_known)


@seams.BUILD_FSDP_POLICY.wrap
def _refuse_fsdp(verls_build: Function, worker: MegatronWorker, *args: object, **kwargs: object) -> object:
    """verl would load the model, and then say only that our name is not supported."""
    if not is_ours(worker, "config.rollout"):
        return verls_build(worker, *args, **kwargs)
    from verl_sglang_fast.glue.verl.stack import V05, check_stack

    check_stack(V05)
    raise ConfigError(
        f"On verl 0.5, {ROLLOUT_NAME} needs the Megatron trainer. Add --config-name=ppo_megatron_trainer, "
        "or set actor_rollout_ref.rollout.name=sglang."
    )


def _make_the_driver_import_us() -> None:
    """With mode=async the driver asks where the workers are, and next looks up our name, which it does not know yet."""
    import ray

    prefix = os.environ.get("WG_PREFIX")
    if ray.is_initialized() and prefix:
        node = ImportingStr(ray.get_runtime_context().get_node_id())
        ray.get(ray.get_actor(f"{prefix}_register_center").set_worker_info.remote(0, node))


@seams.SERVER_CLASS.wrap
def _use_verls_async_server(verls_lookup: Function, rollout_backend: str, *args: object, **kwargs: object) -> object:
    """That server only passes requests on to the workers, so ours would be no different."""
    return verls_lookup("sglang" if rollout_backend == ROLLOUT_NAME else rollout_backend, *args, **kwargs)


@seams.GENERATE_SEQUENCES.wrap
def _collect_async_timing(
    verls_generate: Function, loops: AgentLoopManager, *args: object, **kwargs: object
) -> DataProto:
    """With mode=async, verl never reads the manager's `timing`."""
    output = verls_generate(loops, *args, **kwargs)
    if is_ours(loops, "config.actor_rollout_ref.rollout"):
        import ray

        first = loops.worker_group.workers[0]
        output.meta_info["timing"].update(ray.get(run_in_worker(first, _managers_timing)))
    return output


def _managers_timing(actor: Worker) -> dict[str, float]:
    worker = next(worker for worker in actor.worker_dict.values() if getattr(worker, "_is_rollout", False))
    return dict(worker.sharding_manager.timing)


@seams.TIMING_METRICS.wrap
def _name_our_metrics(verls_metrics: Function, *args: object, **kwargs: object) -> dict[str, float]:
    """They reach the driver among the manager's timings, to each of which verl gives a prefix."""
    ours = f"{ROLLOUT_NAME}/"
    return {name.replace(f"timing_s/{ours}", ours): value for name, value in verls_metrics(*args, **kwargs).items()}
