"""Separate tensors, packed into one buffer so that they travel as one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from verl_sglang_fast.kernels.pointers import set_data
from verl_sglang_fast.offload.allocation import allocate
from verl_sglang_fast.offload.mirror import Mirror
from verl_sglang_fast.offload.pinned import PinnedMemory
from verl_sglang_fast.schedule.rounds import aligned
from verl_sglang_fast.transport.async_copies import AsyncCopies
from verl_sglang_fast.transport.device import release_cached_memory

_ALIGNMENT = 512
"""That of PyTorch's allocator. Some kernels choose their order of summation by alignment."""


class _Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        """As a copy by `Tensor.to` would have it."""
        return cls(tensor.dtype, tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride())


class _Pack:
    """A place for each tensor, on the host and on the device."""

    def __init__(
        self, tensors: list[Tensor], reserved: PinnedMemory | None, device: torch.device, copies: AsyncCopies
    ) -> None:
        self.forms = list(map(_Form.of, tensors))
        *self._offsets, nbytes = _bounds(tensors)
        self.mirror = Mirror(torch.empty(0, device=device).untyped_storage(), nbytes, copies)
        memory = reserved if reserved and reserved.nbytes == nbytes else PinnedMemory(nbytes, device)
        self.mirror.host = memory.tensor(torch.uint8)
        self.on_host = [
            memory.tensor(form.dtype, offset, tensor.numel()).as_strided(form.shape, form.strides)
            for tensor, form, offset in zip(tensors, self.forms, self._offsets, strict=True)
        ]
        self.on_device: list[Tensor] = []

    def start_fetch(self) -> None:
        self.mirror.start_fetch()
        if not self.on_device:  # only now has the storage its size
            self.on_device = _views(self.mirror.storage, self.forms, self._offsets)

    def can_take(self, tensors: list[Tensor]) -> bool:
        """Not if a tensor lies in the place of another, which would overwrite it."""
        places = {view.data_ptr(): number for number, view in enumerate(self.on_host)}
        in_order = all(places.get(tensor.data_ptr(), number) == number for number, tensor in enumerate(tensors))
        return in_order and self.forms == list(map(_Form.of, tensors))


class PackedTensors:
    """A `Offloadable`. Offloaded, each tensor is a host tensor, as under verl's own offload, which checkpoints rely on.

    An optimizer makes its state at its first step, and replaces it when it loads a checkpoint. So each transfer finds
    the tensors anew, and packs any that are not in their places.
    """

    def __init__(self, find: Callable[[], Iterable[Tensor]], device: torch.device, copies: AsyncCopies) -> None:
        self._find = find
        self._device = device
        self._copies = copies
        self._pack: _Pack | None = None
        self._reserved: PinnedMemory | None = None
        self._leaving: list[Tensor] = []

    @property
    def device_bytes(self) -> int:
        if self._pack is not None:
            return self._pack.mirror.device_bytes
        return sum(tensor.nbytes for tensor in self._tensors() if tensor.device == self._device)

    def reserve(self, sizes: Iterable[int]) -> None:
        """Start to pin the memory for tensors of these bytes, which do not exist yet."""
        nbytes = sum(aligned(size, _ALIGNMENT) for size in sizes)
        if nbytes and self._pack is None and self._reserved is None:
            self._reserved = PinnedMemory(nbytes, self._device)

    def start_fetch(self) -> None:
        tensors = self._tensors()
        self._leaving = []
        if self._pack is None and all(tensor.device == self._device for tensor in tensors):
            return
        if self._pack is None or not _lie_at(tensors, self._pack.on_device):
            self._put_on_host(tensors)
        if self._pack is not None:
            self._pack.start_fetch()
            set_data(tensors, self._pack.on_device)

    def start_offload(self) -> None:
        tensors = self._tensors()
        if self._pack is not None and _lie_at(tensors, self._pack.on_device):
            self._pack.mirror.start_offload()
            self._leaving = tensors
        else:
            self._put_on_host(tensors)

    def finish(self) -> None:
        if self._pack is not None:
            self._pack.mirror.finish()
            if self._leaving:
                set_data(self._leaving, self._pack.on_host)
        self._leaving = []

    def mark_changed(self) -> None:
        if self._pack is not None:
            self._pack.mirror.mark_changed()

    def notice_writes(self) -> None:
        if self._pack is not None:
            self._pack.mirror.notice_writes()

    def release_host(self) -> None:
        self.finish()
        self._pack = self._reserved = None  # the tensors keep the device's buffer alive

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._find() if tensor.numel()]

    def _put_on_host(self, tensors: list[Tensor]) -> None:
        """From wherever each one is, and at once."""
        self.finish()
        if not tensors:
            self._pack = None
            return
        if self._pack is not None and _lie_at(tensors, self._pack.on_host):
            return
        if self._pack is None or not self._pack.can_take(tensors):
            self._pack = _Pack(tensors, self._reserved, self._device, self._copies)
            self._reserved = None
        for tensor, place in zip(tensors, self._pack.on_host, strict=True):
            if tensor.data_ptr() != place.data_ptr():
                place.copy_(tensor.detach())
        set_data(tensors, self._pack.on_host)
        self._pack.mirror.storage.resize_(0)


def pack_on_device(tensors: list[Tensor], device: torch.device) -> None:
    """For a moment they take twice their memory."""
    *offsets, nbytes = _bounds(tensors)
    storage = torch.empty(0, device=device).untyped_storage()
    allocate(storage, nbytes)
    places = _views(storage, list(map(_Form.of, tensors)), offsets)
    set_data(tensors, [place.copy_(tensor.detach()) for tensor, place in zip(tensors, places, strict=True)])
    release_cached_memory(device)


def _bounds(tensors: list[Tensor]) -> Iterable[int]:
    return accumulate((aligned(tensor.nbytes, _ALIGNMENT) for tensor in tensors), initial=0)


def _views(storage: torch.UntypedStorage, forms: list[_Form], offsets: list[int]) -> list[Tensor]:
    return [
        torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset // dtype.itemsize, shape, strides)
        for (dtype, shape, strides), offset in zip(forms, offsets, strict=True)
    ]


def _lie_at(tensors: list[Tensor], places: list[Tensor]) -> bool:
    return bool(places) and list(map(Tensor.data_ptr, tensors)) == list(map(Tensor.data_ptr, places))
