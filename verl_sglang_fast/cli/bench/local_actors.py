"""Ray's way to call an actor, `handle.method.remote(...)`, for objects of this process and of its children."""

from __future__ import annotations

import asyncio
import functools
import multiprocessing
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

_hosted: list[object] = []
"""In a child, its one object."""


class Handle:
    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Any:
        return SimpleNamespace(remote=functools.partial(self._call, method))


def here(actor: object) -> Any:
    """Its methods must be coroutines."""
    return Handle(lambda method, *args: asyncio.ensure_future(getattr(actor, method)(*args)))


async def in_a_child(kind: type, *args: object) -> Any:
    child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    run = functools.partial(asyncio.get_running_loop().run_in_executor, child)
    await run(_make, kind, *args)
    return Handle(functools.partial(run, _call))


def _make(kind: type, *args: object) -> None:
    _hosted.append(kind(*args))


def _call(method: str, *args: object) -> object:
    return getattr(_hosted[0], method)(*args)
