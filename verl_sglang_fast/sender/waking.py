"""Check that an engine has room to wake. Its memory saver would end the scheduler, and say nothing of why."""

from __future__ import annotations

from typing import Protocol

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.memory.job import GIB, MIB
from verl_sglang_fast.memory.report import gib
from verl_sglang_fast.transport.rank_group import RankGroup

_NAMES = {"weights": "weights", "kv_cache": "KV cache"}
_ROUNDING = 6 * MIB
"""SGLang reports sizes in hundredths of a GiB."""


class DeviceModule(Protocol):
    """`torch.cuda`, or what verl has in its place."""

    def mem_get_info(self) -> tuple[int, int]: ...

    def memory_allocated(self) -> int: ...

    def synchronize(self) -> None: ...

    def empty_cache(self) -> None: ...


def check_room(group: RankGroup, needs: dict[str, int], device_module: DeviceModule) -> None:
    """A collective, so no engine wakes while a trainer rank is still offloading. `needs` has bytes by SGLang's tag."""
    with group.raise_on_all_ranks():
        needed = sum(needs.values()) - _ROUNDING
        free, total = device_module.mem_get_info()
        if free < needed:
            device_module.synchronize()
            device_module.empty_cache()
            free, total = device_module.mem_get_info()
        if free < needed:
            what = " and ".join(_NAMES.get(tag, tag) for tag in needs)
            raise SyncError(
                f"the engine's {what} cannot wake: {gib(needed)} GiB are "
                f"needed and {gib(free)} GiB are free, so {gib(needed - free)} GiB are missing. The trainer's tensors "
                f"take {device_module.memory_allocated() / GIB:.1f} of this GPU's {gib(total)} GiB. Turn on its "
                "param_offload and optimizer_offload, or set a lower gpu_memory_utilization."
            )
