"""Data types by name, so that records can cross processes, and the casts that `direct` can replay."""

from __future__ import annotations

from functools import cache

import torch

CASTABLE = ("float32", "bfloat16", "float16")


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a data type")
    return dtype


@cache
def cast_route(chain: tuple[str, ...]) -> tuple[str, str, str] | None:
    """Reduce a chain of casts to (source, wire, destination) with the same values, or None if it needs more steps."""
    if len(set(chain)) > 1 and not set(chain) <= set(CASTABLE):
        return None
    steps: list[str] = []
    for name in chain:
        if len(steps) > 1 and steps[-1] == "float32":  # widening to float32 loses nothing
            steps.pop()
        if not steps or steps[-1] != name:
            steps.append(name)
    if len(steps) > 3:
        return None
    wire = steps[1] if len(steps) == 3 else min(steps, key=lambda name: dtype_named(name).itemsize)
    return steps[0], wire, steps[-1]
