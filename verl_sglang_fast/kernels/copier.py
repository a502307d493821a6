"""Run a table of copies: with the Triton kernel on a GPU, and with its plain-PyTorch twin on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.pointers import PointerTable, bytes_at
from verl_sglang_fast.kernels.table import DTYPE_CODES, SOURCE, TARGET, Table, reach


class Runnable(Protocol):
    def run(self, sources: PointerTable, targets: PointerTable) -> None: ...


MakeCopier = Callable[[Table, torch.device], Runnable]


class Copier:
    """A table that is ready to run. The work is queued on the current stream."""

    def __init__(self, table: Table, device: torch.device) -> None:
        self._table = table
        self._bounds = Bounds(table, table)
        self._launches = None
        if device.type == "cuda":
            from verl_sglang_fast.kernels.triton_copy import prepare_launches

            self._launches = prepare_launches(table, device)

    def run(self, sources: PointerTable, targets: PointerTable) -> None:
        self._bounds.check(sources, targets)
        if self._launches is None:
            _copy_rows(self._table, sources, targets)
        else:
            for launch in self._launches:
                launch.run(sources.on_device, targets.on_device)


class Bounds:
    """Both sides of a table, checked once for each place where its tensors lie."""

    def __init__(self, reads: Table, writes: Table) -> None:
        self._sources = Reach(reads, SOURCE)
        self._targets = Reach(writes, TARGET)
        self._checked: tuple[PointerTable, PointerTable] | None = None
        self.aligned = False
        """All those tensors start at multiples of 16."""

    def check(self, sources: PointerTable, targets: PointerTable) -> None:
        if self._checked != (sources, targets):
            self._sources.check(sources)
            self._targets.check(targets)
            self._checked = sources, targets
            self.aligned = self._sources.is_aligned(sources) and self._targets.is_aligned(targets)


class Reach:
    """The bytes that a table needs to exist on one side. It lists only tensors that it names: tables are many."""

    def __init__(self, table: Table, side: int) -> None:
        needed = reach(table, side)
        self._numbers = np.flatnonzero(needed)
        self._needed = needed[self._numbers]
        self._verb = "read" if side == SOURCE else "write"

    def check(self, pointers: PointerTable) -> None:
        """No way of copying checks its bounds, and a stray write would corrupt weights silently."""
        if (self._numbers >= len(pointers.sizes)).any() or (self._needed > pointers.sizes[self._numbers]).any():
            raise SyncError(f"a scheduled copy would {self._verb} outside its tensor")

    def is_aligned(self, pointers: PointerTable) -> bool:
        return not (pointers.addresses[self._numbers] % 16).any()


def _copy_rows(table: Table, sources: PointerTable, targets: PointerTable) -> None:
    for source, source_offset, target, target_offset, *rest in table.tolist():
        counts, source_strides, target_strides, codes = (rest[start : start + 3] for start in range(0, 12, 3))
        source_dtype, wire_dtype, target_dtype = (DTYPE_CODES[code] for code in codes)
        values = box_at(int(sources.addresses[source]) + source_offset, counts, source_strides, source_dtype)
        box = box_at(int(targets.addresses[target]) + target_offset, counts, target_strides, target_dtype)
        box.copy_(values.to(wire_dtype))


def box_at(address: int, counts: list[int], strides: list[int], dtype: torch.dtype) -> Tensor:
    nbytes = dtype.itemsize + sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))
    flat = bytes_at(address, nbytes, torch.device("cpu")).view(dtype)
    return flat.as_strided(counts, [stride // dtype.itemsize for stride in strides])
