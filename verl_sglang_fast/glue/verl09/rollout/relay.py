"""Weights that a checkpoint engine delivers, for a sender that blocks."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch import Tensor
from verl.utils.device import get_device_id, get_torch_device

from verl_sglang_fast.layout.manifest import Weights

T = TypeVar("T")


async def relay(weights: AsyncIterable[tuple[str, Tensor]], send: Callable[[Weights], T]) -> T:
    """Run `send` in a thread, while this event loop produces each tensor as it is asked for."""
    loop = asyncio.get_running_loop()
    source = aiter(weights)

    async def following() -> tuple[str, Tensor] | None:
        return await anext(source, None)

    def pulled() -> Iterator[tuple[str, Tensor]]:
        while (pair := asyncio.run_coroutine_threadsafe(following(), loop).result()) is not None:
            yield pair

    # A new thread starts on GPU 0.
    thread = ThreadPoolExecutor(1, initializer=get_torch_device().set_device, initargs=(get_device_id(),))
    try:
        return await loop.run_in_executor(thread, send, pulled())
    finally:
        thread.shutdown(wait=False)  # after a cancellation, the thread may be waiting for this very loop
