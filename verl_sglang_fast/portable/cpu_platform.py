"""A verl platform whose accelerator is the CPU."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA

from verl_sglang_fast.portable.cpu_device import DEVICE_MODULE, nothing


class ComputeDevice(str):
    """The "cpu" that stands for the accelerator, as opposed to the plain "cpu" that verl offloads to."""


class CpuPlatform(PlatformCUDA):
    device_name = ComputeDevice("cpu")
    vendor_name = "cpu"
    device_module = DEVICE_MODULE
    empty_cache = set_allocator_settings = set_device = synchronize = nothing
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

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()
