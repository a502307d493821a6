"""verl's driver of the steps, with our metrics and with less work between the last response and training."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

from ray.exceptions import RayError
from verl.trainer.ppo.v1.trainer_base import TRAINER_REGISTRY, PPOTrainer
from verl.workers.rollout.replica import RolloutReplicaRegistry

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import Unrecoverable
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.fixes.batch_handover import balancing_plain_numbers, poll_often
from verl_sglang_fast.glue.verl09.fixes.heap import freeze_heap
from verl_sglang_fast.glue.verl09.recovery.groups import dead_worker

if TYPE_CHECKING:
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer


class FastPPOTrainer(PPOTrainer):
    def init(self, *args: object, **kwargs: object) -> object:
        with seams.SPAWN_WORKERS.wrapped(_import_meanwhile) if seams.SPAWN_WORKERS.exists else nullcontext():
            result = super().init(*args, **kwargs)
        freeze_heap()  # only the first call counts, so this one is for a verl without that seam
        return result

    def fit(self, *args: object, **kwargs: object) -> object:
        try:
            return super().fit(*args, **kwargs)
        except RayError as error:
            dead = dead_worker()
            if dead is not None:
                raise Unrecoverable(dead) from error
            raise

    def _build_replay_buffer(self, *args: object, **kwargs: object) -> ReplayBuffer:
        replay_buffer = super()._build_replay_buffer(*args, **kwargs)
        if self.config.trainer.v1.trainer_mode == "sync":
            poll_often(replay_buffer)
        return replay_buffer

    def _balance_batch(self, *args: object, **kwargs: object) -> object:
        if not seams.PARTITION.exists:
            return super()._balance_batch(*args, **kwargs)
        with balancing_plain_numbers():
            return super()._balance_batch(*args, **kwargs)

    def _consume_sync_metrics(self) -> dict[str, float]:
        """verl drops what a colocated sync returns, but logs whatever this gives it."""
        from verl_sglang_fast.glue.verl09.rollout.metrics import take_step_metrics  # it imports SGLang

        # Where a job has both kinds, only the standalone replicas get a sync at every step.
        manager = getattr(self, "standalone_checkpoint_manager", None) or self.checkpoint_manager
        update_s = getattr(self, "timing_raw", {}).get("update_weights")
        return {**super()._consume_sync_metrics(), **take_step_metrics(manager.replicas, update_s)}


def _import_meanwhile(verls_spawn: Function, *args: object, **kwargs: object) -> object:
    """The driver would be idle while its workers start, and they while it then imports SGLang."""
    groups = verls_spawn(*args, **kwargs)
    RolloutReplicaRegistry.get(ROLLOUT_NAME)
    freeze_heap()
    return groups


def register_drivers() -> None:
    """Under verl's own names, which it also compares. `register_trainer` would refuse those."""
    for mode, verls in TRAINER_REGISTRY.items():
        if not issubclass(verls, FastPPOTrainer):
            TRAINER_REGISTRY[mode] = type(f"Fast{verls.__name__}", (FastPPOTrainer, verls), {})
