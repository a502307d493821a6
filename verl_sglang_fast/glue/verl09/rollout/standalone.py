"""What verl's driver and trainer workers need so that our checkpoint engine can feed standalone replicas."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.verl.config import parse_job, parse_rollout
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.path import VERLS_DELTAS, standalone_job, why_no_adapter_apart
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from verl.workers.engine_workers import ActorRolloutRefWorker

_WAITS_FOR_SYNCS = f"checkpoint_engine.engine_kwargs.{ROLLOUT_NAME}.waits_for_syncs"
"""In the rollout's config, for the trainer's workers, which see no more of the job than that."""


def merge_lora_for_engines_apart(config: DictConfig) -> None:
    """If they could not get the adapter."""
    reason = why_no_adapter_apart(parse_job(config))
    if reason:
        OmegaConf.update(config, "actor_rollout_ref.model.lora.merge", True, force_add=True)
        logger.warning("sglang_fast: this job runs with model.lora.merge=True, because %s", reason)


def choose_backend(config: DictConfig) -> None:
    """On the driver, before Ray starts."""
    job = parse_job(config)
    asked = job.rollout.checkpoint_backend
    if not job.rollout.own_nodes and asked != VERLS_DELTAS:
        return
    spec, choice = standalone_job(job)
    backend = spec.rollout.checkpoint_backend
    OmegaConf.update(config, f"{ROLLOUT}.checkpoint_engine.backend", backend)
    if backend == ROLLOUT_NAME and job.trainer and job.trainer.hosts_reward_model:
        # A reward model may wake on the trainer's GPUs between its training and the sync.
        OmegaConf.update(config, f"{ROLLOUT}.{_WAITS_FOR_SYNCS}", False, force_add=True)
    if asked == VERLS_DELTAS and backend == ROLLOUT_NAME:
        logger.info("sglang_fast: our checkpoint engine sends what has changed, in place of %s", asked)
    elif asked == VERLS_DELTAS:
        said = "sglang_fast: whole weights go through %s, because %s loads parts, and a loader may drop those silently"
        logger.warning(said, backend, asked)
    elif backend != ROLLOUT_NAME:
        logger.info("sglang_fast: engines on their own GPUs keep the checkpoint engine %s (%s)", backend, choice.reason)


def attach_trainer(worker: ActorRolloutRefWorker) -> None:
    """In each trainer worker, once it has its model and its checkpoint engine."""
    from verl_sglang_fast.glue.verl09.rollout.fp8 import quantizer_for
    from verl_sglang_fast.glue.verl09.trainer.engine import trainer_of

    verls = worker.actor.engine
    rollout = parse_rollout(worker.config.rollout, worker.config.model)
    trainer = functools.partial(trainer_of, verls)
    quantizer = quantizer_for(rollout, verls.model_config.local_path)
    store = getattr(verls, "store", None)
    if store is not None and rollout.lora != "adapter":
        store.waits_for_syncs = OmegaConf.select(worker.config.rollout, _WAITS_FOR_SYNCS, default=True)
        worker.checkpoint_engine.after_sync = store.after_sync
    first_step = getattr(verls, "first_step", None)
    export_adapter = None
    if rollout.lora == "adapter":
        verls.sends_adapter_apart = True
        arguments = {"layered_summon": worker.config.rollout.get("layered_summon", False), "base_sync_done": True}
        export_adapter = functools.partial(verls.get_per_tensor_param, **arguments)
    worker.checkpoint_engine.send_from(trainer, quantizer, first_step.note_sync if first_step else None, export_adapter)
