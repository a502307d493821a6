"""The trainer's side of merged LoRA on `direct`: the reader of merges, and the gathering of their factors.

A rank merges its own share of each weight in the kernel that copies it. So only the adapters are gathered.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.kernels import merge_table as wide
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.merger import Merger, pytorch_adds_in_order
from verl_sglang_fast.kernels.pointers import PointerTable, bytes_at
from verl_sglang_fast.kernels.table import COUNTS, DTYPES, SOURCE, Table, make_table
from verl_sglang_fast.layout.blocks import rectangles
from verl_sglang_fast.layout.merges import Merge, factors_of
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.shard_index import source_names
from verl_sglang_fast.schedule.merge_tiles import MergeTiles
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.schedule.rounds import ALIGNMENT
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.direct.collectives import exchange_rounds, plan_gather
from verl_sglang_fast.sender.direct.exchange import Exchange
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound
from verl_sglang_fast.sender.direct.sources import Location
from verl_sglang_fast.trace.dry_runs import ExportTrace
from verl_sglang_fast.transport.device import release_cached_memory, synchronize
from verl_sglang_fast.transport.exchange_group import ExchangeGroup
from verl_sglang_fast.transport.ipc import Block, shared_memory
from verl_sglang_fast.transport.messages import Scatter
from verl_sglang_fast.transport.rank_group import RankGroup

_ITEMSIZE = torch.float32.itemsize


class Factors:
    """Those that one rank's tiles need. Making this and `gathered` are collectives."""

    def __init__(
        self, group: RankGroup, topology: Topology, trace: ExportTrace, round_bytes: int, device: torch.device
    ) -> None:
        self._device = device
        self.values: Tensor | None = None
        """Within `gathered`."""
        held = factors_of(trace.merges)
        with group.raise_on_all_ranks():
            self.tiles = MergeTiles(trace.merges)
            _check_order(trace.merges, device)
        pulls = plan_gather(group, topology, held, {"the merge of LoRA": self.tiles.wanted})
        with group.raise_on_all_ranks():
            if pulls.fills or pulls.post_ops:
                raise NotDirect("the export computes on a LoRA adapter before it merges it")
        numbers = {name: number for number, name in enumerate(trace.sources.names)}
        renumbered = np.array([numbers[name] for name in source_names(held)], dtype=np.int64)

        own = make_table(pulls.copies.pop(group.rank, []))
        rounds = exchange_rounds(group, pulls.copies, round_bytes, whole_tensors=False)
        for table in (own, *(step.fetch for step in rounds)):
            table[:, SOURCE] = renumbered[table[:, SOURCE]]
        self._own = Copier(own, device)
        self._all_own = own if not (rounds or pulls.local_copies) else own[:0]
        self._exchange = Exchange(rounds, False, round_bytes, device)
        self._scatters = [Copier(step.scatter, device) for step in rounds]
        self._repeats = Copier(make_table(pulls.local_copies), device)

    @property
    def rounds(self) -> list[ExchangeRound]:
        return self._exchange.rounds

    @property
    def shareable(self) -> set[int]:
        """The trainer's tensors from which an engine could gather them alone, as without tensor parallelism."""
        return set(self._all_own[:, SOURCE].tolist())

    def for_the_engine(self, shared: NDArray[np.bool_]) -> bytes:
        """Its table, if it can read them all. It then merges while both models are being checked."""
        return self._all_own.tobytes() if shared[self._all_own[:, SOURCE]].all() else b""

    @contextmanager
    def gathered(self, peers: ExchangeGroup, sources: Location) -> Iterator[Block]:
        """The engine may map their memory, and must have closed it by the end of the block."""
        memory = shared_memory(self._device)
        block = memory.allocate(max(ALIGNMENT, self.tiles.numel * _ITEMSIZE))
        try:
            buffer = PointerTable([block.address], [block.nbytes], self._device)
            self._own.run(sources.pointers, buffer)
            self._exchange.run(
                peers, sources, _OwnSlot(self._exchange.slot_bytes, self._scatters, buffer, self._device)
            )
            self._repeats.run(buffer, buffer)
            synchronize(self._device)
            self.values = bytes_at(block.address, block.nbytes, self._device).view(torch.float32)
            yield block
        finally:
            self.values = None
            memory.free(block)


def _check_order(merges: Mapping[str, Merge], device: torch.device) -> None:
    shapes = {(product.rows, product.rank, product.columns) for base, product in merges.values() if base}
    for rows, rank, columns in sorted(shapes):
        if not pytorch_adds_in_order(rows, rank, columns, device):
            raise NotDirect(
                f"a copy would round LoRA of rank {rank} on a weight of {rows} x {columns} otherwise than PyTorch "
                "does, as with TF32, or with a small weight and another rank than 32"
            )
    release_cached_memory(device)


class _OwnSlot:
    """In place of a ring, for rounds that the trainer rank scatters itself."""

    def __init__(self, nbytes: int, scatters: list[Copier], target: PointerTable, device: torch.device) -> None:
        self.slots = [torch.empty(nbytes, dtype=torch.uint8, device=device)]
        self._pointers = PointerTable.of(self.slots, device)
        self._scatters = scatters
        self._target = target

    def acquire(self) -> int:
        return 0

    def submit(self, slot: int, command: Scatter) -> None:
        self._scatters[command.round].run(self._pointers, self._target)


class MergeReader:
    """A `Reader` of the merges, and of the tensors that have no adapter. Its copiers need the factors gathered."""

    quantizes = False
    reads_trainer = True

    def __init__(self, factors: Factors, trace: ExportTrace) -> None:
        self._factors = factors
        self._tiles = factors.tiles
        self._numbers = {name: number for number, name in enumerate(trace.sources.names)}
        self._names = source_names(trace.held)

    def shareable_tensor(self, copy: Copy) -> int | None:
        name = self._names[copy.source]
        if name not in self._tiles.by_merge:
            return self._numbers[name]
        bases = {tile.source for tile in self._tiles.by_merge[name]}
        return self._numbers[bases.pop()] if len(bases) == 1 else None

    def translate(self, table: Table) -> Table:
        rows: list[list[int]] = []
        for row in table.tolist():
            name = self._names[row[SOURCE]]
            if name in self._tiles.by_merge:
                rows += self._merging_rows(name, row)
            else:
                rows.append(wide.copy_row([self._numbers[name], *row[1:]]))
        return wide.from_rows(rows)

    def copier(self, table: Table, device: torch.device) -> _MergingCopier:
        return _MergingCopier(table, device, self._factors)

    def locate(self, sources: Location) -> Location:
        return sources

    def _merging_rows(self, name: str, row: list[int]) -> Iterator[list[int]]:
        _, source_offset, target, target_offset = row[:COUNTS]
        counts, source_strides, target_strides = (row[at : at + 3] for at in range(COUNTS, DTYPES, 3))
        dims = zip(counts, (stride // _ITEMSIZE for stride in source_strides), target_strides, strict=True)
        move = make_move(source_offset // _ITEMSIZE, target_offset, dims)
        product = self._tiles.merges[name].product
        for area in rectangles(move, (product.rows, product.columns)):
            for tile in self._tiles.by_merge[name]:
                written = area.within(tile.area)
                if written:
                    source = self._numbers[tile.source]
                    yield wide.make_row(tile, product, source, target, written, row[DTYPES + 1 :])


class _MergingCopier:
    def __init__(self, table: Table, device: torch.device, factors: Factors) -> None:
        copies, merges = wide.split(table)
        self._copier = Copier(copies, device)
        self._merger = Merger(merges, device)
        self._factors = factors

    def run(self, sources: PointerTable, targets: PointerTable) -> None:
        assert self._factors.values is not None
        self._copier.run(sources, targets)
        self._merger.run(sources, targets, self._factors.values)
