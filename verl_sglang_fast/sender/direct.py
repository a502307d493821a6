"""The trainer's side of `direct`: plan once, then replay."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.layout.contents import Piece
from verl_sglang_fast.layout.planner import Directory, Holdings, plan_pulls, source_names
from verl_sglang_fast.layout.state import ModelState
from verl_sglang_fast.sender.schedule import Round, exchange_rounds, local_rounds
from verl_sglang_fast.sender.sources import Sources
from verl_sglang_fast.transport.copier import Copier, Places
from verl_sglang_fast.transport.device import host_id, release_cached_memory, synchronize
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Install, Release, Scatter
from verl_sglang_fast.transport.ring import open_ring
from verl_sglang_fast.transport.table import make_table
from verl_sglang_fast.transport.team import Team


class DirectPlan:
    """Building one and replaying it are collectives."""

    def __init__(
        self,
        team: Team,
        state: ModelState,
        held: dict[str, list[Piece]],
        wanted: dict[str, list[Piece]],
        bucket_bytes: int,
        device: torch.device,
    ) -> None:
        self._team = team
        self._bucket_bytes = bucket_bytes
        self._device = device
        names = source_names(held)
        self.sources = Sources(state.pick(names), device)
        holdings = team.gather(Holdings(host_id(), held))
        with team.together():
            pulls = plan_pulls(team.rank, wanted, Directory(holdings))
        self.received_bytes = sum(copy.wire_bytes for copies in pulls.copies.values() for copy in copies)
        self._fills, self._constants = make_table(pulls.fills), pulls.constants
        self._local = pulls.copies.pop(team.rank, [])
        self._read_locally = np.zeros(len(names), dtype=bool)
        self._read_locally[[copy.source for copy in self._local]] = True
        self._exchange = self._ready(exchange_rounds(team, pulls.copies, bucket_bytes))
        self._lent: NDArray[np.bool_] | None = None
        self._rounds: list[tuple[Round, Copier]] = []

    def replay(self, link: Link) -> None:
        """`sources.locate()` must have run for this sync."""
        loan = self.sources.lend(self._read_locally)
        if self._lent is None or not np.array_equal(loan.lent, self._lent):
            self._install(link, loan.lent)
        synchronize(self._device)  # the optimizer's or the reload's writes may still be queued
        link.post(loan.command)
        if self._rounds:
            self._run_rounds(link)
        else:
            link.post(Release())

    def _install(self, link: Link, lent: NDArray[np.bool_]) -> None:
        """Which local bytes the engine reads in place is this rank's own affair, and may change between syncs."""
        in_place = make_table(copy for copy in self._local if lent[copy.source])
        staged = local_rounds([copy for copy in self._local if not lent[copy.source]], self._bucket_bytes)
        self._rounds, self._lent = self._exchange + self._ready(staged), lent
        scatters = [step.scatter.tobytes() for step, _ in self._rounds]
        link.post(Install(in_place.tobytes(), scatters, self._fills.tobytes(), self._constants))

    def _ready(self, rounds: list[Round]) -> list[tuple[Round, Copier]]:
        return [(step, Copier(step.pack, self._device)) for step in rounds]

    def _run_rounds(self, link: Link) -> None:
        """The engine scatters each round while the next is packed and exchanged."""
        slot_bytes = max(sum(step.received) for step, _ in self._rounds)
        with open_ring(link, max(slot_bytes, 16), self._device) as ring, self._outbox() as outbox:
            *slots, outgoing = (Places.of([buffer], self._device) for buffer in (*ring.slots, outbox))
            for number, (step, packer) in enumerate(self._rounds):
                if step.sent:
                    packer.run(self.sources.places, outgoing)
                    slot = ring.acquire()
                    self._team.exchange(ring.slots[slot], outbox, step.received, step.sent)
                else:
                    slot = ring.acquire()
                    packer.run(self.sources.places, slots[slot])
                synchronize(self._device)
                ring.hand_over(slot, Scatter(slot, number))

    @contextmanager
    def _outbox(self) -> Iterator[Tensor]:
        nbytes = max(sum(step.sent) for step, _ in self._rounds)
        outbox = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        try:
            yield outbox
        finally:
            if nbytes:
                outbox.untyped_storage().resize_(0)
                release_cached_memory(self._device)
