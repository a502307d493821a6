"""The trainer's side of `direct`: work out the schedule once, then replay it.

Its tables hold offsets, since offloading changes addresses.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.kernels import merge_table, quantize_table
from verl_sglang_fast.kernels.table import make_table
from verl_sglang_fast.layout.merges import operands_of
from verl_sglang_fast.layout.provenance import Piece
from verl_sglang_fast.schedule.planner import Copy, apart_from_altered
from verl_sglang_fast.schedule.rounds import ALIGNMENT
from verl_sglang_fast.schedule.tiles import Tiles, apart_from_scales
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.direct.collectives import plan_pulls
from verl_sglang_fast.sender.direct.exchange import round_bytes
from verl_sglang_fast.sender.direct.forwarding import Forwarding
from verl_sglang_fast.sender.direct.merging import Factors, MergeReader
from verl_sglang_fast.sender.direct.noise import Noise
from verl_sglang_fast.sender.direct.quantizing import CodeReader, ScaleReader, SplitBlocks
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound
from verl_sglang_fast.sender.direct.rounds import PlainReader, Reader, Rounds
from verl_sglang_fast.sender.direct.sources import IpcExport, Location, Sources
from verl_sglang_fast.trace.dry_runs import ExportTrace
from verl_sglang_fast.transport.exchange_group import ExchangeGroup, Traffic, traffic_of
from verl_sglang_fast.transport.ipc import Block
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Complete, Install, MergeInPlace, Unmap
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.ring import SLOTS, open_ring


class CopySchedule:
    """Every copy of one rank in a sync. Building one and replaying it are collectives."""

    def __init__(
        self,
        group: RankGroup,
        peers: ExchangeGroup,
        topology: Topology,
        trace: ExportTrace,
        wanted: dict[str, list[Piece]],
        offloads: bool,
        bucket_bytes: int,
        device: torch.device,
        tiles: Tiles | None = None,
    ) -> None:
        """With `tiles`, the engine wants the export quantized. It connects `peers` for its own rounds."""
        self.targets = list(wanted)
        """The engine's tensors, by their numbers in the tables."""
        self._peers = peers
        self._device = device
        held, quantized = (tiles.held, tiles.quantized) if tiles else (trace.held, [])
        most = round_bytes(bucket_bytes, offloads, tiles is not None)
        pulls = plan_pulls(group, topology, held, wanted, {spec.name for spec in quantized}, most)
        self.received_bytes = group.all_gather(pulls.received_bytes)
        """By rank."""
        fills = make_table(pulls.fills).tobytes()
        local_copies = make_table(pulls.local_copies).tobytes()
        self._last_tables = fills, pulls.constants, local_copies, pulls.post_ops

        self._split_blocks: SplitBlocks | None = None
        self._factors: Factors | None = None
        stages: list[tuple[dict[int, list[Copy]], Reader]] = [(pulls.copies, PlainReader())]
        if group.all_reduce_max(bool(trace.merges)):
            if tiles:
                raise NotDirect("a copy cannot both merge LoRA and quantize")
            self._factors = Factors(group, topology, trace, most, device)
            stages = [(pulls.copies, MergeReader(self._factors, trace))]
        elif tiles:
            codes = CodeReader(tiles, trace.sources.names, device)
            self._split_blocks = SplitBlocks(group, codes, device)
            others, scales = apart_from_scales(pulls.copies, wanted, tiles.quantized)
            stages = [(others, codes), (scales, ScaleReader(codes))]
        self.stages: list[Rounds] = []
        for copies, reader in stages:
            parts = apart_from_altered(copies, pulls.post_ops) if topology.apart else (copies,)  # for deltas
            for altered, part in enumerate(parts):
                self.stages.append(Rounds(group, part, reader, offloads, bucket_bytes, device, bool(altered)))
        self.post_ops = pulls.post_ops_on_copies
        # No larger than the other rounds, because they share the ring and its size counts against their buffers.
        self._forwarding = Forwarding(group, pulls.forwarded, most, device)
        shareable = self.stages[0].shareable
        if shareable and self._factors:  # an offloaded trainer shares nothing
            shareable = shareable | self._factors.shareable
        self._sources = Sources(trace.sources, shareable, device)
        self._engine_gathers = False
        self._watch = trace.watch
        self.noise = Noise(trace.sources, operands_of(trace.held, trace.merges))
        self._shared: NDArray[np.bool_] | None = None
        with group.raise_on_all_ranks():
            self._sources.refresh()
        rounds = [step for stage in self.stages for step in stage.exchanged] + self._forwarding.rounds
        rounds += self._factors.rounds if self._factors else []
        peers.connect(_traffic_of(rounds), most)
        self.speeds = peers.speeds
        self.forwards_to = sorted(rank for rank, nbytes in _traffic_of(self._forwarding.rounds).sent.items() if nbytes)

    @property
    def sources(self) -> Location:
        """Where `refresh` last found the tensors."""
        return self._sources.location

    @property
    def receiving_bytes(self) -> int:
        """The memory that a replay takes on a rank that only receives."""
        return SLOTS * self._slot_bytes + self._forwarding.outbox_bytes

    @property
    def _slot_bytes(self) -> int:
        return max(ALIGNMENT, self._forwarding.slot_bytes, *(stage.slot_bytes for stage in self.stages))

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

    def ready_to_fetch(self, sources: Location | None = None) -> AbstractContextManager[Block | None]:
        """A collective, without which the rounds would fetch wrong FP8 codes. It gives the memory of LoRA's factors."""
        sources = sources or self.sources
        if self._split_blocks is not None:
            self._split_blocks.find_maxima(sources.pointers)
        return self._factors.gathered(self._peers, sources) if self._factors else nullcontext()

    def _run_rounds(self, link: Link, sources: Location) -> None:
        has_rounds = self._forwarding.rounds or any(stage.scatters for stage in self.stages)
        with self.ready_to_fetch(sources) if has_rounds or not self._engine_gathers else nullcontext() as factors:
            merging = 0
            if factors and sources.ipc_export.blocks and not self._engine_gathers:
                merging = link.post(MergeInPlace(factors.handle or b"", factors.nbytes))
            if has_rounds:
                with open_ring(link, self._slot_bytes, self._device) as ring:
                    number = 0
                    for stage in self.stages:
                        number = stage.run(self._peers, sources, ring, number)
                    self._forwarding.run(self._peers, link, ring, number)
            link.post(Complete())
            link.wait(merging)

    def _install(self, link: Link, shared: NDArray[np.bool_]) -> None:
        """Which local bytes the engine reads in place is this rank's own affair, and may change between syncs."""
        shares = [stage.share(shared) for stage in self.stages]  # engines apart have more stages, and share nothing
        in_place = shares[0]
        for_fp8 = b"", b""
        for_lora = b"", b""
        if self._factors is not None:
            in_place, merges = merge_table.split(in_place)
            for_lora = merges.tobytes(), self._factors.for_the_engine(shared)
            self._engine_gathers = all(for_lora)
        if self._split_blocks is not None:
            in_place, quantizing = quantize_table.split(in_place)
            for_fp8 = quantizing.tobytes(), shares[-1].tobytes()
        rounds = [table.tobytes() for stage in self.stages for table in stage.scatters]
        rounds += (step.scatter.tobytes() for step in self._forwarding.rounds)
        packs = [step.fetch.tobytes() for step in self._forwarding.rounds]
        self._shared = shared
        link.post(Install(in_place.tobytes(), rounds, *self._last_tables, *for_fp8, packs, *for_lora))


def _traffic_of(rounds: list[ExchangeRound]) -> Traffic:
    return traffic_of([(step.sent, step.received) for step in rounds])
