"""The settings under which `bench --part grpo` can run its job."""

from __future__ import annotations

from typing import NamedTuple

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError


class Contender(NamedTuple):
    name: str
    """In the results."""
    rollout: str
    resident: bool = False
    """verl is told to offload nothing, and the engine never sleeps."""
    offload: str | None = None
    """Our option."""
    compared_with: str | None = None


CONTENDERS = {
    "stock-resident": Contender("sglang, all resident", "sglang", resident=True),
    "fast-resident": Contender(f"{ROLLOUT_NAME}, all resident", ROLLOUT_NAME, True, compared_with="stock-resident"),
    # This job fits its card, so `auto` offloads nothing.
    "fast-auto": Contender(f"{ROLLOUT_NAME}, offload=auto", ROLLOUT_NAME, False, "auto", "stock-resident"),
    "stock-offloaded": Contender("sglang", "sglang"),
    "fast-offloaded": Contender(ROLLOUT_NAME, ROLLOUT_NAME, False, "flags", "stock-offloaded"),
    "fast-verl-offload": Contender(f"{ROLLOUT_NAME}, offload=stock", ROLLOUT_NAME, False, "stock", "stock-offloaded"),
}
"""By the name that `--contenders` takes."""


def choose_contenders(keys: list[str] | None) -> list[Contender]:
    for key in keys or ():
        if key not in CONTENDERS:
            raise ConfigError(f"{key!r} is not a contender. Give some of these, with commas: {', '.join(CONTENDERS)}.")
    return [contender for key, contender in CONTENDERS.items() if keys is None or key in keys]
