"""What verl asks of `torch.cuda`, for the CPU."""

from __future__ import annotations

from types import SimpleNamespace

import psutil
import torch


def nothing(*args: object, **kwargs: object) -> None:
    pass


def _zero(*args: object, **kwargs: object) -> int:
    return 0


def _host_memory(*args: object) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _no_stats() -> dict[str, object]:
    return {kind: {"all": {"current": 0, "peak": 0}} for kind in ("allocated_bytes", "reserved_bytes")}


DEVICE_MODULE = SimpleNamespace(
    **{
        **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
        **dict.fromkeys(("empty_cache", "ipc_collect", "reset_peak_memory_stats", "set_device"), nothing),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), _zero),
        "get_device_name": lambda *args: "CPU",
        "get_device_properties": lambda *args: SimpleNamespace(total_memory=_host_memory()[1]),
        "get_rng_state": torch.get_rng_state,
        "manual_seed": torch.manual_seed,
        "manual_seed_all": torch.manual_seed,
        "mem_get_info": _host_memory,
        "memory_stats_as_nested_dict": _no_stats,
        "set_rng_state": torch.set_rng_state,
    }
)
