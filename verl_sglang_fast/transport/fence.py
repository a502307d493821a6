"""Lets the trainer wait for work that the engine has queued on their GPU, while the engine does other things."""

from __future__ import annotations

import time
from functools import lru_cache
from typing import Any

import torch

from verl_sglang_fast.errors import SyncError


class Fence:
    """The engine's side. On the CPU all work has run by the time its call returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event(interprocess=True) if device.type == "cuda" else None

    def place(self) -> bytes:
        """Returns what `wait_for_fence` needs to wait for all work queued so far."""
        if self._event is None:
            return b""
        self._event.record(torch.cuda.current_stream(self._device))
        return bytes(self._event.ipc_handle())


def wait_for_fence(handle: bytes, device: torch.device, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    # Polled, because the fence of an engine that has crashed is never reached.
    while handle and not _opened(handle, device).query():
        if time.monotonic() > deadline:
            raise SyncError(f"the engine's copies did not end within {timeout_s:g} s")


@lru_cache(maxsize=1)
def _opened(handle: bytes, device: torch.device) -> Any:
    return torch.cuda.Event.from_ipc_handle(device, handle)
