"""The engine's side of `direct`: it runs the tables that its trainer rank made for it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels import merge_table, quantize_table
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.merger import Merger
from verl_sglang_fast.kernels.pointers import PointerTable, bytes_at
from verl_sglang_fast.kernels.quantizer import BlockNotes, QuantizingCopier
from verl_sglang_fast.kernels.table import TARGET, load_table, reach
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.elementwise import apply_steps
from verl_sglang_fast.schedule.planner import PostOp
from verl_sglang_fast.transport.device import release_cached_memory, synchronize
from verl_sglang_fast.transport.ipc import Block
from verl_sglang_fast.transport.messages import CopyInPlace, Install

_MOST_LEFT_CACHED = 256 << 20
"""Of LoRA's factors. The engine's passes reuse that much, and to free it would wait for the copies."""


class CopyTables:
    def __init__(self, tables: Install, targets: PointerTable, device: torch.device) -> None:
        self._targets = targets
        self._device = device
        self._in_place = Copier(load_table(tables.in_place), device)
        self._quantizing = _Quantizing(tables, device) if tables.quantizing else None
        self._merging = _Merging(tables, device) if tables.merging else None
        self._rounds = [Copier(load_table(data), device) for data in tables.rounds]
        self._packs = [Copier(load_table(data), device) for data in tables.packs]
        self._fills = Copier(load_table(tables.fills), device)
        self._local_copies = Copier(load_table(tables.local_copies), device)
        self._post_ops = PostOps(tables.post_ops, targets, device)
        self._constants = [
            torch.tensor(fill.value, dtype=dtype_named(str(fill.steps[0])), device=device) for fill in tables.constants
        ]
        self._constant_pointers = PointerTable.of(self._constants, device)
        self._shared: tuple[CopyInPlace, list[Block], PointerTable] | None = None

    def copy_in_place(self, command: CopyInPlace, blocks: list[Block]) -> None:
        if self._shared is None or self._shared[:2] != (command, blocks):
            self._shared = command, blocks, _pointers_into(blocks, command, self._device)
        if self._quantizing is not None:
            self._quantizing.run(self._shared[2], self._targets)
        if self._merging is not None:
            self._merging.run_if_it_can_gather(self._shared[2], self._targets)
        self._in_place.run(self._shared[2], self._targets)

    def merge_in_place(self, factors: Block) -> None:
        if self._merging is not None and self._shared is not None:
            values = bytes_at(factors.address, factors.nbytes, self._device).view(torch.float32)
            self._merging.merger.run(self._shared[2], self._targets, values)
            synchronize(self._device)

    def scatter(self, number: int, slot: PointerTable) -> None:
        self._rounds[number].run(slot, self._targets)
        synchronize(self._device)  # the answer lets the trainer refill the slot

    def pack(self, number: int, slot: PointerTable) -> None:
        if number == 0:  # peers get final values
            self._fill_and_compute()
        self._packs[number].run(self._targets, slot)
        synchronize(self._device)

    def complete(self) -> None:
        if not self._packs:
            self._fill_and_compute()
        self.copy_within()
        if self._merging is not None and self._merging.factor_bytes > _MOST_LEFT_CACHED:
            release_cached_memory(self._device)

    def copy_within(self) -> None:
        """Into the tensors that repeat others."""
        self._local_copies.run(self._targets, self._targets)

    def _fill_and_compute(self) -> None:
        self._fills.run(self._constant_pointers, self._targets)
        self._post_ops.run()


class PostOps:
    """They work in place, so all their elements must have been written afresh since the last run."""

    def __init__(self, post_ops: list[PostOp], targets: PointerTable, device: torch.device) -> None:
        self._work = [(post_op.steps, _elements_of(post_op, targets, device)) for post_op in post_ops]

    def run(self) -> None:
        for steps, elements in self._work:
            apply_steps(steps, elements)


class _Quantizing:
    def __init__(self, tables: Install, device: torch.device) -> None:
        table = quantize_table.load_table(tables.quantizing)
        self._notes = BlockNotes(quantize_table.scales_needed(table), device)
        self._codes = QuantizingCopier(table, device, self._notes)
        self._scales = Copier(load_table(tables.scales), device)

    def run(self, sources: PointerTable, targets: PointerTable) -> None:
        self._codes.run(sources, targets)
        self._scales.run(self._notes.scale_pointers, targets)


class _Merging:
    def __init__(self, tables: Install, device: torch.device) -> None:
        self.merger = Merger(merge_table.load_table(tables.merging), device)
        factors = load_table(tables.factors)
        self._gather = Copier(factors, device)
        self.factor_bytes = int(reach(factors, TARGET).sum())
        self._device = device

    def run_if_it_can_gather(self, sources: PointerTable, targets: PointerTable) -> None:
        if self.factor_bytes:
            factors = torch.empty(self.factor_bytes, dtype=torch.uint8, device=self._device)
            self._gather.run(sources, PointerTable.of([factors], self._device))
            self.merger.run(sources, targets, factors.view(torch.float32))


def _elements_of(post_op: PostOp, targets: PointerTable, device: torch.device) -> Tensor:
    number, move, steps = post_op
    dtype = dtype_named(str(steps[-1]))
    shape = [n for n, _, _ in move.dims]
    strides = [a for _, a, _ in move.dims]
    sane = 0 <= number < len(targets.sizes) and move.here >= 0 and all(size > 0 for size in shape + strides)
    if not sane or move.end * dtype.itemsize > int(targets.sizes[number]):
        raise SyncError("scheduled arithmetic would write outside its tensor")
    memory = bytes_at(int(targets.addresses[number]), move.end * dtype.itemsize, device)
    return memory.view(dtype).as_strided(shape, strides, move.here)


def _pointers_into(blocks: list[Block], command: CopyInPlace, device: torch.device) -> PointerTable:
    numbers = np.frombuffer(command.block_of_source, dtype=np.int64)
    offsets = np.frombuffer(command.offset_of_source, dtype=np.int64)
    if (offsets < 0).any():
        raise SyncError("a source starts before its allocation")
    # A source in no block has number -1, which picks the empty entry at the end.
    starts = np.array([block.address for block in blocks] + [0])
    sizes = np.array([block.nbytes for block in blocks] + [0])
    return PointerTable(starts[numbers] + offsets, sizes[numbers] - offsets, device)
