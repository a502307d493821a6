"""Every change that this package makes to verl 0.5.0.

On import it only sets hooks. Nothing here changes a run whose rollout has another name.
"""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.integrations.verl.v05.importing_str import ImportingStr


def _is_ours(config: Any) -> bool:
    return bool(config.rollout.get("name") == ROLLOUT_NAME)


@after_import("verl.workers.megatron_workers")
def _build_our_manager(module: Any) -> None:
    """verl tests for the literal name "sglang", and imports its classes where it builds them."""
    verls_build = module.ActorRolloutRefWorker._build_rollout

    @functools.wraps(verls_build)
    def _build_rollout(worker: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(worker.config):
            return verls_build(worker, *args, **kwargs)
        from verl_sglang_fast.integrations.verl.v05.checks import check_config

        check_config(worker.config)  # first: on another verl or SGLang, the imports below would fail obscurely
        from verl.workers.rollout import sglang_rollout as package
        from verl.workers.rollout.sglang_rollout import sglang_rollout
        from verl.workers.sharding_manager import megatron_sglang

        from verl_sglang_fast.integrations.sglang.v04 import patches as sglang_patches
        from verl_sglang_fast.integrations.verl.v05 import engine, manager, tuning
        from verl_sglang_fast.options import Options
        from verl_sglang_fast.transport.rank_group import RankGroup

        settings = worker.config.rollout
        group = RankGroup(Options.from_custom(settings.get("custom")).timeout_s)
        launch = tuning.tune(worker, group)
        our_manager = functools.partial(manager.FastMegatronSGLangShardingManager, launch=launch, group=group)
        our_engine = functools.partial(engine.start, sglang_rollout.AsyncEngine, settings, launch)
        settings.name = "sglang"
        try:
            with (
                mock.patch.object(package, "SGLangRollout", manager.FastSGLangRollout),
                mock.patch.object(sglang_rollout, "AsyncEngine", our_engine),
                mock.patch.object(megatron_sglang, "MegatronSGLangShardingManager", our_manager),
                sglang_patches.in_new_schedulers(launch.options.sleep),
            ):
                rollout, sharding_manager = verls_build(worker, *args, **kwargs)
        finally:
            settings.name = ROLLOUT_NAME
        _finish_param_gather_after_updates(worker)
        if settings.mode == "sync":
            sharding_manager.prepare_now()
        elif group.rank == 0:
            _make_the_driver_import_us()
        return rollout, sharding_manager

    module.ActorRolloutRefWorker._build_rollout = _build_rollout


def _finish_param_gather_after_updates(worker: Any) -> None:
    """verl offloads the parameters as soon as this method returns."""
    from verl_sglang_fast.integrations.megatron.param_gather import finish_param_gather

    verls_update = worker.actor.update_policy

    def update_policy(*args: Any, **kwargs: Any) -> Any:
        metrics = verls_update(*args, **kwargs)
        finish_param_gather(worker.actor_module)
        return metrics

    worker.actor.update_policy = update_policy


@after_import("verl.workers.megatron_workers")
def _check_early_and_note_models(module: Any) -> None:
    """The reference and the critic share the actor's process, and are built first. The budget needs their sizes."""
    build_policy = module.ActorRolloutRefWorker._build_model_optimizer
    build_critic = module.CriticWorker._build_critic_model_optimizer

    @functools.wraps(build_policy)
    def _build_model_optimizer(worker: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(worker.config):
            return build_policy(worker, *args, **kwargs)
        from verl_sglang_fast.integrations.verl.v05.checks import check_config

        check_config(worker.config)  # before the minutes that loading a model takes
        with _keeping_mla_settings():
            built = build_policy(worker, *args, **kwargs)
        if not worker._is_rollout and worker._is_ref:
            neighbours["ref"] = built[0]
        return built

    @functools.wraps(build_critic)
    def _build_critic_model_optimizer(worker: Any, *args: Any, **kwargs: Any) -> Any:
        job = worker.config._get_root()
        if "actor_rollout_ref" not in job or not _is_ours(job.actor_rollout_ref):
            return build_critic(worker, *args, **kwargs)
        with _keeping_mla_settings():
            built = build_critic(worker, *args, **kwargs)
        neighbours["critic"] = built[0]
        return built

    module.ActorRolloutRefWorker._build_model_optimizer = _build_model_optimizer
    module.CriticWorker._build_critic_model_optimizer = _build_critic_model_optimizer


def _keeping_mla_settings() -> AbstractContextManager[object]:
    """verl drops the settings that a plain TransformerConfig lacks, and so gives every MLA Megatron's default sizes."""
    from verl.models.mcore import config_converter

    verls_filter = config_converter.check_and_disable_incompatible_configs

    def keep_known(settings: dict[str, Any]) -> Any:
        kind = "MLATransformerConfig" if "kv_lora_rank" in settings else "TransformerConfig"
        with mock.patch.object(config_converter, "TransformerConfig", getattr(config_converter, kind)):
            return verls_filter(settings)

    return mock.patch.object(config_converter, "check_and_disable_incompatible_configs", keep_known)


neighbours: dict[str, list[Any]] = {}
"""The chunks of each other model in this process, by role."""


@after_import("verl.workers.fsdp_workers")
def _refuse_fsdp(module: Any) -> None:
    """verl would load the model, and then say only that our name is not supported."""
    verls_build = module.ActorRolloutRefWorker._build_model_optimizer

    @functools.wraps(verls_build)
    def _build_model_optimizer(worker: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(worker.config):
            from verl_sglang_fast.versions import VERL_05, check_versions

            check_versions(stack=VERL_05)
            raise ConfigError(
                f"On verl 0.5, {ROLLOUT_NAME} needs the Megatron trainer. Add --config-name=ppo_megatron_trainer, "
                "or set actor_rollout_ref.rollout.name=sglang."
            )
        return verls_build(worker, *args, **kwargs)

    module.ActorRolloutRefWorker._build_model_optimizer = _build_model_optimizer


def _make_the_driver_import_us() -> None:
    """With mode=async the driver asks where the workers are, and next looks up our name, which it does not know yet."""
    import ray

    if ray.is_initialized() and (prefix := os.environ.get("WG_PREFIX")):
        node = ImportingStr(ray.get_runtime_context().get_node_id())
        ray.get(ray.get_actor(f"{prefix}_register_center").set_worker_info.remote(0, node))


@after_import("verl.workers.rollout.async_server", "verl.experimental.agent_loop.agent_loop")
def _use_verls_async_server(module: Any) -> None:
    """That server only passes requests on to the workers, so ours would be no different."""
    verls_lookup = getattr(module, "async_server_class", None)
    if verls_lookup is None:
        return

    @functools.wraps(verls_lookup)
    def async_server_class(rollout_backend: str, *args: Any, **kwargs: Any) -> Any:
        return verls_lookup("sglang" if rollout_backend == ROLLOUT_NAME else rollout_backend, *args, **kwargs)

    module.async_server_class = async_server_class


@after_import("verl.experimental.agent_loop.agent_loop")
def _collect_async_timing(module: Any) -> None:
    """With mode=async, verl never reads the manager's `timing`."""
    verls_generate = module.AgentLoopManager.generate_sequences

    def timing_of(actor: Any) -> Any:
        return next(w for w in actor.worker_dict.values() if getattr(w, "_is_rollout", False)).sharding_manager.timing

    @functools.wraps(verls_generate)
    def generate_sequences(loops: Any, *args: Any, **kwargs: Any) -> Any:
        output = verls_generate(loops, *args, **kwargs)
        if _is_ours(loops.config.actor_rollout_ref):
            first = loops.worker_group.workers[0]
            output.meta_info["timing"].update(module.ray.get(first.__ray_call__.remote(timing_of)))
        return output

    module.AgentLoopManager.generate_sequences = generate_sequences


@after_import("verl.trainer.ppo.ray_trainer")
def _name_our_metrics(module: Any) -> None:
    """They reach the driver among the manager's timings, to each of which verl gives a prefix."""
    verls_metrics = module.compute_timing_metrics

    @functools.wraps(verls_metrics)
    def compute_timing_metrics(*args: Any, **kwargs: Any) -> dict[str, Any]:
        ours = f"{ROLLOUT_NAME}/"
        return {name.replace(f"timing_s/{ours}", ours): value for name, value in verls_metrics(*args, **kwargs).items()}

    module.compute_timing_metrics = compute_timing_metrics
