"""A verl platform whose accelerator is the CPU."""

from __future__ import annotations

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA


class ComputeDevice(str):
    """The "cpu" that stands for the accelerator, as opposed to the plain "cpu" that verl offloads to."""


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _zero(*args: Any, **kwargs: Any) -> int:
    return 0


def _host_memory(*args: Any) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


_DEVICE_MODULE = SimpleNamespace(
    **{
        **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
        **dict.fromkeys(("empty_cache", "ipc_collect", "reset_peak_memory_stats", "set_device"), _nothing),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), _zero),
        "get_device_name": lambda *args: "CPU",
        "get_device_properties": lambda *args: SimpleNamespace(total_memory=_host_memory()[1]),
        "get_rng_state": torch.get_rng_state,
        "manual_seed": torch.manual_seed,
        "manual_seed_all": torch.manual_seed,
        "mem_get_info": _host_memory,
        "set_rng_state": torch.set_rng_state,
    }
)


class CpuPlatform(PlatformCUDA):
    device_name = ComputeDevice("cpu")
    vendor_name = "cpu"
    device_module = _DEVICE_MODULE
    empty_cache = set_allocator_settings = set_device = synchronize = _nothing
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self) -> bool:
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def device_count(self) -> int:
        return 1

    def communication_backend_name(self) -> str:
        return "gloo"

    def nvtx_range(self, msg: str) -> Any:
        return nullcontext()
