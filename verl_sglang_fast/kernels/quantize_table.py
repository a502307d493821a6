"""Tables whose rows may quantize as they copy. They have the columns of a copy table, and some more.

In such a row, the source's columns describe a window of whole blocks, since a code depends on all of its block. The
target's columns describe where the part of that window that is written begins, and its strides.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels import table as plain
from verl_sglang_fast.kernels.table import COUNTS, DTYPES, FLOAT_CODES, TARGET, TARGET_STRIDES, Table
from verl_sglang_fast.layout.blocks import BLOCK, Rectangle, count_blocks
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.schedule.tiles import Tile

MODE, FIRST_ROW, FIRST_COLUMN, ROWS, COLUMNS, FIRST_SCALE, SCALES_IN_A_ROW = range(plain.COLUMNS, plain.COLUMNS + 7)
WIDTH = SCALES_IN_A_ROW + 1

COPY, QUANTIZE, QUANTIZE_SPLIT, MEASURE = range(4)
"""The modes. `MEASURE` only notes the blocks' maxima, and `QUANTIZE_SPLIT` takes them from those notes."""


def copy_row(row: list[int]) -> list[int]:
    """For a row of a copy table."""
    return row + [COPY] * (WIDTH - plain.COLUMNS)


def split(table: Table) -> tuple[Table, Table]:
    """Into a copy table, and the rows that quantize."""
    copies = table[:, MODE] == COPY
    return table[copies, : plain.COLUMNS], table[~copies]


def from_rows(rows: list[list[int]]) -> Table:
    return np.array(rows, dtype=np.int64).reshape(-1, WIDTH)


def make_row(mode: int, tile: Tile, source: int, target: int, written: Rectangle) -> list[int]:
    """`written` is part of the tile, counted from the tile's first element, and lies "there" in the target."""
    area = tile.area
    itemsize = dtype_named(tile.dtypes[0]).itemsize
    across = tile.blocks[1]
    top = written.row // BLOCK
    left = written.column // BLOCK
    rows = min(area.rows, count_blocks(written.row + written.rows) * BLOCK) - top * BLOCK
    columns = min(area.columns, count_blocks(written.column + written.columns) * BLOCK) - left * BLOCK
    offset = area.there + BLOCK * (top * area.row_stride + left * area.column_stride)
    return [
        *(source, offset * itemsize, target, written.there),
        *(1, rows, columns),
        *(0, area.row_stride * itemsize, area.column_stride * itemsize),
        *(0, written.row_stride, written.column_stride),
        *(FLOAT_CODES[name] for name in tile.dtypes),
        *(mode, written.row % BLOCK, written.column % BLOCK, written.rows, written.columns),
        *(tile.first_scale + top * across + left, across),
    ]


def blocks_of(table: Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """How many each row's window has, down and across."""
    return -(-table[:, COUNTS + 1] // BLOCK), -(-table[:, COUNTS + 2] // BLOCK)


def scales_needed(table: Table) -> int:
    down, across = blocks_of(table)
    return int((table[:, FIRST_SCALE] + (down - 1) * table[:, SCALES_IN_A_ROW] + across).max(initial=0))


def writes_of(table: Table) -> Table:
    """A copy table that writes the same bytes as these quantizing rows."""
    copies = table[table[:, MODE] != MEASURE]
    copies[:, COUNTS + 1] = copies[:, ROWS]
    copies[:, COUNTS + 2] = copies[:, COLUMNS]
    copies[:, DTYPES + 2] = 0
    return copies[:, : plain.COLUMNS]


def load_table(data: bytes) -> Table:
    """Of rows that all have the mode `QUANTIZE`."""
    table = plain.rows_in(data, WIDTH, "quantizing")
    reads = table[:, : plain.COLUMNS].copy()
    reads[:, TARGET : TARGET + 2] = 0
    reads[:, TARGET_STRIDES : TARGET_STRIDES + 3] = 8
    for side in (reads, writes_of(table)):
        plain.load_table(side.tobytes())
    sane = (table >= 0).all() and (table[:, MODE:] < plain.MOST_ELEMENTS).all() and (table[:, MODE] == QUANTIZE).all()
    if not sane or not np.isin(table[:, DTYPES : DTYPES + 3], list(FLOAT_CODES.values())).all():
        raise SyncError("a quantizing table holds a value that is out of range")
    return table
