"""The few things that differ between a GPU and the CPU."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

import torch


def use_device(device: torch.device) -> None:
    """For a new thread, which starts on the first visible GPU. That may be another rank's."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def start_thread(work: Callable[[], object], device: torch.device) -> threading.Thread:
    """On that device. It does not keep the process from ending."""

    def run() -> None:
        use_device(device)
        work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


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


def has_room(device: torch.device, nbytes: int) -> bool:
    """Beside all that any process holds there."""
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] >= nbytes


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


def nvlink_domain(device: torch.device) -> str:
    """Equal for the GPUs that NCCL connects without the network: those of a host, or of a rack such as GB200 NVL72."""
    if device.type == "cuda" and os.environ.get("NCCL_MNNVL_ENABLE") != "0":
        return _fabric_of(device_id(device)) or host_id()
    return host_id()


def _fabric_of(uuid: str) -> str | None:
    """None unless NVLink reaches beyond this GPU's host."""
    with suppress(ImportError, AttributeError):  # SGLang brings the library, whose old releases know of no such links
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            fabric = pynvml.c_nvmlGpuFabricInfo_t()
            pynvml.nvmlDeviceGetGpuFabricInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid), ctypes.byref(fabric))
            cluster = bytes(fabric.clusterUuid)
            if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster):
                return f"{cluster.hex()}/{fabric.cliqueId}"
    return None
