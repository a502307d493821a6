"""Run a callback before any code first uses one of some parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn


class Tripwire:
    """While it is set, the parameters belong to a subclass that sees every use, `.data` included."""

    def __init__(self, parameters: Iterable[Tensor], on_first_use: Callable[[], None]) -> None:
        self._parameters = [parameter for parameter in parameters if type(parameter) is nn.Parameter]
        self._is_set = False
        lift = self.lift

        class Watched(nn.Parameter):
            @classmethod
            def __torch_function__(
                cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                lift()
                on_first_use()
                return func(*args, **(kwargs or {}))

        self._watched = Watched

    def set(self) -> None:
        self._is_set = True
        for parameter in self._parameters:
            parameter.__class__ = self._watched

    def lift(self) -> None:
        if self._is_set:
            self._is_set = False
            for parameter in self._parameters:
                parameter.__class__ = nn.Parameter
