"""What happens to a value on its way: casts, which the copies make, and arithmetic, which the engine then does.

The engine does it in place after the copies, if that rounds exactly alike. Gemma's norms and Mamba's `A` need this.
"""

from __future__ import annotations

from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor

from verl_sglang_fast.layout.dtypes import CASTABLE, dtype_named


class Arithmetic(Struct, frozen=True, array_like=True):
    """An operation on each element by itself, in the data type that it has at that step."""

    operation: Literal["add", "exp", "neg"]
    constant: float = 0.0
    """What "add" adds."""

    def __str__(self) -> str:
        return f"add {self.constant:g}" if self.operation == "add" else self.operation


Steps = tuple[str | Arithmetic, ...]
"""A name is a cast to that data type. The first step and the last are always names."""


def addition(constant: object, dtype: torch.dtype) -> Arithmetic | None:
    """None unless adding this gives the same bits on any device, and differs from all that it does not equal.

    The CPU rounds a constant to `dtype` before it adds, and CUDA does not. Adding 0.0 changes the sign of -0.0 and
    adding -0.0 does not, yet the two constants are equal.
    """
    if not isinstance(constant, int | float) or constant == 0:
        return None
    exact = torch.tensor(float(constant), dtype=dtype, device="cpu").item() == constant
    return Arithmetic("add", float(constant)) if exact else None


def split_steps(steps: Steps) -> tuple[tuple[str, ...], Steps] | None:
    """Casts that end in the target's data type, and the steps that are then left to do in the target.

    Between the two the value waits in the target. None if that would round it where `steps` does not.
    """
    casts: list[str] = []
    for step in steps:
        if isinstance(step, Arithmetic):
            break
        casts.append(step)
    else:
        return tuple(casts), ()
    target = str(steps[-1])
    for at in reversed(range(len(casts))):
        if casts[at] == target or (target == "float32" and casts[at] in CASTABLE):
            return (*casts[: at + 1], target), steps[at:]
    return None


def apply_steps(steps: Steps, target: Tensor) -> None:
    values = target
    for step in steps:
        if isinstance(step, str):
            values = values.to(dtype_named(step))
        elif step.operation == "add":
            values.add_(step.constant)
        elif step.operation == "exp":
            values.exp_()
        else:
            values.neg_()
    if values is not target:
        target.copy_(values)
