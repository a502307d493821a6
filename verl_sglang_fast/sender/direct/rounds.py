"""One rank's copies that read one kind of source: those that its engine makes in place, and those that go in rounds."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.kernels.copier import Copier, Runnable
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import Table, make_table
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.sender.direct.collectives import exchange_rounds
from verl_sglang_fast.sender.direct.exchange import Exchange, Fetching, round_bytes
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound, LocalRound, local_rounds
from verl_sglang_fast.sender.direct.sources import Location
from verl_sglang_fast.transport.device import synchronize
from verl_sglang_fast.transport.exchange_group import ExchangeGroup
from verl_sglang_fast.transport.messages import Scatter
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.ring import Ring


class Reader(Protocol):
    """How to get the bytes of the sources that the planner has numbered."""

    quantizes: bool
    reads_trainer: bool
    """And not a buffer of ours, which is always on the device."""

    def shareable_tensor(self, copy: Copy) -> int | None:
        """The number of the trainer's tensor from which an engine could make this copy alone, if there is one."""

    def translate(self, table: Table) -> Table:
        """From the planner's numbers to those of `locate`."""

    def copier(self, table: Table, device: torch.device) -> Runnable: ...

    def locate(self, sources: Location) -> Location: ...


class PlainReader:
    """The sources are the trainer's tensors."""

    quantizes = False
    reads_trainer = True

    def shareable_tensor(self, copy: Copy) -> int:
        return copy.source

    def translate(self, table: Table) -> Table:
        return table

    def copier(self, table: Table, device: torch.device) -> Runnable:
        return Copier(table, device)

    def locate(self, sources: Location) -> Location:
        return sources


class Rounds:
    """Making one and running it are collectives."""

    def __init__(
        self,
        group: RankGroup,
        pulls: dict[int, list[Copy]],
        reader: Reader,
        offloads: bool,
        bucket_bytes: int,
        device: torch.device,
        altered: bool = False,
    ) -> None:
        self.altered = altered
        """The engine keeps other bits than those that travel, so a delta can neither patch nor check them."""
        self._reader = reader
        self._bucket_bytes = bucket_bytes
        self._device = device
        # An offloaded rank sends to itself through the exchange too, so that each byte leaves the host once.
        local = [] if offloads else pulls.pop(group.rank, [])
        self._local = [(copy, reader.shareable_tensor(copy)) for copy in local]
        self.shareable = {tensor for _, tensor in self._local if tensor is not None}
        rounds = exchange_rounds(group, pulls, round_bytes(bucket_bytes, offloads, reader.quantizes), offloads)
        for step in rounds:
            step.fetch = reader.translate(step.fetch)
        from_host = offloads and reader.reads_trainer
        self._exchange = Exchange(rounds, from_host, bucket_bytes, device, reader.copier)
        self._staged: list[tuple[LocalRound, Runnable]] = []

    @property
    def exchanged(self) -> list[ExchangeRound]:
        return self._exchange.rounds

    @property
    def scatters(self) -> list[Table]:
        """The engine's table for each round."""
        return [step.scatter for step in self._exchange.rounds] + [step.scatter for step, _ in self._staged]

    @property
    def slot_bytes(self) -> int:
        return max([self._exchange.slot_bytes, *(step.nbytes for step, _ in self._staged)])

    def share(self, shared: NDArray[np.bool_]) -> Table:
        """The engine can read these of the trainer's tensors. Returns its table for them, and stages the others."""
        in_place: list[Copy] = []
        staged: list[Copy] = []
        for copy, tensor in self._local:
            (in_place if tensor is not None and shared[tensor] else staged).append(copy)
        self._staged = []
        for step in local_rounds(staged, self._bucket_bytes):
            self._staged.append((step, self._reader.copier(self._reader.translate(step.fetch), self._device)))
        return self._reader.translate(make_table(in_place))

    def fetching(self, sources: Location, more_buffers: list[int]) -> AbstractContextManager[Fetching]:
        """What the exchange would send. Not a collective."""
        return self._exchange.fetching(self._reader.locate(sources), more_buffers)

    def run(self, peers: ExchangeGroup, sources: Location, ring: Ring, first: int) -> int:
        """The engine knows the rounds by numbers from `first` on. Returns the next number."""
        sources = self._reader.locate(sources)
        self._exchange.run(peers, sources, ring, first)
        first += len(self._exchange.rounds)
        slots = [PointerTable.of([slot], self._device) for slot in ring.slots]
        for number, (_, fetch) in enumerate(self._staged, first):
            slot = ring.acquire()
            fetch.run(sources.pointers, slots[slot])
            synchronize(self._device)
            ring.submit(slot, Scatter(slot, number))
        return first + len(self._staged)
