"""Give an engine back to verl, under the name `sglang`, when it needs what verl offers under that name alone.

Our sync has nothing to add to any of these, and a renamed engine passes every one of verl's name checks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.common.config import DEFAULT_FRACTION, ROLLOUT
from verl_sglang_fast.log import logger


def hand_over(job: Any) -> None:
    for key, reason in list(_engines(job)):
        engine = OmegaConf.select(job, key)
        if reason and OmegaConf.select(engine, "name") == ROLLOUT_NAME:
            engine.name = "sglang"
            if engine.gpu_memory_utilization in ("auto", None):
                engine.gpu_memory_utilization = DEFAULT_FRACTION
            said = "sglang_fast: %s runs as verl's own sglang, with gpu_memory_utilization=%s, because %s"
            logger.warning(said, key, engine.gpu_memory_utilization, reason)


def why_handed_over(rollout: Any) -> str | None:
    if OmegaConf.select(rollout, "disaggregation.enabled"):
        return "prefill and decode are disaggregated"
    if rollout.checkpoint_engine.backend == "delta_sharded":
        return "weights go through the delta_sharded checkpoint engine"
    return None


def _engines(job: Any) -> Iterator[tuple[str, str | None]]:
    yield ROLLOUT, why_handed_over(job.actor_rollout_ref.rollout)
    if OmegaConf.select(job, "reward.reward_model.enable") and not job.reward.custom_reward_function.path:
        yield "reward.reward_model.rollout", "the reward model is discriminative"
    if OmegaConf.select(job, "distillation.enabled") and "topk" in job.distillation.distillation_loss.loss_mode:
        for teacher in job.distillation.teacher_models:
            yield f"distillation.teacher_models.{teacher}.inference", "the teacher gives top-k log-probabilities"
