"""What verl's settings mean for this package."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.options import PREFIX, Options

ROLLOUT = "actor_rollout_ref.rollout"
DEFAULT_FRACTION = 0.5
"""verl's. It cannot be told from a 0.5 that the user wrote, so both mean auto."""


def option_faults(rollout: Any) -> Iterator[str]:
    """What is wrong with our own settings, whatever the job."""
    for check in (lambda: Options.from_custom(rollout.get("custom")), lambda: users_fraction(rollout)):
        try:
            check()
        except ConfigError as error:
            yield str(error)
    if (rollout.get("engine_kwargs") or {}).get(ROLLOUT_NAME):
        yield (
            f"verl ignores {ROLLOUT}.engine_kwargs.{ROLLOUT_NAME}. SGLang's arguments stay under "
            f"{ROLLOUT}.engine_kwargs.sglang, and our options go under {PREFIX}."
        )


def check_sleep(rollout: Any, why_not_drop: str | None) -> None:
    options = Options.from_custom(rollout.get("custom"))
    if why_not_drop and options.sleep == "drop":
        raise ConfigError(
            f"{PREFIX}.sleep=drop would lose the engine's weights, because {why_not_drop}. Use auto, keep or backup."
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


def has_lora(model: Any) -> bool:
    return bool(model.get("lora_rank") or (model.get("lora") or {}).get("rank"))


def serves_adapter(model: Any) -> bool:
    return has_lora(model) and not (model.get("lora") or {}).get("merge")


def has_draft(rollout: Any) -> bool:
    mtp = rollout.get("mtp")
    return bool(
        (mtp and mtp.get("enable") and mtp.get("enable_rollout")) or engine_kwargs(rollout).get("speculative_algorithm")
    )


def trains_draft(rollout: Any, model: Any) -> bool:
    """Whether the draft model is the trainer's own MTP layer, and not a model from elsewhere or a table of n-grams."""
    engine, mtp = engine_kwargs(rollout), rollout.get("mtp")
    if not (has_draft(rollout) and mtp and mtp.get("enable")):
        return False
    if engine.get("speculative_draft_model_path") not in (None, model.get("path")):
        return False
    algorithm = mtp.get("speculative_algorithm") if mtp.get("enable_rollout") else engine["speculative_algorithm"]
    return str(algorithm).upper() in ("EAGLE", "NEXTN")


def quantised_parameters(actor: Any) -> str | None:
    """The setting, if any, under which Megatron holds its parameters as Transformer Engine's quantised tensors."""
    if actor.get("strategy") != "megatron":
        return None
    overrides = actor.megatron.get("override_transformer_config") or {}
    return next((setting for setting in ("fp8_param", "fp4_param") if overrides.get(setting)), None)


def why_stream(rollout: Any, model: Any) -> str | None:
    """The reason, if the engine's settings alone give one, why whole weights cannot take `direct`."""
    if serves_adapter(model):
        return "LoRA is served as an adapter, so the base weights go at most once"
    if has_lora(model):
        return "merging LoRA into the weights is arithmetic"
    if rollout.get("quantization"):
        return "quantising to FP8 is arithmetic"
    return None
