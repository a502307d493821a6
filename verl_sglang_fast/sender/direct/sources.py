"""The trainer's own tensors that `direct` reads, and where they are at this sync."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.trace.state import ModelState, byte_span
from verl_sglang_fast.transport.host_fetch import HostLayout
from verl_sglang_fast.transport.ipc import Block, shared_memory
from verl_sglang_fast.transport.messages import CopyInPlace

_MOST_BLOCKS = 32
"""Each is looked up at every sync. Smaller allocations beyond these go through the ring."""


@dataclass
class IpcExport:
    """The part of the sources that the engine reads where it lies."""

    command: CopyInPlace
    shared: NDArray[np.bool_]
    blocks: list[Block]
    storages: set[torch.UntypedStorage]
    """The engine keeps the blocks mapped between syncs, so they must outlive a tensor that is replaced."""


class Location(NamedTuple):
    """Where a replay reads the sources."""

    pointers: PointerTable
    layout: HostLayout
    ipc_export: IpcExport


class Sources:
    location: Location

    def __init__(self, state: ModelState, shareable: Collection[int], device: torch.device) -> None:
        self._state = state
        self._device = device
        self._shareable = np.isin(np.arange(len(state.names)), list(shareable))
        self._sizes = [len(byte_span(tensor)) for tensor in state.tensors()]
        self._addresses: list[int] | None = None

    def refresh(self) -> None:
        """Find the tensors. Their shapes, strides and dtypes must be as they were."""
        tensors = self._state.tensors()
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses or not self.ipc_export_is_valid():
            storages = list(map(Tensor.untyped_storage, tensors))
            self._check_readable(tensors, storages)
            pointers = PointerTable(addresses, self._sizes, self._device)
            starts = np.array(list(map(torch.UntypedStorage.data_ptr, storages)), dtype=np.int64)
            self.location = Location(
                pointers, HostLayout.of(pointers.addresses, starts), self._share(pointers, storages)
            )
            self._addresses = addresses

    def ipc_export_is_valid(self) -> bool:
        """Whether the shared blocks still exist. A new one may have the address of an old one, but never its handle."""
        return all(
            shared_memory(self._device).find(block.address) == block for block in self.location.ipc_export.blocks
        )

    def _check_readable(self, tensors: list[Tensor], storages: list[torch.UntypedStorage]) -> None:
        """A GPU can read its own memory and pinned host memory. Anything else would crash the kernel."""
        on_device = set(map(attrgetter("device"), tensors)) <= {self._device}
        if on_device and all(map(torch.UntypedStorage.nbytes, storages)):
            return
        for name, tensor, storage in zip(self._state.names, tensors, storages, strict=True):
            if not storage.nbytes() or not (tensor.device == self._device or tensor.is_pinned()):
                raise NotDirect(f"the trainer's {name} is neither on {self._device} nor in pinned memory")

    def _share(self, pointers: PointerTable, storages: list[torch.UntypedStorage]) -> IpcExport:
        """The work grows with allocations, of which Megatron makes few."""
        memory = shared_memory(self._device)
        starts = pointers.addresses
        sizes = pointers.sizes
        numbers = np.full(len(starts), -1, dtype=np.int64)
        offsets = np.zeros(len(starts), dtype=np.int64)
        blocks: list[Block] = []
        unseen = self._shareable.copy()
        for _ in range(_MOST_BLOCKS):
            if not unseen.any():
                break
            largest = np.argmax(sizes * unseen)
            unseen[largest] = False
            block = memory.find(int(starts[largest]))
            if block is None:
                continue
            inside = self._shareable & (starts >= block.address) & (starts + sizes <= block.address + block.nbytes)
            unseen &= ~inside
            if block.handle is not None:
                numbers[inside] = len(blocks)
                offsets[inside] = starts[inside] - block.address
                blocks.append(block)
        handles = [(block.handle or b"", block.nbytes) for block in blocks]
        command = CopyInPlace(handles, numbers.tobytes(), offsets.tobytes())
        return IpcExport(command, numbers >= 0, blocks, set(storages) if blocks else set())
