"""Run a table that merges LoRA: with the Triton kernel on a GPU, and with its plain-PyTorch twin on the CPU.

Both add up a product's terms in order, in float32. So does cuBLAS, except for small matrices at some ranks.
"""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.copier import Bounds, box_at
from verl_sglang_fast.kernels.merge_table import RANK, factors_needed
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import COUNTS, DTYPE_CODES, Table

_ROWS_TRIED = 128


class Merger:
    """Like a `Copier`, for rows that all merge."""

    def __init__(self, table: Table, device: torch.device) -> None:
        self._table = table
        self._bounds = Bounds(table, table)
        self._factors_needed = factors_needed(table)
        self._launches = None
        if device.type == "cuda":
            from verl_sglang_fast.kernels.triton_merge import prepare_launches

            self._launches = prepare_launches(table, device)

    def run(self, sources: PointerTable, targets: PointerTable, factors: Tensor) -> None:
        if self._factors_needed > len(factors):
            raise SyncError("a scheduled copy would read outside the buffer of LoRA's factors")
        self._bounds.check(sources, targets)
        if self._launches is None:
            for row in self._table.tolist():
                _merge_row(row, sources, targets, factors)
        else:
            for launch in self._launches:
                launch.run(sources.on_device, targets.on_device, factors, self._bounds.aligned)


def pytorch_adds_in_order(rows: int, rank: int, columns: int, device: torch.device) -> bool:
    """For a product of that shape. The proof may miss another order, since a cast to bf16 hides nearly all of it."""
    generator = torch.Generator(device).manual_seed(0)
    left, right = (
        torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator).float()
        for shape in ((rows, rank), (rank, columns))
    )
    some = slice(0, None, max(1, rows // _ROWS_TRIED))
    return (left @ right)[some].equal(_product_in_order(left[some], right))


def _product_in_order(left: Tensor, right: Tensor) -> Tensor:
    product = left.new_zeros(len(left), right.shape[1])
    for column, line in zip(left.T, right, strict=True):
        product.addcmul_(column[:, None], line)
    return product


def _merge_row(row: list[int], sources: PointerTable, targets: PointerTable, factors: Tensor) -> None:
    source, source_offset, target, target_offset = row[:COUNTS]
    (_, rows, columns), source_strides, target_strides, codes = (row[at : at + 3] for at in range(COUNTS, RANK, 3))
    source_dtype, wire_dtype, target_dtype = (DTYPE_CODES[code] for code in codes)
    rank, left_start, right_start, right_stride, scale_bits = row[RANK:]
    left = factors[left_start:].as_strided((rows, rank), (rank, 1))
    product = _product_in_order(left, factors[right_start:].as_strided((rank, columns), (right_stride, 1)))
    (scale,) = struct.unpack("f", struct.pack("I", scale_bits))
    base = box_at(int(sources.addresses[source]) + source_offset, [rows, columns], source_strides[1:], source_dtype)
    box = box_at(int(targets.addresses[target]) + target_offset, [rows, columns], target_strides[1:], target_dtype)
    box.copy_(product.mul_(scale).add_(base).to(wire_dtype))
