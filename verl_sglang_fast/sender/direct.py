"""The trainer's side of `direct`: work out the schedule once, then replay it."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import make_table
from verl_sglang_fast.layout.planner import find_pulls
from verl_sglang_fast.layout.provenance import Piece
from verl_sglang_fast.layout.rounds import ALIGNMENT
from verl_sglang_fast.layout.topology import Topology
from verl_sglang_fast.layout.trace import ExportTrace
from verl_sglang_fast.sender.exchange import Exchange, round_bytes
from verl_sglang_fast.sender.noise import Noise
from verl_sglang_fast.sender.schedule import LocalRound, local_rounds
from verl_sglang_fast.sender.scheduling import exchange_rounds, gather_shard_index
from verl_sglang_fast.sender.sources import IpcExport, Location, Sources
from verl_sglang_fast.transport.device import synchronize
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Complete, Install, Scatter, Unmap
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.ring import Ring, open_ring


class CopySchedule:
    """Every copy of one rank in a sync. Building one and replaying it are collectives."""

    def __init__(
        self,
        group: RankGroup,
        topology: Topology,
        trace: ExportTrace,
        wanted: dict[str, list[Piece]],
        offloads: bool,
        bucket_bytes: int,
        device: torch.device,
    ) -> None:
        self._bucket_bytes = bucket_bytes
        self._device = device
        index = gather_shard_index(group, topology, trace.held)
        with group.raise_on_all_ranks():
            pulls = find_pulls(group.rank, wanted, index)
        del index
        self.received_bytes = pulls.received_bytes
        fills, local_copies = make_table(pulls.fills).tobytes(), make_table(pulls.local_copies).tobytes()
        self._last_tables = fills, pulls.constants, local_copies, pulls.post_ops

        # An offloaded rank sends to itself through the exchange too, so that each byte leaves the host once.
        self._local = [] if offloads else pulls.copies.pop(group.rank, [])
        rounds = exchange_rounds(group, pulls.copies, round_bytes(bucket_bytes, offloads), offloads)
        self._exchange = Exchange(group, rounds, offloads, bucket_bytes, device)
        shareable = {copy.source for copy in self._local}
        self._sources = Sources(trace.sources, shareable, device)
        self._watch = trace.watch
        self.noise = Noise(trace.sources, trace.held)
        self._shared: NDArray[np.bool_] | None = None
        self._staged: list[tuple[LocalRound, Copier]] = []
        with group.raise_on_all_ranks():
            self._sources.refresh()

    def last_ipc_export(self) -> IpcExport | None:
        """The memory that the engine read in place at the last sync, if it still exists."""
        if self._shared is not None and self._sources.ipc_export_is_valid():
            return self._sources.location.ipc_export
        return None

    def start_in_place(self, link: Link, ipc_export: IpcExport) -> None:
        """Have the engine start the copies for which it reads the trainer's memory itself."""
        if self._shared is None or not np.array_equal(ipc_export.shared, self._shared):
            self._install(link, ipc_export.shared)
        link.post(ipc_export.command)

    def refresh(self) -> bool:
        """Find the trainer's tensors. False if the trainer is no longer the one that was traced. Not a collective."""
        if not self._watch.unchanged():
            return False
        try:
            self._sources.refresh()
        except NotDirect:
            return False  # tracing again meets the same obstacle, on all ranks together
        return True

    def replay(self, link: Link, started: IpcExport | None = None) -> None:
        """Copy from where `refresh` last found the tensors. `started` is what `start_in_place` has already had."""
        sources = self._sources.location
        if started is not sources.ipc_export:
            self.start_in_place(link, sources.ipc_export)
        self._run_rounds(link, sources)

    def replay_noise(self, link: Link) -> None:
        """The same tables, on `noise` in place of the trainer's tensors."""
        with self.noise.in_place_of(self._sources.location, self._device) as sources:
            self.start_in_place(link, sources.ipc_export)
            self._run_rounds(link, sources)
            link.wait(link.post(Unmap()))

    def _run_rounds(self, link: Link, sources: Location) -> None:
        if self._exchange.rounds or self._staged:
            slot_bytes = max(ALIGNMENT, self._exchange.slot_bytes, *(step.nbytes for step, _ in self._staged))
            with open_ring(link, slot_bytes, self._device) as ring:
                self._exchange.run(sources, ring)
                self._run_staged(sources, ring)
        link.post(Complete())

    def _install(self, link: Link, shared: NDArray[np.bool_]) -> None:
        """Which local bytes the engine reads in place is this rank's own affair, and may change between syncs."""
        in_place = make_table(copy for copy in self._local if shared[copy.source])
        staged = local_rounds([copy for copy in self._local if not shared[copy.source]], self._bucket_bytes)
        self._staged, self._shared = [(step, Copier(step.fetch, self._device)) for step in staged], shared
        rounds = [step.scatter for step in self._exchange.rounds] + [step.scatter for step in staged]
        link.post(Install(in_place.tobytes(), [table.tobytes() for table in rounds], *self._last_tables))

    def _run_staged(self, sources: Location, ring: Ring) -> None:
        slots = [PointerTable.of([slot], self._device) for slot in ring.slots]
        for number, (_, fetch) in enumerate(self._staged, len(self._exchange.rounds)):
            slot = ring.acquire()
            fetch.run(sources.pointers, slots[slot])
            synchronize(self._device)
            ring.submit(slot, Scatter(slot, number))
