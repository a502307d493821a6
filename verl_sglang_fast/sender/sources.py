"""The trainer's own tensors that `direct` reads, and where they are at this sync."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.state import ModelState, geometry
from verl_sglang_fast.transport.copier import Places
from verl_sglang_fast.transport.messages import CopyInPlace
from verl_sglang_fast.transport.shared_memory import shared_memory

_MOST_BLOCKS = 32
"""Opening an IPC handle takes about as long as copying a gigabyte, so smaller blocks beyond these use the ring."""


@dataclass
class Loan:
    """The part of the sources that the engine can read where it lies."""

    command: CopyInPlace
    lent: NDArray[np.bool_]


class Sources:
    def __init__(self, state: ModelState, device: torch.device) -> None:
        self._state = state
        self._device = device
        self._as_learnt = geometry(state.tensors())
        self._sizes = [_span(tensor) for tensor in state.tensors()]
        self._addresses: list[int] | None = None
        self.places = Places([], [], device)

    def unchanged(self) -> bool:
        """Whether shapes, strides and dtypes are as planned. A bf16 router bias turns fp32 at the first forward."""
        return geometry(self._state.tensors()) == self._as_learnt

    def locate(self) -> None:
        """Refresh `places`. Offloading gives Megatron's buffers new addresses at each step."""
        tensors = self._state.tensors()
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self._addresses:
            return
        for name, tensor in zip(self._state.names, tensors, strict=True):
            if tensor.device != self._device or tensor.untyped_storage().nbytes() == 0:
                raise NotDirect(f"the trainer's {name} is not on {self._device} during the sync")
        self._addresses = addresses
        self.places = Places(addresses, self._sizes, self._device)

    def lend(self, wanted: NDArray[np.bool_]) -> Loan:
        """Find IPC handles for the wanted sources. The work grows with allocations, of which Megatron makes few."""
        memory = shared_memory(self._device)
        starts, sizes = self.places.addresses, self.places.sizes
        numbers, offsets = np.full(len(starts), -1, dtype=np.int64), np.zeros(len(starts), dtype=np.int64)
        blocks: list[tuple[bytes, int]] = []
        unseen = wanted.copy()
        for _ in range(_MOST_BLOCKS):
            if not unseen.any():
                break
            largest = np.argmax(sizes * unseen)
            unseen[largest] = False
            block = memory.find(int(starts[largest]))
            if block is None:
                continue
            unseen &= (starts < block.address) | (starts >= block.address + block.nbytes)
            if block.handle is not None:
                inside = wanted & (starts >= block.address) & (starts + sizes <= block.address + block.nbytes)
                numbers[inside], offsets[inside] = len(blocks), starts[inside] - block.address
                blocks.append((block.handle, block.nbytes))
        return Loan(CopyInPlace(blocks, numbers.tobytes(), offsets.tobytes()), numbers >= 0)


def _span(tensor: Tensor) -> int:
    last = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
