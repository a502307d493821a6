"""Run a table that quantizes: with the Triton kernel on a GPU, and with its plain-PyTorch twin on the CPU.

verl rounds in one way in its Triton kernel and in another in its fallback. Each of ours follows verl's on that device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.copier import Bounds, Copier, box_at
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.quantize_table import MEASURE, MODE, QUANTIZE_SPLIT, scales_needed, split, writes_of
from verl_sglang_fast.kernels.table import DTYPE_CODES, Table
from verl_sglang_fast.layout.blocks import BLOCK, count_blocks

_LARGEST_CODE = torch.finfo(torch.float8_e4m3fn).max


class BlockNotes:
    """For each block of a rank's tiles: its scale, and its largest magnitude if it is split."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.scales, self.maxima = torch.zeros(2, max(1, count), dtype=torch.float32, device=device)
        self.scale_pointers = PointerTable.of([self.scales], device)


class QuantizingCopier:
    """Like a `Copier`, for a table in which some rows quantize."""

    def __init__(self, table: Table, device: torch.device, notes: BlockNotes) -> None:
        copies, self._table = split(table)
        self._copier = Copier(copies, device)
        self._notes = notes
        if scales_needed(self._table) > len(notes.scales):
            raise SyncError("a scheduled copy would write outside the buffer of scales")
        self._bounds = Bounds(self._table, writes_of(self._table))
        self._launches = None
        if device.type == "cuda":
            from verl_sglang_fast.kernels.triton_quantize import prepare_launches

            self._launches = prepare_launches(self._table, device)

    def run(self, sources: PointerTable, targets: PointerTable) -> None:
        self._bounds.check(sources, targets)
        if self._launches is None:
            for row in self._table.tolist():
                _quantize_row(row, sources, targets, self._notes)
        else:
            scales = self._notes.scales
            maxima = self._notes.maxima
            for launch in self._launches:
                launch.run(sources.on_device, targets.on_device, scales, maxima, self._bounds.aligned)
        self._copier.run(sources, targets)


def _quantize_row(row: list[int], sources: PointerTable, targets: PointerTable, notes: BlockNotes) -> None:
    source, source_offset, target, target_offset = row[:4]
    (_, height, width), source_strides, target_strides, dtypes = (row[at : at + 3] for at in range(4, MODE, 3))
    mode, top, left, rows, columns, first_scale, scales_in_a_row = row[MODE:]
    address = int(sources.addresses[source]) + source_offset
    values = box_at(address, [height, width], source_strides[1:], DTYPE_CODES[dtypes[0]])
    down = count_blocks(height)
    across = count_blocks(width)
    padded = torch.zeros(down * BLOCK, across * BLOCK, dtype=torch.float32)
    padded[:height, :width] = values.to(DTYPE_CODES[dtypes[1]]).to(DTYPE_CODES[dtypes[2]])
    blocks = padded.view(down, BLOCK, across, BLOCK)

    def noted(buffer: Tensor) -> Tensor:
        return buffer[first_scale:].as_strided((down, across), (scales_in_a_row, 1))

    maxima = noted(notes.maxima) if mode == QUANTIZE_SPLIT else blocks.abs().amax(dim=(1, 3))
    if mode == MEASURE:
        noted(notes.maxima).copy_(maxima)
        return
    factors = torch.where((maxima == 0) | maxima.isinf(), 1.0, torch.div(_LARGEST_CODE, maxima))
    noted(notes.scales).copy_(factors.reciprocal())
    blocks.mul_(factors[:, None, :, None]).clamp_(-_LARGEST_CODE, _LARGEST_CODE)
    address = int(targets.addresses[target]) + target_offset
    codes = box_at(address, [rows, columns], target_strides[1:], torch.float8_e4m3fn)
    codes.copy_(padded[top : top + rows, left : left + columns])
