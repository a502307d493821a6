"""Read a Hugging Face model's config.json as it was published."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from verl_sglang_fast.errors import ConfigError


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    remedy = "Give a Hugging Face model folder; only its config.json is needed."
    try:
        fields = json.loads(path.read_bytes())  # from bytes, it allows a byte-order mark
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. {remedy}") from error
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON: {error}. {remedy}") from error
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise ConfigError(f"{path} has no model_type. {remedy}")
    if not isinstance(fields.get("quantization_config") or {}, dict):
        raise ConfigError(
            f"{path} has {fields['quantization_config']!r} as its quantization_config, which must hold settings. "
            "Remove it. To generate in FP8, set actor_rollout_ref.rollout.quantization=fp8."
        )
    return fields


def read_config_if_here(folder: Path) -> dict[str, Any]:
    """Empty if it cannot be read. A job's driver need not have the model's folder."""
    try:
        return read_config(folder)
    except ConfigError:
        return {}
