"""The Triton kernel that quantizes as it copies. One program takes one block."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_sglang_fast.kernels import quantize_table as wide
from verl_sglang_fast.kernels import table as plain
from verl_sglang_fast.kernels.table import DTYPE_CODES, Table
from verl_sglang_fast.kernels.triton_rectangles import (
    COUNTS,
    FIRST_BLOCK,
    SOURCE,
    SOURCE_STRIDES,
    TARGET,
    TARGET_STRIDES,
    addresses_of,
    in_words,
    numbered,
    strides_at,
)
from verl_sglang_fast.layout.blocks import BLOCK
from verl_sglang_fast.layout.dtypes import dtype_name

_LARGEST_CODE = torch.finfo(torch.float8_e4m3fn).max
_LEAST_MAXIMUM = 1e-10
"""verl's, which keeps the scale of a block of zeros from being zero."""

_FIRST_ROW = tl.constexpr(wide.FIRST_ROW)
_FIRST_COLUMN = tl.constexpr(wide.FIRST_COLUMN)
_ROWS = tl.constexpr(wide.ROWS)
_COLUMNS = tl.constexpr(wide.COLUMNS)
_WIDTH = tl.constexpr(wide.WIDTH)
_FIRST_SCALE = tl.constexpr(wide.FIRST_SCALE)
_SCALES_IN_A_ROW = tl.constexpr(wide.SCALES_IN_A_ROW)
_QUANTIZE_SPLIT = tl.constexpr(wide.QUANTIZE_SPLIT)
_MEASURE = tl.constexpr(wide.MEASURE)
_BLOCK = tl.constexpr(BLOCK)


@dataclass
class Launch:
    """The rows of a table that share their dtypes and their mode, and whether they are made of 16-byte words."""

    rows: Tensor
    row_of_block: Tensor
    dtypes: tuple[torch.dtype, ...]
    mode: int
    in_words: bool
    """Then they are so if their tensors are aligned, which `run` is told."""

    def run(self, sources: Tensor, targets: Tensor, scales: Tensor, maxima: Tensor, aligned: bool) -> None:
        source, wire, last = (getattr(tl, dtype_name(dtype)) for dtype in self.dtypes)
        _quantize_kernel[(len(self.row_of_block),)](
            *(self.rows, self.row_of_block, sources, targets, scales, maxima, _LEAST_MAXIMUM, _LARGEST_CODE),
            SOURCE_TYPE=source,
            WIRE_TYPE=wire,
            LAST_TYPE=last,
            CASTS=len(set(self.dtypes)) > 1,
            MODE=self.mode,
            IN_WORDS=self.in_words and aligned,
            num_warps=4 if self.in_words and aligned else 8,
        )


def prepare_launches(table: Table, device: torch.device) -> list[Launch]:
    kinds = np.column_stack([table[:, plain.DTYPES : wide.MODE + 1], _in_words(table)])
    launches = []
    for kind in np.unique(kinds, axis=0):
        rows = table[(kinds == kind).all(axis=1)]
        (*codes, mode, is_in_words) = kind.tolist()
        blocks = np.multiply(*wide.blocks_of(rows))
        dtypes = tuple(DTYPE_CODES[code] for code in codes)
        launches.append(Launch(*numbered(rows, blocks, device), dtypes, mode, bool(is_in_words)))
    return launches


def _in_words(table: Table) -> Table:
    """Whether each row reads and writes along memory, in runs that start and end at multiples of 16."""
    itemsizes = plain.ITEMSIZES[table[:, plain.DTYPES]]
    along = (table[:, plain.SOURCE_STRIDES + 2] == itemsizes) & (table[:, plain.TARGET_STRIDES + 2] == 1)
    starts = plain.SOURCE_OFFSET, plain.TARGET_OFFSET, plain.SOURCE_STRIDES + 1, plain.TARGET_STRIDES + 1
    ends = plain.COUNTS + 2, wide.FIRST_COLUMN, wide.COLUMNS
    found: Table = along & (table[:, [*starts, *ends]] % 16 == 0).all(axis=1)
    return found


@triton.jit
def _quantize_kernel(
    rows: tl.tensor,
    row_of_block: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    maxima: tl.tensor,
    least_maximum: tl.tensor,
    largest_code: tl.tensor,
    SOURCE_TYPE: tl.constexpr,
    WIRE_TYPE: tl.constexpr,
    LAST_TYPE: tl.constexpr,
    CASTS: tl.constexpr,
    MODE: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> None:
    row = rows + tl.load(row_of_block + tl.program_id(0)).to(tl.int64) * _WIDTH
    height = tl.load(row + COUNTS + 1).to(tl.int32)
    width = tl.load(row + COUNTS + 2).to(tl.int32)
    block = tl.program_id(0) - tl.load(row + FIRST_BLOCK).to(tl.int32)
    across = (width + _BLOCK - 1) // _BLOCK
    i = block // across * _BLOCK + tl.arange(0, _BLOCK)
    j = block % across * _BLOCK + tl.arange(0, _BLOCK)
    note = tl.load(row + _FIRST_SCALE) + block // across * tl.load(row + _SCALES_IN_A_ROW) + block % across

    source = tl.load(sources + tl.load(row + SOURCE)) + tl.load(row + SOURCE + 1)
    source_down, source_across = strides_at(row + SOURCE_STRIDES)
    reads = addresses_of(source, source_down, source_across, i, j, SOURCE_TYPE, IN_WORDS)
    values = tl.load(reads, (i < height)[:, None] & (j < in_words(width, IN_WORDS))[None, :], other=0.0)
    values = values.to(tl.float32)
    if CASTS:
        values = values.to(WIRE_TYPE).to(tl.float32).to(LAST_TYPE).to(tl.float32)
    if MODE == _QUANTIZE_SPLIT:  # noqa: SIM108
        maximum = tl.load(maxima + note)
    else:
        maximum = tl.maximum(tl.max(tl.abs(values)), least_maximum)

    if MODE == _MEASURE:
        tl.store(maxima + note, maximum)
    else:
        # These must stay verl's operations in verl's order, since a GPU's division is not exactly rounded.
        scale = maximum / largest_code
        codes = tl.clamp(values * (1.0 / scale), -largest_code, largest_code).to(tl.float8e4nv)
        tl.store(scales + note, scale)
        top = tl.load(row + _FIRST_ROW).to(tl.int32)
        left = tl.load(row + _FIRST_COLUMN).to(tl.int32)
        bottom = top + tl.load(row + _ROWS).to(tl.int32)
        right = left + tl.load(row + _COLUMNS).to(tl.int32)
        in_rows = (i >= top) & (i < bottom)
        in_columns = (j < in_words(right, IN_WORDS)) & ~(j < in_words(left, IN_WORDS))
        target = tl.load(targets + tl.load(row + TARGET)) + tl.load(row + TARGET + 1)
        target_down, target_across = strides_at(row + TARGET_STRIDES)
        target -= top * target_down + left * target_across
        writes = addresses_of(target, target_down, target_across, i, j, tl.float8e4nv, IN_WORDS)
        tl.store(writes, codes, in_rows[:, None] & in_columns[None, :])
