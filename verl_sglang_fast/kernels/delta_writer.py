"""Write a delta into an engine's tensors, and find their checksums: with Triton on a GPU, and with twins on the CPU.

Both follow a table of copies whose one source is all strips end to end, each filled up to `STRIP_BYTES`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.kernels.copier import Reach, box_at
from verl_sglang_fast.kernels.delta_format import LINE, LINES, SIZE, STRIP_BYTES, WHOLE, WORDS, checksum
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import (
    COUNTS,
    DTYPE_CODES,
    DTYPES,
    SOURCE,
    SOURCE_OFFSET,
    SOURCE_STRIDES,
    TARGET,
    TARGET_OFFSET,
    TARGET_STRIDES,
    Table,
    span_bytes,
)

MOST_ROW_BYTES = (1 << 31) - 2 * STRIP_BYTES
"""Of a row's source, so that the kernels can count in 32 bits."""


class Delta(NamedTuple):
    headers: Tensor
    starts: Tensor
    """Of each record."""
    records: Tensor


def strips_of(table: Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's first strip, and the one after its last."""
    offsets = table[:, SOURCE_OFFSET]
    return offsets // STRIP_BYTES, -(-(offsets + span_bytes(table, SOURCE)) // STRIP_BYTES)


class DeltaWriter:
    """The work is queued on the current stream."""

    def __init__(
        self, table: Table, multipliers: NDArray[np.int64], strips: int, targets: PointerTable, device: torch.device
    ) -> None:
        """Each row counts in the checksums as many times as `multipliers` says."""
        Reach(table, SOURCE).check(PointerTable([0], [strips * STRIP_BYTES], device))
        Reach(table, TARGET).check(targets)
        self._table = table
        self._multipliers = multipliers
        self._targets = targets
        self._launches = None
        if device.type == "cuda":
            from verl_sglang_fast.kernels.triton_delta import prepare_launches

            self._launches = prepare_launches(table, multipliers, *strips_of(table), device)

    def write(self, delta: Delta) -> None:
        if self._launches is not None:
            for launch in self._launches:
                launch.write(delta, self._targets.on_device)
            return
        sizes = delta.headers[:, SIZE].numpy()
        for row in self._rows():
            changed = np.flatnonzero(sizes[row.first : row.stop]).tolist()
            if not changed:
                continue
            words, in_words = row.as_it_would_travel()
            for number in changed:
                _unpack(delta, row.first + number, words[number])
            row.box.copy_(in_words)

    def add_checksums(self, sums: Tensor) -> Iterator[None]:
        """Add those of the tensors' present values, by strip. Each step queues a short piece of that work."""
        if self._launches is not None:
            for launch in self._launches:
                yield from launch.add_checksums(sums, self._targets.on_device)
            return
        for row, multiplier in zip(self._rows(), self._multipliers.astype(np.int32), strict=True):
            words, _ = row.as_it_would_travel()
            sums.numpy()[row.first : row.stop] += checksum(words) * multiplier
        yield

    def _rows(self) -> Iterator[_Row]:
        for row, first, stop in zip(self._table.tolist(), *strips_of(self._table), strict=True):
            address = int(self._targets.addresses[row[TARGET]]) + row[TARGET_OFFSET]
            strides = row[TARGET_STRIDES : TARGET_STRIDES + 3]
            yield _Row(row, first, stop, box_at(address, row[COUNTS : COUNTS + 3], strides, DTYPE_CODES[row[-1]]))


class _Row(NamedTuple):
    """For the twins."""

    columns: list[int]
    first: int
    stop: int
    box: Tensor
    """Its elements in the engine's tensor."""

    def as_it_would_travel(self) -> tuple[NDArray[np.uint16], Tensor]:
        """The words of its strips, with zeros for those of other rows, and a view of its own elements among them."""
        words = np.zeros((self.stop - self.first, WORDS), dtype=np.uint16)
        address = words.ctypes.data + self.columns[SOURCE_OFFSET] % STRIP_BYTES
        strides = self.columns[SOURCE_STRIDES : SOURCE_STRIDES + 3]
        in_words = box_at(address, list(self.box.shape), strides, DTYPE_CODES[self.columns[DTYPES]])
        return words, in_words.copy_(self.box)


def _unpack(delta: Delta, strip: int, words: NDArray[np.uint16]) -> None:
    size = delta.headers.numpy()[strip, SIZE]
    start = delta.starts.numpy()[strip]
    record = delta.records.numpy()[start : start + (size & ~WHOLE)]
    if size & WHOLE:
        words[: len(record) // 2] = record.view(np.uint16)
        return
    lines = np.repeat(np.arange(LINES), record[:LINES])
    values, places, _ = np.split(record[LINES:], [2 * len(lines), 3 * len(lines)])
    words[lines * LINE + places] = values.view(np.uint16)
