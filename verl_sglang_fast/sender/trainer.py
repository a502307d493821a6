"""What the sender needs to know of a trainer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from verl_sglang_fast.layout.manifest import Weights


class ParameterStore(Protocol):
    """Knows where one model's parameters are between steps, and makes them readable for a sync."""

    @property
    def offloads(self) -> bool:
        """They leave the GPU between steps, so the engine must not keep their memory mapped."""

    def readable(self) -> AbstractContextManager[object]:
        """Within this the GPU can read them. It may be nested."""


@dataclass(frozen=True)
class InPlaceStore:
    """For parameters that the GPU can always read: in its own memory, or in pinned host memory."""

    offloads: bool = False

    def readable(self) -> AbstractContextManager[object]:
        return nullcontext()


@dataclass(frozen=True)
class Trainer:
    models: Sequence[nn.Module]
    export: Callable[[], Weights]
    """A fresh, lazy pass over the weights."""
    store: ParameterStore = InPlaceStore()


NO_TRAINER = Trainer([], tuple)
"""For a rank that only receives."""
