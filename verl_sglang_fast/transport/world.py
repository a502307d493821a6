"""Where a `RankGroup` gets its process groups."""

from __future__ import annotations

from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist

from verl_sglang_fast.transport.exchange_group import exchange_group


class World(Protocol):
    """A set of processes that can form process groups. Making a group is a collective."""

    rank: int
    size: int

    def store(self) -> dist.Store: ...

    def control_group(self, timeout: timedelta) -> dist.ProcessGroup:
        """A new group for small host tensors."""

    def exchange_group(self, device: torch.device) -> dist.ProcessGroup:
        """The group that carries weights."""


class TrainerWorld:
    """The ranks of the default process group, or this process alone if there is none."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def store(self) -> dist.Store:
        return dist.distributed_c10d._get_default_store()

    def control_group(self, timeout: timedelta) -> dist.ProcessGroup:
        return dist.new_group(backend="gloo", timeout=timeout)

    def exchange_group(self, device: torch.device) -> dist.ProcessGroup:
        return exchange_group(device)
