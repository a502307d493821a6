"""How long offloading keeps the GPU waiting, and how full the GPU gets."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from verl_sglang_fast.transport.device import synchronize


class DeviceMemory(Protocol):
    """`torch.cuda`, or what verl has in its place."""

    def mem_get_info(self) -> tuple[int, int]: ...

    def memory_stats_as_nested_dict(self) -> dict[str, Any]:
        """`memory_allocated` and its kin each flatten all of this, which takes far longer."""


class Peak(NamedTuple):
    free: int
    role: str
    """The model in whose pass it was."""


class Meter:
    """One for each trainer process. Memory that PyTorch has cached counts as free."""

    def __init__(self, device: torch.device, memory: DeviceMemory) -> None:
        self._device = device
        self._memory = memory
        self.waited_s = 0.0
        self._timing = False
        self.least_free, self.total = memory.mem_get_info()
        self._peaks: list[Peak] = []
        self._most_allocated = self._allocated()["peak"]

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Add the block's time to `waited_s`. It may be nested."""
        if self._timing:
            yield
            return
        synchronize(self._device)  # until then the GPU computes
        started = time.perf_counter()
        self._timing = True
        try:
            yield
            synchronize(self._device)
        finally:
            self._timing = False
            self.waited_s += time.perf_counter() - started

    def free(self) -> int:
        stats = self._memory.memory_stats_as_nested_dict()
        cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
        free: int = self._memory.mem_get_info()[0] + cached
        self.least_free = min(self.least_free, free)
        return free

    def note_peak(self, role: str) -> None:
        """verl logs PyTorch's high-water mark, so we never reset it, and see only a peak that raises it."""
        free = self.free()
        allocated = self._allocated()
        if allocated["peak"] > self._most_allocated:
            self._peaks.append(Peak(free + allocated["current"] - allocated["peak"], role))
            self.least_free = min(self.least_free, self._peaks[-1].free)
        self._most_allocated = allocated["peak"]

    def take_peak(self) -> Peak | None:
        """The highest since the last call."""
        peaks = self._peaks
        self._peaks = []
        return min(peaks, default=None)

    def _allocated(self) -> dict[str, int]:
        return dict(self._memory.memory_stats_as_nested_dict()["allocated_bytes"]["all"])
