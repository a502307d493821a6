"""Tables whose rows may merge LoRA as they copy. They have the columns of a copy table, and some more.

Such a row is one rectangle. Its source is the base, and its factors lie in one buffer of float32.
"""

from __future__ import annotations

import struct

import numpy as np

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels import table as plain
from verl_sglang_fast.kernels.table import COUNTS, DTYPE_CODES, DTYPES, FLOAT_CODES, Table
from verl_sglang_fast.layout.blocks import Rectangle
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.merges import MERGE_DTYPE, Product
from verl_sglang_fast.schedule.merge_tiles import MergeTile

RANK, LEFT, RIGHT, RIGHT_STRIDE, SCALE = range(plain.COLUMNS, plain.COLUMNS + 5)
"""They count elements. `RANK` is 0 in a row that only copies, and `SCALE` has the bits of a float32."""
WIDTH = SCALE + 1

_MOST_FACTORS = 1 << 40


def copy_row(row: list[int]) -> list[int]:
    """For a row of a copy table."""
    return row + [0] * (WIDTH - plain.COLUMNS)


def make_row(
    tile: MergeTile, product: Product, source: int, target: int, written: Rectangle, casts: list[int]
) -> list[int]:
    """`written` is part of the tile, and lies "there" in the target. `casts` are a copy row's last two dtypes."""
    area = tile.area
    read = area.part(*written.ranges)
    itemsize = dtype_named(tile.dtype).itemsize
    return [
        *(source, read.there * itemsize, target, written.there),
        *(1, written.rows, written.columns),
        *(0, read.row_stride * itemsize, read.column_stride * itemsize),
        *(0, written.row_stride, written.column_stride),
        FLOAT_CODES[tile.dtype],
        *(code if DTYPE_CODES[code].is_floating_point else FLOAT_CODES[MERGE_DTYPE] for code in casts),
        product.rank,
        tile.left + (written.row - area.row) * product.rank,
        tile.right + written.column - area.column,
        area.columns,
        *struct.unpack("I", struct.pack("f", product.scale)),
    ]


def from_rows(rows: list[list[int]]) -> Table:
    return np.array(rows, dtype=np.int64).reshape(-1, WIDTH)


def split(table: Table) -> tuple[Table, Table]:
    """Into a copy table, and the rows that merge."""
    copies = table[:, RANK] == 0
    return table[copies, : plain.COLUMNS], table[~copies]


def factors_needed(table: Table) -> int:
    """The elements of the buffer that these merging rows read."""
    left = table[:, LEFT] + table[:, COUNTS + 1] * table[:, RANK]
    right = table[:, RIGHT] + (table[:, RANK] - 1) * table[:, RIGHT_STRIDE] + table[:, COUNTS + 2]
    return int(np.maximum(left, right).max(initial=0))


def load_table(data: bytes) -> Table:
    """Of rows that all merge."""
    table = plain.rows_in(data, WIDTH, "merging")
    plain.load_table(table[:, : plain.COLUMNS].tobytes())
    sane = (table >= 0).all() and (table[:, [LEFT, RIGHT]] < _MOST_FACTORS).all() and (table[:, COUNTS] == 1).all()
    sane = sane and table[:, RANK].all() and (table[:, [RANK, RIGHT_STRIDE]] < plain.MOST_ELEMENTS).all()
    if not sane or not np.isin(table[:, DTYPES : DTYPES + 3], list(FLOAT_CODES.values())).all():
        raise SyncError("a merging table holds a value that is out of range")
    return table
