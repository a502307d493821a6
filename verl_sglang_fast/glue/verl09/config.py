"""What verl's settings mean for this package."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.options import PREFIX, Options
from verl_sglang_fast.versions import check_versions

_ROLLOUT = "actor_rollout_ref.rollout"


def check_config(config: Any) -> None:
    """Runs on the driver, before Ray starts."""
    check_versions()
    rollout = config.actor_rollout_ref.rollout
    options = Options.from_custom(rollout.get("custom"))
    if (rollout.get("engine_kwargs") or {}).get(ROLLOUT_NAME):
        raise ConfigError(
            f"verl ignores {_ROLLOUT}.engine_kwargs.{ROLLOUT_NAME}. SGLang's arguments stay under "
            f"{_ROLLOUT}.engine_kwargs.sglang, and our options go under {PREFIX}."
        )
    if rollout.pipeline_model_parallel_size > 1:  # verl's own check knows only its own names
        raise ConfigError(f"verl cannot run SGLang as a pipeline. Set {_ROLLOUT}.pipeline_model_parallel_size=1.")
    reason = why_stock(rollout, config.actor_rollout_ref.model)
    if reason and options.path != "auto":
        raise ConfigError(
            f"{PREFIX}.path={options.path} cannot be used, because {reason}. Set path=auto to allow verl's own sync."
        )


def why_stock(rollout: Any, model: Any) -> str | None:
    """The reason, if any, why this run needs verl's own sync and SGLang's own backup of the weights."""
    engine = (rollout.get("engine_kwargs") or {}).get("sglang") or {}
    lora, mtp = model.get("lora") or {}, rollout.get("mtp")
    if (model.get("lora_rank") or lora.get("rank")) and not lora.get("merge"):
        return "LoRA is served as an adapter"
    if rollout.get("quantization") or engine.get("quantization"):
        return "the rollout is quantised"
    if (mtp and mtp.get("enable") and mtp.get("enable_rollout")) or engine.get("speculative_algorithm"):
        return "the engine has a draft model"
    if engine.get("enable_eplb"):
        return "the engine moves its experts while it runs"
    if (backend := rollout.checkpoint_engine.backend) != "naive":
        return f"weights go through the {backend} checkpoint engine"
    return None
