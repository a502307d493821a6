"""The trainer's side of `direct`: plan once, then replay."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.layout.contents import Piece
from verl_sglang_fast.layout.directory import source_names
from verl_sglang_fast.layout.learn import ExportTrace
from verl_sglang_fast.layout.planner import plan_pulls
from verl_sglang_fast.layout.rounds import ALIGNMENT
from verl_sglang_fast.sender.schedule import LocalRound, exchange_rounds, gather_directory, local_rounds
from verl_sglang_fast.sender.sources import Loan, Sources
from verl_sglang_fast.transport.copier import Copier, Places
from verl_sglang_fast.transport.device import host_id, release_cached_memory, synchronize
from verl_sglang_fast.transport.host_fetch import HostFetch
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Complete, Install, Scatter
from verl_sglang_fast.transport.ring import Ring, open_ring
from verl_sglang_fast.transport.table import Table, make_table
from verl_sglang_fast.transport.team import Team


class DirectPlan:
    """Building one and replaying it are collectives."""

    def __init__(
        self,
        team: Team,
        trace: ExportTrace,
        wanted: dict[str, list[Piece]],
        offloads: bool,
        bucket_bytes: int,
        device: torch.device,
    ) -> None:
        self._team = team
        self._bucket_bytes = bucket_bytes
        self._offloads = offloads
        self._device = device
        directory = gather_directory(team, host_id(), trace.held)
        with team.together():
            pulls = plan_pulls(team.rank, wanted, directory)
        del directory
        self.received_bytes = pulls.received_bytes
        fills, echoes = make_table(pulls.fills).tobytes(), make_table(pulls.echoes).tobytes()
        self._last_tables = fills, pulls.constants, echoes, pulls.reworks

        # An offloaded rank sends to itself through the exchange too, so that each byte leaves the host once.
        self._local = [] if offloads and team.size > 1 else pulls.copies.pop(team.rank, [])
        self._exchange = [
            (step, Copier(step.fetch, device), Copier(step.fan_out, device))
            for step in exchange_rounds(team, pulls.copies, bucket_bytes)
        ]
        lendable = set() if offloads else {copy.source for copy in self._local}
        self.sources = Sources(trace.state.pick(source_names(trace.held)), lendable, device)
        self._lent: NDArray[np.bool_] | None = None
        self._may_start = False
        self._started: Loan | None = None
        self._staged: list[tuple[LocalRound, Copier | HostFetch]] = []

    def get_set(self) -> None:
        """Call it at each sync, before `head_start` and `replay`."""
        synchronize(self._device)  # the optimizer's writes may still be queued
        self._started = None
        self._may_start = self._lent is not None and self.sources.loan_stands()

    def head_start(self, link: Link) -> None:
        """Start the engine's in-place copies as at the last sync, before it is known that they are still right.

        Checking every tensor takes half as long as they do. If one has changed, `replay` writes all of them again.
        """
        if self._may_start:
            self._start(link)

    def replay(self, link: Link) -> None:
        """`sources.refresh()` must have run for this sync."""
        if self._started is not self.sources.loan:
            self._start(link)
        sizes = [sum(step.received) for step, _, _ in self._exchange] + [step.nbytes for step, _ in self._staged]
        if sizes:
            with open_ring(link, max(ALIGNMENT, *sizes), self._device) as ring:
                self._run_exchange(ring)
                self._run_staged(ring)
        link.post(Complete())

    def _start(self, link: Link) -> None:
        loan = self._started = self.sources.loan
        if self._lent is None or not np.array_equal(loan.lent, self._lent):
            self._install(link, loan.lent)
        link.post(loan.command)

    def _install(self, link: Link, lent: NDArray[np.bool_]) -> None:
        """Which local bytes the engine reads in place is this rank's own affair, and may change between syncs."""
        in_place = make_table(copy for copy in self._local if lent[copy.source])
        places, unlent = self.sources.places, [copy for copy in self._local if not lent[copy.source]]
        unlent.sort(key=lambda copy: (places.addresses[copy.source], copy.move.there))  # so that neighbours form runs
        staged = local_rounds(unlent, self._bucket_bytes)
        self._staged, self._lent = [(step, self._fetcher(step.fetch)) for step in staged], lent
        rounds = [step.scatter for step, _, _ in self._exchange] + [step.scatter for step in staged]
        link.post(Install(in_place.tobytes(), [table.tobytes() for table in rounds], *self._last_tables))

    def _fetcher(self, table: Table) -> Copier | HostFetch:
        if self._offloads:
            return HostFetch(table, self.sources.places, self.sources.allocations, self._device)
        return Copier(table, self._device)

    def _run_exchange(self, ring: Ring) -> None:
        """While one round is on the network, the next is fetched and the engine scatters the last."""
        if not self._exchange:
            return
        inbox_bytes = max(step.fetched for step, _, _ in self._exchange)
        outbox_bytes = max(sum(step.sent) for step, _, _ in self._exchange)
        with _scratch(inbox_bytes + outbox_bytes, self._device) as scratch:
            boxes = scratch.split([inbox_bytes, outbox_bytes])
            inbox, outbox = (Places.of([box], self._device) for box in boxes)
            fetches = (fetch for _, fetch, _ in self._exchange)
            next(fetches).run(self.sources.places, inbox)
            for number, (step, _, fan_out) in enumerate(self._exchange):
                fan_out.run(inbox, outbox)
                slot = ring.acquire()
                exchange = self._team.exchange(ring.slots[slot], boxes[1], step.received, step.sent)
                if following := next(fetches, None):
                    following.run(self.sources.places, inbox)
                self._team.complete(exchange, self._device)
                synchronize(self._device)
                ring.hand_over(slot, Scatter(slot, number))

    def _run_staged(self, ring: Ring) -> None:
        slots = [Places.of([slot], self._device) for slot in ring.slots]
        for number, (_, fetch) in enumerate(self._staged, len(self._exchange)):
            slot = ring.acquire()
            fetch.run(self.sources.places, slots[slot])
            synchronize(self._device)
            ring.hand_over(slot, Scatter(slot, number))


@contextmanager
def _scratch(nbytes: int, device: torch.device) -> Iterator[Tensor]:
    """Memory that is back with the device afterwards, whoever still has a view of it."""
    scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
    try:
        yield scratch
    finally:
        scratch.untyped_storage().resize_(0)
        release_cached_memory(device)
