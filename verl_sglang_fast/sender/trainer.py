"""What the sender needs to know of a trainer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import nn

from verl_sglang_fast.layout.trace import Weights


@dataclass(frozen=True)
class Trainer:
    models: Sequence[nn.Module]
    export: Callable[[], Weights]
    """A fresh, lazy pass over the weights."""
    offloads: bool = False
    """The parameters leave the GPU between steps, so the engine must not keep their memory mapped."""
    readable: Callable[[], AbstractContextManager[object]] = nullcontext
    """Within this the GPU can read the parameters, even while they are offloaded. It may be nested."""
