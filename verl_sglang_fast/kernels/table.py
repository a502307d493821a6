"""Copies as rows of integers: the form that crosses processes and that the kernel reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.layout.dtypes import CASTABLE, dtype_named
from verl_sglang_fast.layout.moves import Move, take
from verl_sglang_fast.schedule.planner import Copy

Table = NDArray[np.int64]

# Columns. Offsets and strides are in bytes, and each of the last four names starts three columns.
SOURCE, SOURCE_OFFSET, TARGET, TARGET_OFFSET = range(4)
COUNTS, SOURCE_STRIDES, TARGET_STRIDES, DTYPES = range(4, 16, 3)
COLUMNS = 16

DTYPE_CODES = (torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.bfloat16, torch.float16)
"""What the DTYPES columns index. A copy with no cast goes as integers, so that every bit survives."""
ITEMSIZES = np.array([dtype.itemsize for dtype in DTYPE_CODES])
FLOAT_CODES = {name: DTYPE_CODES.index(dtype_named(name)) for name in CASTABLE}
MOST_ELEMENTS = 1 << 30
"""In one row, so that the kernel can count in 32 bits."""
_MOST_TENSORS = 1 << 24
_MOST_BYTES = 1 << 48


def make_table(copies: Iterable[Copy]) -> Table:
    rows = []
    for target, source, whole, names in copies:
        dtypes = [dtype_named(name) for name in names]
        if len(set(dtypes)) == 1:
            dtypes = [next(raw for raw in DTYPE_CODES if raw.itemsize == dtypes[0].itemsize)] * 3
        codes = [DTYPE_CODES.index(dtype) for dtype in dtypes]
        source_size = dtypes[0].itemsize
        target_size = dtypes[2].itemsize
        for move in _boxes(whole):
            dims = ((1, 0, 0),) * (3 - len(move.dims)) + move.dims
            rows.append(
                [
                    *(source, move.there * source_size, target, move.here * target_size),
                    *(n for n, _, _ in dims),
                    *(b * source_size for _, _, b in dims),
                    *(a * target_size for _, a, _ in dims),
                    *codes,
                ]
            )
    return np.array(rows, dtype=np.int64).reshape(-1, COLUMNS)


def block_table(
    source_offsets: NDArray[np.int64], target_offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> Table:
    """Runs of bytes from one buffer to another. All figures are multiples of eight."""
    table = np.zeros((len(sizes), COLUMNS), dtype=np.int64)
    table[:, SOURCE_OFFSET] = source_offsets
    table[:, TARGET_OFFSET] = target_offsets
    table[:, COUNTS : COUNTS + 2] = 1
    table[:, COUNTS + 2] = sizes // 8
    table[:, SOURCE_STRIDES + 2] = table[:, TARGET_STRIDES + 2] = 8
    table[:, DTYPES:] = DTYPE_CODES.index(torch.int64)
    return table


def rows_in(data: bytes, width: int, kind: str) -> Table:
    if len(data) % (width * 8):
        raise SyncError(f"a {kind} table of {len(data)} bytes is not a whole number of rows")
    return np.frombuffer(data, dtype=np.int64).reshape(-1, width).copy()


def load_table(data: bytes) -> Table:
    table = rows_in(data, COLUMNS, "copy")
    if (table < 0).any() or (table[:, DTYPES:] >= len(DTYPE_CODES)).any() or not _is_sane(table):
        raise SyncError("a copy table holds a value that is out of range")
    return table


def _is_sane(table: Table) -> bool:
    """In floating point, since sizes that wrap around in 64 bits would pass the check of bounds."""
    counts = table[:, COUNTS : COUNTS + 3].astype(np.float64)
    sane = (counts.prod(axis=1) >= 1) & (counts.prod(axis=1) <= MOST_ELEMENTS)
    sane &= ((counts == 1) | (table[:, TARGET_STRIDES : TARGET_STRIDES + 3] > 0)).all(axis=1)
    for side, strides, dtype in ((SOURCE, SOURCE_STRIDES, DTYPES), (TARGET, TARGET_STRIDES, DTYPES + 2)):
        offsets = table[:, side + 1]
        steps = table[:, strides : strides + 3]
        sane &= (table[:, side] < _MOST_TENSORS) & (offsets + (counts * steps).sum(axis=1) < _MOST_BYTES)
        sane &= (offsets | np.bitwise_or.reduce(steps, axis=1)) % ITEMSIZES[table[:, dtype]] == 0
    return bool(sane.all())


def element_counts(table: Table) -> NDArray[np.int64]:
    return table[:, COUNTS : COUNTS + 3].prod(axis=1)


def source_bytes(table: Table) -> NDArray[np.int64]:
    """What each row reads."""
    return element_counts(table) * ITEMSIZES[table[:, DTYPES]]


def span_bytes(table: Table, side: int) -> NDArray[np.int64]:
    """From each row's first byte on one side (SOURCE or TARGET) to the end of its last element there."""
    strides, dtype = (SOURCE_STRIDES, DTYPES) if side == SOURCE else (TARGET_STRIDES, DTYPES + 2)
    last = ((table[:, COUNTS : COUNTS + 3] - 1) * table[:, strides : strides + 3]).sum(axis=1)
    return last + ITEMSIZES[table[:, dtype]]


def reach(table: Table, side: int) -> NDArray[np.int64]:
    """For each tensor number on one side, how many of its bytes the table needs to exist."""
    needed = np.zeros(table[:, side].max(initial=-1) + 1, dtype=np.int64)
    np.maximum.at(needed, table[:, side], table[:, side + 1] + span_bytes(table, side))
    return needed


def _boxes(move: Move) -> Iterator[Move]:
    if len(move.dims) > 3:
        axis = min(range(len(move.dims)), key=lambda axis: move.dims[axis][0])
        for index in range(move.dims[axis][0]):
            yield from _boxes(move.narrowed(axis, index, 1))
    else:
        for start in range(0, move.numel, MOST_ELEMENTS):
            yield from take(move, start, min(move.numel, start + MOST_ELEMENTS))
