"""What carries weights between some ranks of a sync: NCCL, or gloo where there is no GPU."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.transport.deadline import finish_by
from verl_sglang_fast.transport.gloo import GlooCommunicator, gloo_group
from verl_sglang_fast.transport.nccl import NcclCommunicator, Run, unique_id
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.through_hosts import HostCommunicator


class Communicator(Protocol):
    """Its peers have numbers of its own. Transfers start after the work that the current stream has so far."""

    def start(self, outgoing: Tensor, sends: Iterable[Run], incoming: Tensor, receives: Iterable[Run]) -> None:
        """Only peers that have a run are ever connected."""

    def start_broadcast(self, data: Tensor) -> None:
        """From the first member."""

    def wait(self, deadline: float) -> None:
        """For all that was started. It raises once `time.monotonic` has passed the deadline."""

    def close(self) -> None:
        """Not a collective."""


def open_communicator(
    group: RankGroup,
    members: Sequence[int],
    device: torch.device,
    first_use: Callable[[Communicator], None],
    channels: int,
    to_each_remote_peer: int = 1,
    through_hosts: bool = False,
) -> Communicator | None:
    """A collective over the whole group, in which each rank joins its own `members`, if it is one of them.

    `first_use` must start a transfer over each connection. NCCL makes them only then, and takes their memory.
    """
    joins = group.rank in members
    make = _maker(group, members if joins else [], device, channels, to_each_remote_peer, through_hosts)
    deadline = time.monotonic() + group.timeout.total_seconds()

    def connect() -> Communicator:
        communicator = make()
        with transfer([communicator], deadline - time.monotonic()):
            first_use(communicator)
        return communicator

    with group.raise_on_all_ranks():
        try:
            return finish_by(deadline, connect, device) if joins else None
        except TimeoutError:
            raise SyncError(
                f"the ranks did not connect within {group.timeout.total_seconds():g} s. Check the links between "
                "their GPUs with `verl-sglang-fast doctor`, or set NCCL_DEBUG=INFO to see where NCCL waits."
            ) from None


@contextmanager
def transfer(communicators: Sequence[Communicator], timeout_s: float) -> Iterator[None]:
    """When the block has ended, in any way, nothing that it started still reads or writes its buffers."""
    deadline = time.monotonic() + timeout_s
    try:
        yield
        for communicator in communicators:
            communicator.wait(deadline)
    except BaseException:
        for communicator in communicators:
            communicator.close()
        raise


def _maker(
    group: RankGroup,
    members: Sequence[int],
    device: torch.device,
    channels: int,
    to_each_remote_peer: int,
    through_hosts: bool,
) -> Callable[[], Communicator]:
    """A collective. A rank with no members must not call what it returns."""
    first = members[0] if members else 0
    rank = members.index(group.rank) if members else -1
    if through_hosts or device.type != "cuda":
        kind = HostCommunicator if through_hosts else GlooCommunicator
        store = dist.PrefixStore(str(first), group.world.store())
        return lambda: kind(gloo_group(store, rank, len(members), group.timeout, group.world.address))
    with group.raise_on_all_ranks():
        name = unique_id(device) if rank == 0 else b""
    name = group.all_gather(name)[first]
    return partial(NcclCommunicator, name, rank, len(members), device, channels, to_each_remote_peer)
