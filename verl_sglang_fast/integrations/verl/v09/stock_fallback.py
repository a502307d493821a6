"""Give an engine back to verl, under the name `sglang`, when it needs what verl offers under that name alone.

Our sync has nothing to add to any of these, and a renamed engine passes every one of verl's name checks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.integrations.verl.config import DEFAULT_FRACTION, ROLLOUT
from verl_sglang_fast.log import logger

_REWARD = "reward.reward_model.rollout"
_MARK = "_sglang_fast_handed_over"


def hand_over(job: Any) -> None:
    ours = [key for key in _engines(job) if _is_ours(job, key)]
    for key in ours:
        OmegaConf.update(job, f"{key}.name", ROLLOUT_NAME)  # or a teacher would follow the rollout's new name
    for key in ours:
        if reason := _why(job, key):
            _rename(job, key, reason)


def fall_back_for_generation(job: Any) -> None:
    """For a job without a trainer. Our engine may start with random weights, since it counts on a first sync."""
    if _is_ours(job, ROLLOUT):
        _rename(job, ROLLOUT, "this job only generates")


def was_asked_of_us(engine: Any) -> bool:
    """Whether the user gave this engine our name, which it may since have lost."""
    return bool(engine.get("name") == ROLLOUT_NAME or (engine.get("custom") or {}).get(_MARK))


def why_stock_fallback(rollout: Any) -> str | None:
    if OmegaConf.select(rollout, "disaggregation.enabled"):
        return "prefill and decode are disaggregated"
    if rollout.checkpoint_engine.backend == "delta_sharded":
        return "weights go through the delta_sharded checkpoint engine"
    return None


def _engines(job: Any) -> Iterator[str]:
    yield ROLLOUT
    if OmegaConf.select(job, "reward.reward_model.enable"):
        yield _REWARD
    if OmegaConf.select(job, "distillation.enabled"):
        for teacher in job.distillation.teacher_models:
            yield f"distillation.teacher_models.{teacher}.inference"


def _is_ours(job: Any, key: str) -> bool:
    return bool(OmegaConf.select(job, f"{key}.name", throw_on_resolution_failure=False) == ROLLOUT_NAME)


def _why(job: Any, key: str) -> str | None:
    if key == ROLLOUT:
        return why_stock_fallback(job.actor_rollout_ref.rollout)
    if key == _REWARD:
        return None if job.reward.custom_reward_function.path else "the reward model is discriminative"
    top_k = "topk" in job.distillation.distillation_loss.loss_mode
    return "the teacher gives top-k log-probabilities" if top_k else None


def _rename(job: Any, key: str, reason: str) -> None:
    engine = OmegaConf.select(job, key)
    engine.name = "sglang"
    OmegaConf.update(engine, "custom", {_MARK: True}, force_add=True)
    fraction = engine.get("gpu_memory_utilization", DEFAULT_FRACTION)  # a teacher added with "+" may lack the key
    if fraction in ("auto", None):
        fraction = engine.gpu_memory_utilization = DEFAULT_FRACTION
    said = "sglang_fast: %s runs as verl's own sglang, with gpu_memory_utilization=%s, because %s"
    logger.warning(said, key, fraction, reason)
