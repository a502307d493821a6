"""The Triton copy kernel: one launch runs any number of strided copies between any tensors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_sglang_fast.kernels import table as columns
from verl_sglang_fast.kernels.table import DTYPE_CODES, Table, element_counts
from verl_sglang_fast.layout.dtypes import dtype_name

_TASK_BYTES = 64 << 10
"""A row is copied in tasks of this size, each of which has an entry in a look-up table."""
_PROGRAMS_PER_TASK = tl.constexpr(4)
"""Programs of 16 KiB come closest to a plain copy's speed. Sharing a task keeps the look-up table small."""

# A kernel can read only those globals that are constexpr.
_SOURCE = tl.constexpr(columns.SOURCE)
_TARGET = tl.constexpr(columns.TARGET)
_COUNTS = tl.constexpr(columns.COUNTS)
_COLUMNS = tl.constexpr(columns.COLUMNS)
_SOURCE_STRIDES = tl.constexpr(columns.SOURCE_STRIDES)
_TARGET_STRIDES = tl.constexpr(columns.TARGET_STRIDES)
_FIRST_TASK = tl.constexpr(columns.DTYPES)  # a launch has one set of dtypes, which frees this column
_BLOCK = tl.constexpr(1024)
_TILE = tl.constexpr(64)


@dataclass
class Launch:
    """The rows of a table that share their dtypes."""

    rows: Tensor
    row_of_task: Tensor
    dtypes: tuple[torch.dtype, ...]

    def run(self, sources: Tensor, targets: Tensor) -> None:
        source, wire, target = (getattr(tl, dtype_name(dtype)) for dtype in self.dtypes)
        _copy_kernel[(len(self.row_of_task) * _PROGRAMS_PER_TASK.value,)](
            self.rows,
            self.row_of_task,
            sources,
            targets,
            SOURCE_TYPE=source,
            WIRE_TYPE=wire,
            TARGET_TYPE=target,
            CASTS=len(set(self.dtypes)) > 1,
            ITEMSIZE=self.dtypes[0].itemsize,
            SHARE=_TASK_BYTES // _PROGRAMS_PER_TASK.value // self.dtypes[0].itemsize,
            num_warps=4,
        )


def prepare_launches(table: Table, device: torch.device) -> list[Launch]:
    launches = []
    for codes in np.unique(table[:, columns.DTYPES :], axis=0):
        rows = table[(table[:, columns.DTYPES :] == codes).all(axis=1)]
        dtypes = tuple(DTYPE_CODES[code] for code in codes)
        tasks = -(-element_counts(rows) * dtypes[0].itemsize // _TASK_BYTES)
        rows[:, columns.DTYPES] = np.cumsum(tasks) - tasks
        row_of_task = np.repeat(np.arange(len(rows), dtype=np.int32), tasks)
        launches.append(Launch(torch.from_numpy(rows).to(device), torch.from_numpy(row_of_task).to(device), dtypes))
    return launches


@triton.jit
def _copy_kernel(
    rows: tl.tensor,
    row_of_task: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    SOURCE_TYPE: tl.constexpr,
    WIRE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    CASTS: tl.constexpr,
    ITEMSIZE: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = rows + tl.load(row_of_task + program // _PROGRAMS_PER_TASK).to(tl.int64) * _COLUMNS
    source = tl.load(sources + tl.load(row + _SOURCE)) + tl.load(row + _SOURCE + 1)
    target = tl.load(targets + tl.load(row + _TARGET)) + tl.load(row + _TARGET + 1)
    n0 = tl.load(row + _COUNTS).to(tl.int32)
    n1 = tl.load(row + _COUNTS + 1).to(tl.int32)
    n2 = tl.load(row + _COUNTS + 2).to(tl.int32)
    s0 = tl.load(row + _SOURCE_STRIDES)
    s1 = tl.load(row + _SOURCE_STRIDES + 1)
    s2 = tl.load(row + _SOURCE_STRIDES + 2)
    t0 = tl.load(row + _TARGET_STRIDES)
    t1 = tl.load(row + _TARGET_STRIDES + 1)
    t2 = tl.load(row + _TARGET_STRIDES + 2)
    first = (program - tl.load(row + _FIRST_TASK).to(tl.int32) * _PROGRAMS_PER_TASK) * SHARE
    stop = tl.minimum(first + SHARE, n0 * n1 * n2)

    # Whether the row is made of aligned 16-byte words. That depends on addresses, so it is decided here.
    PER_WORD: tl.constexpr = 16 // ITEMSIZE
    aligned = ((source | target | s0 | s1 | t0 | t1) % 16 == 0) & (n2 % PER_WORD == 0)
    transposes = ((source | target | s0 | s2 | t0 | t1) % 16 == 0) & ((n1 | n2) % _TILE == 0)
    if aligned & (s2 == ITEMSIZE) & (t2 == ITEMSIZE) & (not CASTS):
        halves = tl.arange(0, 2)[None, :]
        for start in range(first // PER_WORD, stop // PER_WORD, _BLOCK):
            word = start + tl.arange(0, _BLOCK)
            inside = (word < stop // PER_WORD)[:, None]
            i0, i1, i2 = _unravel(word, n1, n2 // PER_WORD)
            read = tl.multiple_of((source + i0 * s0 + i1 * s1 + i2 * 16).to(tl.pointer_type(tl.int64)), 16)
            write = tl.multiple_of((target + i0 * t0 + i1 * t1 + i2 * 16).to(tl.pointer_type(tl.int64)), 16)
            tl.store(write[:, None] + halves, tl.load(read[:, None] + halves, mask=inside), mask=inside)
    elif transposes & (s1 == ITEMSIZE) & (t2 == ITEMSIZE) & (not CASTS and SHARE >= _TILE * _TILE):
        # Square tiles, so that reads and writes both run along memory. All programs of a row come here alike,
        # so they may count their elements tile by tile.
        side = tl.arange(0, _TILE)
        for tile in range(first // (_TILE * _TILE), stop // (_TILE * _TILE)):
            k0, k1, k2 = _unravel(tile, n1 // _TILE, n2 // _TILE)
            reads = source + k0 * s0 + k1 * (_TILE * ITEMSIZE) + (k2 * _TILE + side) * s2
            writes = target + k0 * t0 + k2 * (_TILE * ITEMSIZE) + (k1 * _TILE + side) * t1
            square = tl.load(tl.multiple_of(reads.to(tl.pointer_type(SOURCE_TYPE)), 16)[None, :] + side[:, None])
            tl.store(tl.multiple_of(writes.to(tl.pointer_type(SOURCE_TYPE)), 16)[:, None] + side[None, :], square)
    else:
        for start in range(first, stop, _BLOCK):
            element = start + tl.arange(0, _BLOCK)
            j0, j1, j2 = _unravel(element, n1, n2)
            values = tl.load((source + j0 * s0 + j1 * s1 + j2 * s2).to(tl.pointer_type(SOURCE_TYPE)), element < stop)
            if CASTS:
                values = values.to(tl.float32).to(WIRE_TYPE).to(tl.float32).to(TARGET_TYPE)
            tl.store((target + j0 * t0 + j1 * t1 + j2 * t2).to(tl.pointer_type(TARGET_TYPE)), values, element < stop)


@triton.jit
def _unravel(index: tl.tensor, n1: tl.tensor, n2: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    line = index // n2
    plane = line // n1
    return plane.to(tl.int64), (line - plane * n1).to(tl.int64), (index - line * n2).to(tl.int64)
