"""Groups for host tensors."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from verl_sglang_fast.transport.nccl import Run

Group = Any
"""A `ProcessGroup`, or one of its back ends alone. They have the same methods, but no common type."""
_SHORTEST_WAIT_S = 0.01
"""Gloo takes a wait of no time for one without a deadline."""


def gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str | None) -> Group:
    """Others reach this rank at `address`, unless the user has named an interface.

    Without either, gloo takes what the host's name resolves to, which in many containers is loopback.
    """
    if address is None or os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [backend.create_device(hostname=address)]
    options._timeout = timeout
    return backend(store, rank, size, options)


def wait_until(deadline: float, work: dist.Work) -> None:
    work.wait(timedelta(seconds=max(_SHORTEST_WAIT_S, deadline - time.monotonic())))


class GlooCommunicator:
    """Carries weights where there is no GPU."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._started: list[dist.Work] = []

    def start(self, outgoing: Tensor, sends: Iterable[Run], incoming: Tensor, receives: Iterable[Run]) -> None:
        for queue, buffer, runs in ((self._group.recv, incoming, receives), (self._group.send, outgoing, sends)):
            for peer, offset, nbytes in runs:
                self._started.append(queue([buffer[offset : offset + nbytes]], peer, 0))

    def start_broadcast(self, data: Tensor) -> None:
        self._started.append(self._group.broadcast(data, 0))

    def wait(self, deadline: float) -> None:
        started = self._started
        self._started = []
        for work in started:
            wait_until(deadline, work)

    def close(self) -> None:
        self._started = []
