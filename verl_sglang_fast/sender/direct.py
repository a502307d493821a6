"""The trainer's side of `direct`: plan once, then replay."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.contents import Piece
from verl_sglang_fast.layout.learn import ExportTrace
from verl_sglang_fast.layout.planner import plan_pulls
from verl_sglang_fast.layout.rounds import ALIGNMENT
from verl_sglang_fast.sender.exchange import Exchange, round_bytes
from verl_sglang_fast.sender.noise import Noise
from verl_sglang_fast.sender.schedule import LocalRound, exchange_rounds, gather_directory, local_rounds
from verl_sglang_fast.sender.sources import Loan, Location, Sources
from verl_sglang_fast.transport.copier import Copier, Places
from verl_sglang_fast.transport.device import host_id, synchronize
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Complete, Install, Scatter, Unmap
from verl_sglang_fast.transport.ring import Ring, open_ring
from verl_sglang_fast.transport.table import make_table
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
        self._bucket_bytes = bucket_bytes
        self._device = device
        directory = gather_directory(team, host_id(), trace.held)
        with team.together():
            pulls = plan_pulls(team.rank, wanted, directory)
        del directory
        self.received_bytes = pulls.received_bytes
        fills, echoes = make_table(pulls.fills).tobytes(), make_table(pulls.echoes).tobytes()
        self._last_tables = fills, pulls.constants, echoes, pulls.reworks

        # An offloaded rank sends to itself through the exchange too, so that each byte leaves the host once.
        self._local = [] if offloads else pulls.copies.pop(team.rank, [])
        rounds = exchange_rounds(team, pulls.copies, round_bytes(bucket_bytes, offloads), offloads)
        self._exchange = Exchange(team, rounds, offloads, bucket_bytes, device)
        lendable = {copy.source for copy in self._local}
        self._sources = Sources(trace.sources, lendable, device)
        self._watch = trace.watch
        self.noise = Noise(trace.sources, trace.held)
        self._lent: NDArray[np.bool_] | None = None
        self._may_start = False
        self._started: Loan | None = None
        self._staged: list[tuple[LocalRound, Copier]] = []
        with team.together():
            self._sources.refresh()

    def get_set(self) -> None:
        """Call it at each sync, before `head_start` and `replay`."""
        self._started = None
        self._may_start = self._lent is not None and self._sources.loan_stands()

    def head_start(self, link: Link) -> None:
        """Start the engine's in-place copies as at the last sync, before it is known that they are still right.

        Checking every tensor takes half as long as they do. If one has changed, `replay` writes all of them again.
        """
        if self._may_start:
            self._start(link, self._sources.location.loan)

    def refresh(self) -> bool:
        """Find the trainer's tensors. False if the trainer is no longer the one that was traced. Not a collective."""
        if not self._watch.unchanged():
            return False
        try:
            self._sources.refresh()
        except NotDirect:
            return False  # planning again meets the same obstacle, on all ranks together
        return True

    def replay(self, link: Link) -> None:
        """`refresh` must have run for this sync."""
        self._replay(link, self._sources.location)

    def replay_noise(self, link: Link) -> None:
        """The same tables, on `noise` in place of the trainer's tensors."""
        with self.noise.in_place_of(self._sources.location, self._device) as location:
            self._replay(link, location)
            link.wait(link.post(Unmap()))

    def _replay(self, link: Link, sources: Location) -> None:
        if self._started is not sources.loan:
            self._start(link, sources.loan)
        self._started = None
        if self._exchange.rounds or self._staged:
            slot_bytes = max(ALIGNMENT, self._exchange.slot_bytes, *(step.nbytes for step, _ in self._staged))
            with open_ring(link, slot_bytes, self._device) as ring:
                self._exchange.run(sources, ring)
                self._run_staged(sources, ring)
        link.post(Complete())

    def _start(self, link: Link, loan: Loan) -> None:
        self._started = loan
        if self._lent is None or not np.array_equal(loan.lent, self._lent):
            self._install(link, loan.lent)
        link.post(loan.command)

    def _install(self, link: Link, lent: NDArray[np.bool_]) -> None:
        """Which local bytes the engine reads in place is this rank's own affair, and may change between syncs."""
        in_place = make_table(copy for copy in self._local if lent[copy.source])
        staged = local_rounds([copy for copy in self._local if not lent[copy.source]], self._bucket_bytes)
        self._staged, self._lent = [(step, Copier(step.fetch, self._device)) for step in staged], lent
        rounds = [step.scatter for step in self._exchange.rounds] + [step.scatter for step in staged]
        link.post(Install(in_place.tobytes(), [table.tobytes() for table in rounds], *self._last_tables))

    def _run_staged(self, sources: Location, ring: Ring) -> None:
        slots = [Places.of([slot], self._device) for slot in ring.slots]
        for number, (_, fetch) in enumerate(self._staged, len(self._exchange.rounds)):
            slot = ring.acquire()
            fetch.run(sources.places, slots[slot])
            synchronize(self._device)
            ring.hand_over(slot, Scatter(slot, number))
