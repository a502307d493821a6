"""A `torch` for one module at a time whose factories ignore requests for GPU and pinned memory.

Replacing the factories globally is not safe: transformers then leaves some buffers uninitialised, silently.
"""

from __future__ import annotations

from typing import Any

_FACTORIES = frozenset({"tensor", "empty", "zeros", "ones", "full", "arange"})


class _HostOnlyTorch:
    def __init__(self, devices_too: bool) -> None:
        self._devices_too = devices_too

    def __getattr__(self, name: str) -> object:
        import torch

        real = getattr(torch, name)
        if name == "device" and self._devices_too:
            return lambda *args: real("cpu")
        if name not in _FACTORIES:
            return real

        def on_host(*args: object, pin_memory: bool = False, **kwargs: object) -> object:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return real(*args, **kwargs)

        return on_host


def allocate_on_host(module: Any, devices_too: bool = False) -> None:
    """`devices_too` is for a module that only calls `torch.device`, and never uses it as a type."""
    module.torch = _HostOnlyTorch(devices_too)
