"""The variables by which the driver tells Ray's workers, before they see any config, what kind of job this is."""

from __future__ import annotations

import os

from verl_sglang_fast import ROLLOUT_NAME

SECTION = "ray_kwargs.ray_init.runtime_env.env_vars"
"""In verl's config."""
JOB = "VERL_SGLANG_FAST_JOB"
"""Some engine of this job is ours, and the driver has checked it."""
TRUSTS_CODE = "VERL_SGLANG_FAST_TRUSTS_CODE"
ENGINE_VENDOR = "VERL_ENGINE_VENDOR"
"""verl's own. It is ours if the policy's rollout is."""
ALL = (JOB, TRUSTS_CODE, ENGINE_VENDOR)

_VENDOR = f"{ROLLOUT_NAME}, offload="


def vendor_for(offload_mode: str) -> str:
    return _VENDOR + offload_mode


def offload_mode_in(vendor: str) -> str:
    return vendor.removeprefix(_VENDOR)


def trainers_are_ours() -> bool:
    return os.environ.get(ENGINE_VENDOR, "").startswith(_VENDOR)
