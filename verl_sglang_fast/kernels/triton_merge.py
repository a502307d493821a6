"""The Triton kernel that merges LoRA as it copies. One program goes down a block of a rectangle, in steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_sglang_fast.kernels import merge_table as wide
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
from verl_sglang_fast.layout.dtypes import dtype_name

_DOWN = 16
_ACROSS = 256
_STEPS = 32
"""A program takes that many rows and columns at each of its steps. On an H100, larger steps run out of registers."""
_TERMS = 32
"""Of each sum, at once."""

_LEFT = tl.constexpr(wide.LEFT)
_RIGHT = tl.constexpr(wide.RIGHT)
_RIGHT_STRIDE = tl.constexpr(wide.RIGHT_STRIDE)
_SCALE = tl.constexpr(wide.SCALE)
_WIDTH = tl.constexpr(wide.WIDTH)


@dataclass
class Launch:
    """The rows of a table that share their dtypes and their rank, and whether they are made of 16-byte words."""

    rows: Tensor
    row_of_block: Tensor
    dtypes: tuple[torch.dtype, ...]
    rank: int
    in_words: bool
    """Then they are so if their tensors are aligned, which `run` is told."""

    def run(self, sources: Tensor, targets: Tensor, factors: Tensor, aligned: bool) -> None:
        source, wire, target = (getattr(tl, dtype_name(dtype)) for dtype in self.dtypes)
        _merge_kernel[(len(self.row_of_block),)](
            *(self.rows, self.row_of_block, sources, targets, factors),
            SOURCE_TYPE=source,
            WIRE_TYPE=wire,
            TARGET_TYPE=target,
            RANK=self.rank,
            IN_WORDS=self.in_words and aligned,
            DOWN=_DOWN,
            ACROSS=_ACROSS,
            TERMS=_TERMS if self.rank > _TERMS // 2 else _TERMS // 2,
            STEPS=_STEPS,
            num_warps=4,
            num_stages=3 if self.rank <= _TERMS else 2,  # smaller GPUs have 99 KiB of shared memory
            enable_fp_fusion=False,  # the export rounds the scaled product before it adds the base
        )


def prepare_launches(table: Table, device: torch.device) -> list[Launch]:
    kinds = np.column_stack([table[:, plain.DTYPES : wide.RANK + 1], _in_words(table)])
    launches = []
    for kind in np.unique(kinds, axis=0):
        rows = table[(kinds == kind).all(axis=1)]
        (*codes, rank, is_in_words) = kind.tolist()
        blocks = -(-rows[:, plain.COUNTS + 1] // (_STEPS * _DOWN)) * -(-rows[:, plain.COUNTS + 2] // _ACROSS)
        dtypes = tuple(DTYPE_CODES[code] for code in codes)
        launches.append(Launch(*numbered(rows, blocks, device), dtypes, rank, bool(is_in_words)))
    return launches


def _in_words(table: Table) -> Table:
    """Whether each row reads and writes along memory, in runs that start and end at multiples of 16."""
    itemsizes = plain.ITEMSIZES[table[:, [plain.DTYPES, plain.DTYPES + 2]]]
    along = (table[:, [plain.SOURCE_STRIDES + 2, plain.TARGET_STRIDES + 2]] == itemsizes).all(axis=1)
    starts = plain.SOURCE_OFFSET, plain.TARGET_OFFSET, plain.SOURCE_STRIDES + 1, plain.TARGET_STRIDES + 1
    found: Table = along & (table[:, [*starts, plain.COUNTS + 2, wide.RIGHT, wide.RIGHT_STRIDE]] % 16 == 0).all(axis=1)
    return found


@triton.jit
def _merge_kernel(
    rows: tl.tensor,
    row_of_block: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    factors: tl.tensor,
    SOURCE_TYPE: tl.constexpr,
    WIRE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    RANK: tl.constexpr,
    IN_WORDS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    TERMS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    row = rows + tl.load(row_of_block + tl.program_id(0)).to(tl.int64) * _WIDTH
    height = tl.load(row + COUNTS + 1).to(tl.int32)
    width = in_words(tl.load(row + COUNTS + 2).to(tl.int32), IN_WORDS)
    block = tl.program_id(0) - tl.load(row + FIRST_BLOCK).to(tl.int32)
    across = (width + ACROSS - 1) // ACROSS
    top = block // across * (STEPS * DOWN)
    j = block % across * ACROSS + tl.arange(0, ACROSS)
    in_width = (j < width)[None, :]

    source = tl.load(sources + tl.load(row + SOURCE)) + tl.load(row + SOURCE + 1)
    target = tl.load(targets + tl.load(row + TARGET)) + tl.load(row + TARGET + 1)
    scale = tl.load(row + _SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    left = factors + in_words(tl.load(row + _LEFT), RANK % 16 == 0)
    right = factors + in_words(tl.load(row + _RIGHT), IN_WORDS) + j[None, :]
    right_stride = in_words(tl.load(row + _RIGHT_STRIDE), IN_WORDS)
    source_down, source_across = strides_at(row + SOURCE_STRIDES)
    target_down, target_across = strides_at(row + TARGET_STRIDES)
    k = tl.arange(0, TERMS)
    first_rights = tl.load(right + k[:, None] * right_stride, (k < RANK)[:, None] & in_width, other=0.0)

    for start in range(top, tl.minimum(height, top + STEPS * DOWN), DOWN):
        i = start + tl.arange(0, DOWN)
        in_height = (i < height)[:, None]
        lines = left + i.to(tl.int64)[:, None] * RANK
        lefts = tl.load(lines + k, in_height & (k < RANK), other=0.0)
        product = tl.dot(lefts, first_rights, input_precision="ieee")  # tensor cores add up in another order
        if RANK > TERMS:
            for first in range(TERMS, RANK, TERMS):
                terms = first + k
                lefts = tl.load(lines + terms, in_height & (terms < RANK), other=0.0)
                rights = tl.load(right + terms[:, None] * right_stride, (terms < RANK)[:, None] & in_width, other=0.0)
                product = tl.dot(lefts, rights, product, input_precision="ieee")
        inside = in_height & in_width
        base = tl.load(addresses_of(source, source_down, source_across, i, j, SOURCE_TYPE, IN_WORDS), inside)
        merged = (base.to(tl.float32) + scale * product).to(WIRE_TYPE).to(tl.float32).to(TARGET_TYPE)
        tl.store(addresses_of(target, target_down, target_across, i, j, TARGET_TYPE, IN_WORDS), merged, inside)
