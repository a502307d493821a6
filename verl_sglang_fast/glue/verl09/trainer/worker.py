"""Prepare one of verl's workers that holds the actor."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.megatron.query_norm import leave_out_query_norm
from verl_sglang_fast.glue.verl.agreement import say_not_compared
from verl_sglang_fast.glue.verl09 import variables
from verl_sglang_fast.glue.verl09.fixes.checkpoints import keep_megatron_checkpoints_whole
from verl_sglang_fast.glue.verl09.fixes.fsdp_checkpoints import keep_fsdp_checkpoints_whole
from verl_sglang_fast.glue.verl09.fixes.heap import freeze_heap
from verl_sglang_fast.glue.verl09.rollout.standalone import attach_trainer
from verl_sglang_fast.glue.verl09.trainer.agreement import check_first_step
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine
from verl_sglang_fast.glue.verl09.trainer.registry import register_engines

if TYPE_CHECKING:
    from verl.workers.engine_workers import ActorRolloutRefWorker


def before_models_are_built() -> None:
    """A driver that has skipped our checks has told its workers nothing, and then verl offloads."""
    if not variables.trainers_are_ours():
        os.environ[variables.ENGINE_VENDOR] = variables.vendor_for("stock")
    leave_out_query_norm()
    keep_megatron_checkpoints_whole()
    keep_fsdp_checkpoints_whole()
    register_engines()


def after_models_are_built(worker: ActorRolloutRefWorker) -> None:
    """In the worker and not the rollout, since a trainer that feeds a checkpoint engine may have no rollout."""
    if worker.actor is not None:
        engine = worker.actor.engine
        if isinstance(engine, FastEngine):
            engine.first_step = check_first_step(worker)
        else:
            say_not_compared(f"{type(engine).__name__} was registered after the worker started")
        if worker.config.rollout.checkpoint_engine.backend == ROLLOUT_NAME:
            attach_trainer(worker)
    freeze_heap()
