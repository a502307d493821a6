"""Give a rollout back to verl, under the name `sglang`, when it needs what verl offers under that name alone.

Only an engine that gets no sync is handed over, since verl's own can lose weights.
"""

from __future__ import annotations

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.config import setting
from verl_sglang_fast.glue.verl.names import FELL_BACK, REWARD_ROLLOUT, ROLLOUT, our_rollouts
from verl_sglang_fast.glue.verl.spec import DEFAULT_FRACTION
from verl_sglang_fast.glue.verl.stack import why_stock_cannot_drive
from verl_sglang_fast.log import logger


def fall_back_where_needed(config: DictConfig) -> None:
    ours = our_rollouts(config)
    for key in ours:
        OmegaConf.update(config, f"{key}.name", ROLLOUT_NAME)  # or a teacher would follow the rollout's new name
    for key in ours:
        reason = _why(config, key)
        if reason:
            _rename(config, key, reason)


def fall_back_for_generation(config: DictConfig) -> None:
    """For a job without a trainer. Our engine may start with random weights, since it counts on a first sync."""
    _rename(config, ROLLOUT, "this job only generates")


def _why(config: DictConfig, key: str) -> str | None:
    if key == ROLLOUT:
        return None
    if key == REWARD_ROLLOUT:
        return None if setting(config, "reward.custom_reward_function.path") else "the reward model is discriminative"
    top_k = "topk" in setting(config, "distillation.distillation_loss.loss_mode", "")
    return "the teacher gives top-k log-probabilities" if top_k else None


def _rename(config: DictConfig, key: str, reason: str) -> None:
    obstacle = why_stock_cannot_drive()
    if obstacle:
        raise ConfigError(
            f"{key} has to run as verl's own sglang, because {reason}. That cannot work here: {obstacle}. "
            "Use SGLang 0.5.19 or earlier for this job."
        )
    rollout = OmegaConf.select(config, key)
    rollout.name = "sglang"
    OmegaConf.update(rollout, "custom", {FELL_BACK: True}, force_add=True)
    fraction = rollout.get("gpu_memory_utilization", DEFAULT_FRACTION)  # a teacher added with "+" may lack the key
    if fraction in ("auto", None):
        fraction = rollout.gpu_memory_utilization = DEFAULT_FRACTION
    said = "sglang_fast: %s runs as verl's own sglang, with gpu_memory_utilization=%s, because %s"
    logger.warning(said, key, fraction, reason)
