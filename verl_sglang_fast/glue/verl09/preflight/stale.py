"""Settings that verl 0.9 refuses late, or silently ignores. Most are from verl 0.4's time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import ROLES
from verl_sglang_fast.glue.verl09 import seams

_GONE = re.compile(r"(?P<engine>[\w.]+\.(megatron|fsdp_config))\.grad_offload")
_OLD_CONFIG = "ppo_megatron_trainer"
_EXTRAS = {f"{role}.megatron.extra": role for role in ROLES.values()}
_EXTRAS["actor_rollout_ref.megatron.extra"] = ROLES["actor"]


@dataclass(frozen=True)
class CommandLine:
    """What the composed config no longer shows."""

    config_name: str | None = None
    overrides: Sequence[str] = ()

    def without_removed(self) -> list[str]:
        """The overrides, less those that would stop Hydra before the rest could be checked."""
        return [override for override in self.overrides if not _gone(_key(override))]


@dataclass(frozen=True)
class Stale:
    message: str
    fatal: bool = False
    meant: dict[str, Any] = field(default_factory=dict)
    """Today's settings for what an ignored one asked."""


def stale_settings(job: DictConfig, line: CommandLine) -> Iterator[Stale]:
    keys = list(dict.fromkeys(map(_key, line.overrides)))
    rollout, megatron = job.actor_rollout_ref.rollout, job.actor_rollout_ref.actor.strategy == "megatron"
    for gone in filter(None, map(_gone, keys)):
        yield Stale(f"{gone[0]} no longer exists. Remove it: gradients follow {gone['engine']}.param_offload.", True)
    if rollout.mode == "sync":
        yield Stale(f"{ROLLOUT}.mode=sync no longer exists. Remove it, or write {ROLLOUT}.mode=async.", True)
    for extra, role in _EXTRAS.items():
        settings = OmegaConf.select(job, extra)
        for name, value in settings.items() if OmegaConf.is_dict(settings) else ():
            today = f"{role}.megatron.override_transformer_config.{name}"
            yield Stale(f"{extra}.{name} is ignored. Write +{today}={value}.", meant={today: value})
    for model, role in (("actor_rollout_ref.model", ROLES["actor"]), ("critic.model", ROLES["critic"])):
        if megatron and (key := f"{model}.enable_gradient_checkpointing") in keys:
            recompute = f"{role}.megatron.override_transformer_config.recompute"
            yield Stale(
                f"{key} is ignored by Megatron. To recompute activations, write {recompute}_granularity=full "
                f"{recompute}_method=uniform {recompute}_num_layers=1."
            )
    if (line.config_name or "").removesuffix(".yaml") == _OLD_CONFIG:
        yield Stale(f"--config-name={_OLD_CONFIG} is deprecated. Write model_engine=megatron.")
    if job.algorithm.adv_estimator == "grpo" and rollout.n == 1:
        yield Stale(f"GRPO has no baseline with one sample a prompt. Write {ROLLOUT}.n=4 or more.")


def _gone(key: str) -> re.Match[str] | None:
    """verl 0.9.0 still has these."""
    match = _GONE.fullmatch(key)
    return match if match and not seams.GRAD_OFFLOAD.exists else None


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
