"""Fetch rounds from pinned host memory: whole spans by the GPU's copy engine, and then their parts by the kernel.

The kernel's own reads across PCIe depend on latency, and stop whenever the engine's process has the GPU. The copy
engine has neither fault, but costs a call for each run of bytes. So it brings a tensor over whole, even where ranks
want its columns, and works two rounds ahead.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.kernels import table as columns
from verl_sglang_fast.kernels.copier import Copier, MakeCopier, Reach, Runnable
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import SOURCE, SOURCE_OFFSET, Table
from verl_sglang_fast.schedule.rounds import ALIGNMENT, aligned
from verl_sglang_fast.transport.async_copies import AsyncCopies

Integers = NDArray[np.int64]

STAGING_BUFFERS = 2
_LEAST_DENSITY = 0.9
"""Of a span, the share that a round must want. The kernel reads sparser ones where they lie."""
_SHORTEST_RUN = 256 << 10
_SHORTEST_RUN_SHARE = 1 / 64
"""A run is worth its call if it has that many bytes, or this share of its round's."""
_LONGEST_GAP = 256
"""Megatron pads its parameters apart."""


class Run(NamedTuple):
    """Bytes of one allocation. They are found from a source's address, which each offload may change."""

    source: int
    offset: int
    nbytes: int
    staged_at: int


class HostLayout(NamedTuple):
    """How the sources lie relative to each other."""

    allocations: Integers
    """For each source, the first source in the same storage."""
    offsets: Integers
    """For each source, its bytes from the start of that storage."""

    @classmethod
    def of(cls, addresses: Integers, storage_addresses: Integers) -> HostLayout:
        _, firsts, inverse = np.unique(storage_addresses, return_index=True, return_inverse=True)
        return cls(firsts[inverse], addresses - storage_addresses)

    def matches(self, other: HostLayout) -> bool:
        return np.array_equal(self.allocations, other.allocations) and np.array_equal(self.offsets, other.offsets)


class _Round(NamedTuple):
    runs: list[Run]
    from_staging: Runnable
    from_sources: Runnable


class HostFetch:
    """Runs tables whose one target is an inbox, for sources that lie as in `layout`."""

    def __init__(
        self,
        tables: Sequence[Table],
        layout: HostLayout,
        most_staged: int,
        device: torch.device,
        copier: MakeCopier = Copier,
    ) -> None:
        """`most_staged` bounds the bytes of each staging buffer."""
        self.layout = layout
        self._device = device
        self._stream = AsyncCopies(device)
        self._reach = Reach(np.concatenate(tables), SOURCE)
        self._rounds = []
        for table in tables:
            runs, from_staging, from_sources = split_table(table, layout, most_staged)
            self._rounds.append(_Round(runs, copier(from_staging, device), copier(from_sources, device)))
        ends = [run.staged_at + run.nbytes for step in self._rounds for run in step.runs]
        self.staging_bytes = aligned(max(ends, default=0))

    def rounds(
        self, sources: PointerTable, inbox: PointerTable, staging: Sequence[torch.Tensor]
    ) -> Generator[None, None, None]:
        """Each step queues the next round's copies into the inbox, on the current stream. Close it afterwards."""
        self._reach.check(sources)
        buffers = [PointerTable.of([buffer], self._device) for buffer in staging]
        addresses = sources.addresses.tolist()

        def stage(number: int) -> torch.cuda.Event | None:
            start = int(buffers[number % STAGING_BUFFERS].addresses[0])
            copies = [
                (start + run.staged_at, addresses[run.source] + run.offset, run.nbytes)
                for run in self._rounds[number].runs
            ]
            return self._stream.copy(copies)

        try:
            staged = [stage(number) for number in range(min(STAGING_BUFFERS, len(self._rounds)))]
            for number, step in enumerate(self._rounds):
                step.from_sources.run(sources, inbox)
                self._stream.wait_for(staged[number])
                step.from_staging.run(buffers[number % STAGING_BUFFERS], inbox)
                if number + STAGING_BUFFERS < len(self._rounds):
                    staged.append(stage(number + STAGING_BUFFERS))
                yield
        finally:
            self._stream.synchronize()  # the caller is about to free the buffers


def split_table(table: Table, layout: HostLayout, most_staged: int) -> tuple[list[Run], Table, Table]:
    """The runs to stage, the rows that then read the staging buffer, and the rows that still read the sources."""
    sources = table[:, SOURCE]
    allocations = layout.allocations[sources]
    starts = layout.offsets[sources] + table[:, SOURCE_OFFSET]
    ends = starts + columns.span_bytes(table, SOURCE)
    nbytes = columns.source_bytes(table)

    # Overlapping spans are the interleaved slices of one tensor.
    rows = np.lexsort((starts, allocations))
    firsts, lengths = _join(allocations[rows], starts[rows], ends[rows], -1)
    dense = np.add.reduceat(nbytes[rows], firsts) >= _LEAST_DENSITY * lengths
    rows = rows[np.repeat(dense, np.diff(firsts, append=len(rows)))]

    firsts, lengths = _join(allocations[rows], starts[rows], ends[rows], _LONGEST_GAP)
    stops = np.append(firsts[1:], len(rows))
    shortest = min(_SHORTEST_RUN, nbytes.sum() * _SHORTEST_RUN_SHARE)
    runs = []
    used = 0
    staged = table.copy()
    is_staged = np.zeros(len(table), dtype=bool)
    for number in np.argsort(-lengths, kind="stable"):
        members = rows[firsts[number] : stops[number]]
        length = int(lengths[number])
        if length < shortest:
            break
        first = members[0]
        start = int(starts[members[0]])
        at = aligned(used) + start % ALIGNMENT  # so that the kernel can still read it in whole words
        if aligned(at + length) > most_staged:
            continue
        runs.append(Run(int(sources[first]), int(table[first, SOURCE_OFFSET]), length, at))
        staged[members, SOURCE] = 0
        staged[members, SOURCE_OFFSET] = starts[members] - start + at
        is_staged[members] = True
        used = at + length
    return runs, staged[is_staged], table[~is_staged]


def _join(allocations: Integers, starts: Integers, ends: Integers, gap: int) -> tuple[Integers, Integers]:
    """Join sorted spans that are at most `gap` bytes apart. Returns each group's first span, and its length."""
    # One copy cannot span two allocations, so each is moved far from the last.
    apart = np.cumsum(np.diff(allocations, prepend=-1) != 0) * (ends.max(initial=0) + _LONGEST_GAP + 1)
    furthest = np.maximum.accumulate(ends + apart)
    (firsts,) = (starts + apart > np.append(0, furthest)[:-1] + gap).nonzero()
    return firsts, np.maximum.reduceat(ends, firsts) - starts[firsts]
