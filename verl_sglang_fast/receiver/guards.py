"""Keep an engine from generating with the weights of half a sync."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from torch import nn

from verl_sglang_fast.errors import SyncError


class ForwardGuard:
    """From a sync's first write until all ranks have finished it, the model cannot run."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = vars(model)
        self._forward: Callable[..., object] | None = None

    def close(self) -> None:
        if self._attributes.get("forward") is not _refuse:
            self._forward = self._attributes.get("forward")
            self._attributes["forward"] = _refuse

    def open(self) -> None:
        del self._attributes["forward"]
        if self._forward is not None:
            self._attributes["forward"] = self._forward


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise SyncError("a sync failed half-way, so this engine's weights are a mixture and it must not generate")
