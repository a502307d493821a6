"""What verl's settings mean for this package."""

from __future__ import annotations

from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.options import PREFIX, Options

ROLLOUT = "actor_rollout_ref.rollout"
DEFAULT_FRACTION = 0.5
"""verl's. It cannot be told from a 0.5 that the user wrote, so both mean auto."""


def check_rollout(rollout: Any, stock_because: str | None) -> None:
    options = Options.from_custom(rollout.get("custom"))
    if stock_because and options.sleep == "drop":
        raise ConfigError(
            f"{PREFIX}.sleep=drop would lose the engine's weights, because {stock_because}. Use auto, keep or backup."
        )


def engine_kwargs(rollout: Any) -> dict[str, Any]:
    """The user's own arguments for SGLang."""
    given: Any = (rollout.get("engine_kwargs") or {}).get("sglang") or {}
    plain: Any = OmegaConf.to_container(given, resolve=True) if isinstance(given, DictConfig) else given
    return dict(plain)


def users_fraction(rollout: Any) -> float | None:
    """None means that we choose."""
    name, value = "engine_kwargs.sglang.mem_fraction_static", engine_kwargs(rollout).get("mem_fraction_static")
    if value is None:
        name, value = "gpu_memory_utilization", rollout.gpu_memory_utilization
        if value in (None, "auto", DEFAULT_FRACTION):
            return None
    if type(value) not in (int, float) or not 0 < value <= 1:
        raise ConfigError(
            f"{ROLLOUT}.{name} is {value!r}. Use a fraction above 0 and up to 1, or just gpu_memory_utilization=auto."
        )
    return float(value)


def serves_adapter(model: Any) -> bool:
    lora = model.get("lora") or {}
    return bool(model.get("lora_rank") or lora.get("rank")) and not lora.get("merge")


def has_draft(rollout: Any) -> bool:
    mtp = rollout.get("mtp")
    return bool(
        (mtp and mtp.get("enable") and mtp.get("enable_rollout")) or engine_kwargs(rollout).get("speculative_algorithm")
    )


def why_stock(rollout: Any, model: Any) -> str | None:
    """The reason, if any, why this run needs verl's own sync, and so cannot drop the engine's weights."""
    engine = engine_kwargs(rollout)
    if serves_adapter(model):
        return "LoRA is served as an adapter"
    if rollout.get("quantization") or engine.get("quantization"):
        return "the rollout is quantised"
    if has_draft(rollout):
        return "the engine has a draft model"
    if (backend := rollout.checkpoint_engine.backend) != "naive":
        return f"weights go through the {backend} checkpoint engine"
    return None
