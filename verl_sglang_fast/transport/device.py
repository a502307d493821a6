"""The few things that differ between a GPU and the CPU."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Protocol

import torch


def synchronize(device: torch.device) -> None:
    """Wait for this process's queued work. Another process may touch shared memory only after that."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def synchronize_all_streams(device: torch.device) -> None:
    """Also wait for work that other code has queued on streams of its own."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


def mark(device: torch.device) -> Event:
    """An event for the work queued so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else torch.cpu.Event()


def release_cached_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


@cache
def device_id(device: torch.device) -> str:
    """The same in all processes, whatever CUDA_VISIBLE_DEVICES is in each."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else device.type


@cache
def host_id() -> str:
    """Equal in two processes exactly if they can reach each other's Unix sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
