"""The engine's side of `direct`: it runs the tables that its trainer rank planned for it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.planner import Rework
from verl_sglang_fast.layout.steps import apply_steps
from verl_sglang_fast.transport.copier import Copier, Places
from verl_sglang_fast.transport.device import synchronize
from verl_sglang_fast.transport.messages import CopyInPlace, Install
from verl_sglang_fast.transport.shared_memory import Block, bytes_at
from verl_sglang_fast.transport.table import load_table


class Program:
    def __init__(self, tables: Install, targets: Places, device: torch.device) -> None:
        self._targets = targets
        self._device = device
        self._in_place = Copier(load_table(tables.in_place), device)
        self._rounds = [Copier(load_table(data), device) for data in tables.rounds]
        self._fills = Copier(load_table(tables.fills), device)
        self._echoes = Copier(load_table(tables.echoes), device)
        self._reworks = [(rework.steps, _elements_of(rework, targets, device)) for rework in tables.reworks]
        self._constants = [
            torch.tensor(fill.value, dtype=dtype_named(str(fill.steps[0])), device=device) for fill in tables.constants
        ]
        self._constant_places = Places.of(self._constants, device)
        self._lent: tuple[CopyInPlace, list[Block], Places] | None = None

    def copy_in_place(self, command: CopyInPlace, blocks: list[Block]) -> None:
        if self._lent is None or self._lent[:2] != (command, blocks):
            self._lent = command, blocks, _places_in(blocks, command, self._device)
        self._in_place.run(self._lent[2], self._targets)

    def scatter(self, number: int, slot: Places) -> None:
        self._rounds[number].run(slot, self._targets)
        synchronize(self._device)  # the answer lets the trainer refill the slot

    def complete(self) -> None:
        self._fills.run(self._constant_places, self._targets)
        for steps, elements in self._reworks:
            apply_steps(steps, elements)
        self._echoes.run(self._targets, self._targets)


def _elements_of(rework: Rework, targets: Places, device: torch.device) -> Tensor:
    number, move, steps = rework
    dtype, shape, strides = dtype_named(str(steps[-1])), [n for n, _, _ in move.dims], [a for _, a, _ in move.dims]
    sane = 0 <= number < len(targets.sizes) and move.here >= 0 and all(size > 0 for size in shape + strides)
    if not sane or move.end * dtype.itemsize > int(targets.sizes[number]):
        raise SyncError("planned arithmetic would write outside its tensor")
    memory = bytes_at(int(targets.addresses[number]), move.end * dtype.itemsize, device)
    return memory.view(dtype).as_strided(shape, strides, move.here)


def _places_in(blocks: list[Block], command: CopyInPlace, device: torch.device) -> Places:
    numbers = np.frombuffer(command.block_of_source, dtype=np.int64)
    offsets = np.frombuffer(command.offset_of_source, dtype=np.int64)
    if (offsets < 0).any():
        raise SyncError("a source starts before its allocation")
    # A source in no block has number -1, which picks the empty entry at the end.
    starts = np.array([block.address for block in blocks] + [0])
    sizes = np.array([block.nbytes for block in blocks] + [0])
    return Places(starts[numbers] + offsets, sizes[numbers] - offsets, device)
