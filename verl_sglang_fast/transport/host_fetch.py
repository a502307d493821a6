"""Fetch from pinned host memory: long runs by the GPU's copy engine, and the rest by the kernel.

The kernel's reads across PCIe depend on latency, and stop whenever the engine's process has the GPU.
The copy engine has neither fault, but costs a call for each run.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.transport import table as columns
from verl_sglang_fast.transport.copier import Copier, Places
from verl_sglang_fast.transport.shared_memory import bytes_at
from verl_sglang_fast.transport.table import Table

_MOST_RUNS = 8
_SHORTEST_RUN_SHARE = 1 / 64
"""Of the table's bytes."""


class HostFetch:
    """Like a `Copier` with one target. Rows that are neighbours at both ends form a run."""

    def __init__(self, table: Table, sources: Places, allocations: NDArray[np.int64], device: torch.device) -> None:
        """`allocations` is equal for the sources that are views of one storage."""
        self._device = device
        self._planned_for = sources
        self._whole = Copier(table, device)
        starts = sources.addresses[table[:, columns.SOURCE]] + table[:, columns.SOURCE_OFFSET]
        offsets, sizes = table[:, columns.TARGET_OFFSET], columns.contiguous_bytes(table)
        continues = (
            (sizes[:-1] > 0) & (sizes[1:] > 0) & (np.diff(starts) == sizes[:-1]) & (np.diff(offsets) == sizes[:-1])
        )
        continues &= np.diff(allocations[table[:, columns.SOURCE]]) == 0  # one call cannot span two
        run_of_row = np.concatenate([[0], np.cumsum(~continues)])[: len(table)]
        run_sizes = np.bincount(run_of_row, sizes).astype(np.int64)
        longest = [
            run for run in np.argsort(-run_sizes)[:_MOST_RUNS] if run_sizes[run] > sizes.sum() * _SHORTEST_RUN_SHARE
        ]
        firsts = np.searchsorted(run_of_row, longest)
        self._runs = list(
            zip(starts[firsts].tolist(), offsets[firsts].tolist(), run_sizes[longest].tolist(), strict=True)
        )
        self._rest = Copier(table[~np.isin(run_of_row, longest)], device)

    def run(self, sources: Places, target: Places) -> None:
        if sources is not self._planned_for:  # the tensors have moved, and may no longer be neighbours
            self._whole.run(sources, target)
            return
        self._whole.check_bounds(sources, target)
        for address, offset, nbytes in self._runs:
            into = bytes_at(int(target.addresses[0]) + offset, nbytes, self._device)
            into.copy_(bytes_at(address, nbytes, self._device))
        self._rest.run(sources, target)
