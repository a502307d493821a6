"""One rank's rounds of the all-to-all: fetch, fan out, exchange, and hand the result to the engine."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from verl_sglang_fast.kernels.copier import Copier, MakeCopier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound
from verl_sglang_fast.sender.direct.sources import Location
from verl_sglang_fast.transport.device import release_cached_memory, synchronize
from verl_sglang_fast.transport.exchange_group import ExchangeGroup
from verl_sglang_fast.transport.host_fetch import STAGING_BUFFERS, HostFetch
from verl_sglang_fast.transport.messages import Scatter
from verl_sglang_fast.transport.ring import SLOTS

_BUCKETS = 4
"""What a sync may hold: the ring's two slots, the inbox and the outbox."""
_OFFLOADED_SHARE = 5 / 8
"""An offloaded rank has two staging buffers too, each a little larger than a round."""
_OFFLOADED_FP8_SHARE = 7 / 16
"""Those then hold two bytes for each one that is sent."""


def round_bytes(bucket_bytes: int, offloads: bool, quantizes: bool = False) -> int:
    """The most that a rank may send or receive in one round."""
    if not offloads:
        return bucket_bytes
    return int(bucket_bytes * (_OFFLOADED_FP8_SHARE if quantizes else _OFFLOADED_SHARE))


class Scattering(Protocol):
    """A `Ring`, or what stands for one."""

    slots: list[Tensor]

    def acquire(self) -> int: ...

    def submit(self, slot: int, command: Scatter) -> None: ...


class Fetching(NamedTuple):
    steps: Iterator[None]
    """Each queues the next round's copies into the inbox."""
    inbox: Tensor
    more_buffers: list[Tensor]


class Exchange:
    def __init__(
        self,
        rounds: list[ExchangeRound],
        offloads: bool,
        bucket_bytes: int,
        device: torch.device,
        copier: MakeCopier = Copier,
    ) -> None:
        """`copier` is for the tables that fetch."""
        self._copier = copier
        self.rounds = rounds
        self.slot_bytes = max((step.received.total for step in rounds), default=0)
        self._offloads = offloads
        self._device = device
        self._inbox_bytes = max((step.fetched for step in rounds), default=0)
        self._outbox_bytes = max((step.sent.total for step in rounds), default=0)
        spare = _BUCKETS * bucket_bytes - SLOTS * self.slot_bytes - self._inbox_bytes - self._outbox_bytes
        self._most_staged = spare // STAGING_BUFFERS
        self._fan_outs = [Copier(step.fan_out, device) for step in rounds]
        self._fetches = [] if offloads else [copier(step.fetch, device) for step in rounds]
        self._host_fetch: HostFetch | None = None

    def run(self, peers: ExchangeGroup, sources: Location, ring: Scattering, first: int = 0) -> None:
        """While one round is on the network, the next is fetched and the engine scatters the last.

        `first` is the number under which the engine knows the first of these rounds.
        """
        if not self.rounds:
            return
        with self.fetching(sources, [self._outbox_bytes]) as (fetches, fetched, (outgoing,)):
            inbox = PointerTable.of([fetched], self._device)
            outbox = PointerTable.of([outgoing], self._device)
            next(fetches)
            for number, (step, fan_out) in enumerate(zip(self.rounds, self._fan_outs, strict=True), first):
                fan_out.run(inbox, outbox)
                slot = ring.acquire()
                with peers.carrying(outgoing, step.sent, ring.slots[slot], step.received):
                    next(fetches, None)
                synchronize(self._device)
                ring.submit(slot, Scatter(slot, number))

    @contextmanager
    def fetching(self, sources: Location, more_buffers: list[int]) -> Iterator[Fetching]:
        """`more_buffers` are sizes."""
        host_fetch = self._host_fetch_for(sources)
        staging_bytes = [host_fetch.staging_bytes] * STAGING_BUFFERS if host_fetch else []
        with scratch([self._inbox_bytes, *more_buffers, *staging_bytes], self._device) as (fetched, *others):
            inbox = PointerTable.of([fetched], self._device)
            if host_fetch:
                fetches = host_fetch.rounds(sources.pointers, inbox, others[len(more_buffers) :])
            else:
                fetches = self._fetch_on_device(sources.pointers, inbox)
            with closing(fetches):
                yield Fetching(fetches, fetched, others[: len(more_buffers)])

    def _host_fetch_for(self, sources: Location) -> HostFetch | None:
        if self._offloads and (self._host_fetch is None or not self._host_fetch.layout.matches(sources.layout)):
            tables = [step.fetch for step in self.rounds]
            self._host_fetch = HostFetch(tables, sources.layout, self._most_staged, self._device, self._copier)
        return self._host_fetch

    def _fetch_on_device(self, sources: PointerTable, inbox: PointerTable) -> Generator[None, None, None]:
        for fetch in self._fetches:
            fetch.run(sources, inbox)
            yield


@contextmanager
def scratch(sizes: list[int], device: torch.device) -> Iterator[Sequence[Tensor]]:
    """Buffers that are back with the device afterwards, whoever still has a view of them."""
    memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    try:
        yield memory.split(sizes)
    finally:
        memory.untyped_storage().resize_(0)
        release_cached_memory(device)
