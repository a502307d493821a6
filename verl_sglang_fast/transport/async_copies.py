"""Plain copies by address, on the GPU's copy engine, beside the work of the current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import torch

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.transport.ipc import cuda_driver


class AsyncCopies:
    """On the CPU, all work has run by the time its call returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, copies: Iterable[tuple[int, int, int]]) -> torch.cuda.Event | None:
        """Queue (target, source, bytes) behind the current stream's work so far. Returns an event for `wait_for`."""
        if self._stream is None:
            for target, source, nbytes in copies:
                ctypes.memmove(target, source, nbytes)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        queue = cuda_driver().cuMemcpyAsync  # making a tensor of each address would take ten times as long
        for target, source, nbytes in copies:
            (status,) = queue(target, source, nbytes, self._stream.cuda_stream)
            if status:
                raise SyncError(f"{status.name}: could not copy between the trainer's GPU and host memory")
        return self._stream.record_event()

    def wait_for(self, event: torch.cuda.Event | None) -> None:
        """Have the current stream's later work wait for these copies."""
        if event is not None:
            torch.cuda.current_stream(self._device).wait_event(event)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
