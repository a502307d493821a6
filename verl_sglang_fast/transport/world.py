"""Which processes take part in a sync, and where a `RankGroup` gets its process groups."""

from __future__ import annotations

import itertools
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from verl_sglang_fast.transport.gloo import Group, gloo_group

_serials = itertools.count()


class World(Protocol):
    """A set of processes that can form process groups. Making a group is a collective."""

    rank: int
    size: int
    trainer_ranks: range
    """The ranks that hold the trainer's shards."""
    rollout_ranks: range
    """The ranks that share a GPU with an engine rank."""
    address: str | None
    """At which the others reach this rank. None leaves that to gloo."""

    def name_of(self, rank: int) -> str:
        """For messages."""

    def store(self) -> dist.Store:
        """An empty one. Each rank's nth call gives the same."""

    def control_group(self, timeout: timedelta) -> Group:
        """A new group for small host tensors."""


class TrainerWorld:
    """The ranks of the default process group, or this process alone if there is none. Each sends and receives."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        if dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
        self.trainer_ranks = self.rollout_ranks = range(self.size)
        self.address: str | None = None  # verl's own group of these ranks has gloo too

    def name_of(self, rank: int) -> str:
        return f"rank {rank}"

    def store(self) -> dist.Store:
        return dist.PrefixStore(f"sglang_fast/{next(_serials)}", dist.distributed_c10d._get_default_store())

    def control_group(self, timeout: timedelta) -> Group:
        return dist.new_group(backend="gloo", timeout=timeout)


class JoinedWorld:
    """The trainer's ranks, and then those of a rollout on other GPUs. They share a store and no process group."""

    def __init__(
        self, store: dist.Store, rank: int, trainer_ranks: int, rollout_ranks: int, address: str | None
    ) -> None:
        self.rank = rank
        self.size = trainer_ranks + rollout_ranks
        self.trainer_ranks, self.rollout_ranks = range(trainer_ranks), range(trainer_ranks, self.size)
        self._store = store
        self._serials = itertools.count()
        self.address = address

    def name_of(self, rank: int) -> str:
        return (
            f"trainer rank {rank}" if rank in self.trainer_ranks else f"rollout rank {self.rollout_ranks.index(rank)}"
        )

    def store(self) -> dist.Store:
        # A connection serves one call at a time, and the heartbeat must go on while a group waits for its members.
        return dist.PrefixStore(str(next(self._serials)), self._store.clone())  # type: ignore[attr-defined]

    def control_group(self, timeout: timedelta) -> Group:
        return gloo_group(self._prefixed(str(next(self._serials))), self.rank, self.size, timeout, self.address)

    def header_group(self, timeout: timedelta) -> Group:
        """For the first trainer rank, as its rank 0, and the rollout ranks."""
        rank = [0, *self.rollout_ranks].index(self.rank)
        size = 1 + len(self.rollout_ranks)
        return gloo_group(self._prefixed("headers"), rank, size, timeout, self.address)

    def _prefixed(self, name: str) -> dist.Store:
        return dist.PrefixStore(name, self._store)
