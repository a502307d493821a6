"""Where we enter verl, from 0.9.0 on.

This runs in the middle of `import verl`, in every process, so it only sets hooks and loads nothing heavy. In a job
whose rollout has another name, each hook passes its call on, whatever its arguments are.
"""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.seam import Function, argument_of
from verl_sglang_fast.glue.verl.names import ROLLOUT, follow, is_ours, our_rollouts
from verl_sglang_fast.glue.verl09 import seams, variables
from verl_sglang_fast.glue.verl09.fixes import disaggregation, heap, oldest_version, teachers, tokenizer, video
from verl_sglang_fast.glue.verl09.preflight import command_line
from verl_sglang_fast.glue.verl09.recovery.requests import acquire_lasting_server
from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.intercept import hydra_job, old_overrides

if TYPE_CHECKING:
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine

_last_prepared: list[object] = []


def _install() -> None:
    after_import("verl.workers.rollout.base")(_register_adapter)
    after_import("verl.workers.rollout.replica")(_register_replica)
    after_import("verl.checkpoint_engine.base")(_register_checkpoint_engine)
    seams.VALIDATE_CONFIG.wrap(_check_before_ray_starts)
    seams.RUN_PPO.wrap(_check_at_other_entry_points)
    # A driver of the user's own may start Ray before any check of ours, and its job must still be right.
    seams.INIT_MODEL.wrap(_prepare_the_worker)
    seams.RUN_JOB.wrap(command_line.hand_over_generation)
    seams.GENERATE.wrap(video.send_processed_video)
    seams.GENERATE.wrap(oldest_version.note_attempt)
    seams.GENERATE_IN_PARTS.wrap(oldest_version.keep_oldest)
    seams.ACQUIRE_SERVER.wrap(acquire_lasting_server)
    seams.CHECK_ROLLOUT.wrap(disaggregation.allow_under_our_name)

    if hydra_job.ORDER in os.environ:  # under `plan` or `try`, in a script that may have replaced PYTHONPATH
        seams.COMPOSE_CONFIG.wrap(functools.partial(hydra_job.compose_config, old_overrides.compose_call_leniently))
        seams.RUN_JOB.wrap(hydra_job.run_job)
        after_import("ray")(hydra_job.guard_ray)
    elif any(word.endswith(f"rollout.name={ROLLOUT_NAME}") for word in sys.argv):
        seams.COMPOSE_CONFIG.wrap(command_line.explain_removed_settings)

    if variables.JOB in os.environ:
        _install_for_our_engines()
    if variables.trainers_are_ours():
        _install_for_our_trainers()
    if variables.TRUSTS_CODE in os.environ:
        tokenizer.use_the_models_own_tokenizer()


@functools.cache
def _install_for_our_engines() -> None:
    seams.TEACHER_REQUEST.wrap(teachers.ask_what_sglang_takes)
    seams.REPLICA_CLASS.wrap(disaggregation.choose_our_replica)


@functools.cache
def _install_for_our_trainers() -> None:
    after_import("verl.workers.engine_workers")(_register_engines)
    after_import("verl.trainer.ppo.v1")(_register_drivers)
    seams.SCORE_RESPONSE.wrap(heap.freeze_afterwards)  # an agent worker's first request imports SGLang
    seams.INIT_REWARD_WORKER.wrap(heap.freeze_afterwards)


def _register_adapter(module: object) -> None:
    registry = follow(module, "_ROLLOUT_REGISTRY")
    if isinstance(registry, dict):
        registry[ROLLOUT_NAME, "async"] = "verl_sglang_fast.glue.verl09.rollout.adapter.FastServerAdapter"


def _register_replica(module: object) -> None:
    register = follow(module, "RolloutReplicaRegistry.register")
    if callable(register):
        with suppress(TypeError):  # another signature, which the check of the seams reports
            register(name=ROLLOUT_NAME, loader=_load_replica)


def _register_checkpoint_engine(module: object) -> None:
    register = follow(module, "CheckpointEngineRegistry.register")
    if callable(register):
        with suppress(TypeError):
            register(ROLLOUT_NAME)(_LazyCheckpointEngine())


def _register_engines(_: object) -> None:
    from verl_sglang_fast.glue.verl09.trainer.worker import before_models_are_built

    before_models_are_built()


def _register_drivers(_: object) -> None:
    if seams.DRIVERS.exists:
        from verl_sglang_fast.glue.verl09.trainer.driver import register_drivers

        register_drivers()


class _LazyCheckpointEngine:
    """verl only calls the class and its `build_topology`. Jobs that do neither must not load our sync."""

    def __call__(self, *args: Any, **kwargs: Any) -> FastCheckpointEngine:
        return self._load()(*args, **kwargs)

    def build_topology(self, *args: Any, **kwargs: Any) -> object:
        return self._load().build_topology(*args, **kwargs)

    def _load(self) -> type[FastCheckpointEngine]:
        from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine

        return FastCheckpointEngine


def _load_replica() -> type:
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    from verl_sglang_fast.glue.verl.stack import V09, check_stack
    from verl_sglang_fast.log import logger

    for warning in check_stack(V09):  # this process may import other copies than the driver
        if not variables.trainers_are_ours():
            logger.warning("sglang_fast: %s", warning)
    RolloutReplicaRegistry.get("sglang")  # verl prepares SGLang's imports here
    from verl_sglang_fast.glue.verl09.rollout.replica import FastReplica

    return FastReplica


def _check_before_ray_starts(verls_check: Function, *args: object, **kwargs: object) -> object:
    """verl has no hook for a rollout's own checks.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/trainer/main_ppo.py#L177
    """
    _prepare(argument_of("config", verls_check, args, kwargs))
    return verls_check(*args, **kwargs)


def _check_at_other_entry_points(verls_run: Function, *args: object, **kwargs: object) -> object:
    """The fully asynchronous trainer never validates its config, and the one-step-off one only after Ray starts.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/experimental/fully_async_policy/fully_async_main.py
    """
    config = argument_of("config", verls_run, args, kwargs)
    if not any(config is prepared for prepared in _last_prepared):
        _prepare(config)
    if not any(config is prepared for prepared in _last_prepared):
        return verls_run(*args, **kwargs)
    from verl_sglang_fast.glue.verl09.preflight.running_ray import with_our_variables

    return with_our_variables(verls_run, follow(config, variables.SECTION), *args, **kwargs)


def _prepare(config: object) -> None:
    from omegaconf import DictConfig

    if not isinstance(config, DictConfig) or not our_rollouts(config):
        return
    from verl_sglang_fast.glue.verl09.preflight.prepare import prepare

    prepare(config)
    _last_prepared[:] = [config]
    _install_for_our_engines()  # this process may go on to run the job itself
    if is_ours(config, ROLLOUT):
        after_import("verl.trainer.ppo.v1")(_register_drivers)


def _prepare_the_worker(verls_init: Function, worker: ActorRolloutRefWorker, *args: object, **kwargs: object) -> object:
    """verl shows a rollout neither its trainer nor its checkpoint engine, but the worker holds all three.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/engine_workers.py
    """
    if not is_ours(worker, "config.rollout"):
        return verls_init(worker, *args, **kwargs)
    from verl_sglang_fast.glue.verl09.trainer.worker import after_models_are_built, before_models_are_built

    before_models_are_built()
    result = verls_init(worker, *args, **kwargs)
    after_models_are_built(worker)
    return result


_install()
