"""What the Triton kernels share that read and write rectangles."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_sglang_fast.kernels import table as plain
from verl_sglang_fast.kernels.table import Table

# A kernel can read only those globals that are constexpr.
SOURCE = tl.constexpr(plain.SOURCE)
TARGET = tl.constexpr(plain.TARGET)
COUNTS = tl.constexpr(plain.COUNTS)
SOURCE_STRIDES = tl.constexpr(plain.SOURCE_STRIDES)
TARGET_STRIDES = tl.constexpr(plain.TARGET_STRIDES)
FIRST_BLOCK = tl.constexpr(plain.DTYPES)  # a launch has one set of dtypes, which frees this column


def numbered(rows: Table, blocks: Table, device: torch.device) -> tuple[Tensor, Tensor]:
    """For rows that have so many blocks each: the rows with their first blocks, and each block's row."""
    rows[:, plain.DTYPES] = np.cumsum(blocks) - blocks
    row_of_block = np.repeat(np.arange(len(rows), dtype=np.int32), blocks)
    return torch.from_numpy(rows).to(device), torch.from_numpy(row_of_block).to(device)


@triton.jit
def strides_at(columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last two of a table's three."""
    return tl.load(columns + 1), tl.load(columns + 2)


@triton.jit
def addresses_of(
    start: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    TYPE: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """`down` and `across` are strides, in bytes."""
    lines = start + i.to(tl.int64) * down
    if IN_WORDS:
        addresses = tl.multiple_of(lines.to(tl.pointer_type(TYPE)), 16)[:, None] + j[None, :]
    else:
        addresses = (lines[:, None] + j.to(tl.int64)[None, :] * across).to(tl.pointer_type(TYPE))
    return addresses


@triton.jit
def in_words(number: tl.tensor, IN_WORDS: tl.constexpr) -> tl.tensor:
    if IN_WORDS:
        number = number // 16 * 16  # it is a multiple already, which the compiler must see to use whole words
    return number
