"""The trainer's side of `stream`: pack the export into ring slots while the engine loads earlier ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.layout.moves import row_major
from verl_sglang_fast.transport.device import synchronize
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Bucket, Chunk, EndStream, Run, StartStream
from verl_sglang_fast.transport.ring import open_ring

_ALIGNMENT = 256
"""Loaders get tensors that are aligned like fresh ones, which their vectorised kernels need to be fast."""


class Slots(Protocol):
    """A `Ring`, or what stands for one."""

    slots: list[Tensor]

    @property
    def broken(self) -> bool: ...

    def acquire(self) -> int: ...

    def submit(self, slot: int, command: Bucket | Chunk) -> None: ...


SendStream = Callable[[Link, Weights, int, torch.device], tuple[list[Spec], int]]


def send_stream(link: Link, weights: Weights, bucket_bytes: int, device: torch.device) -> tuple[list[Spec], int]:
    """Returns what was sent, and its size in bytes."""
    with open_ring(link, bucket_bytes, device) as ring:
        link.post(StartStream())
        sent = pack_export(weights, ring, device)
        link.post(EndStream())
    return sent


@torch.no_grad()
def pack_export(weights: Weights, ring: Slots | None, device: torch.device) -> tuple[list[Spec], int]:
    """It reads to the end even if the tensors go nowhere: other ranks wait in the export's collectives."""
    manifest = []
    nbytes = 0
    packer = None if ring is None else _Packer(ring, device)
    for name, tensor in weights:
        if isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        manifest.append(Spec.of(name, tensor))
        nbytes += tensor.nbytes
        if packer is not None:
            packer.add(manifest[-1], tensor)
        del tensor  # or it would stay in memory while the next one is made
    if packer is not None:
        packer.flush()
    return manifest, nbytes


class _Packer:
    """Copies each tensor at once, because a generator may reuse the memory for its next one."""

    def __init__(self, ring: Slots, device: torch.device) -> None:
        self._ring = ring
        self._device = device
        self._capacity = len(ring.slots[0])
        self._bucket: Bucket | None = None
        self._typed: dict[torch.dtype, Tensor] = {}

    def add(self, spec: Spec, tensor: Tensor) -> None:
        if self._ring.broken:
            return
        nbytes = tensor.nbytes
        dtype = tensor.dtype
        if self._bucket is not None and self._bucket.nbytes + nbytes > self._capacity:
            self.flush()
        if nbytes > self._capacity:
            self._send_in_chunks(spec, tensor)
            return
        if self._bucket is None:
            self._bucket = Bucket(self._ring.acquire())
            self._typed = {}
        bucket = self._bucket
        if dtype not in self._typed:
            self._typed[dtype] = self._ring.slots[bucket.slot].view(dtype)
        offset = (bucket.slot * self._capacity + bucket.nbytes) // dtype.itemsize  # from the start of the ring
        self._typed[dtype].as_strided(spec.shape, row_major(spec.shape), offset).copy_(tensor)
        bucket.names.append(spec.name)
        runs = bucket.runs
        pitch = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if runs and runs[-1].shape == spec.shape and runs[-1].dtype == spec.dtype:
            runs[-1].count += 1
        else:
            runs.append(Run(spec.shape, spec.dtype, bucket.nbytes // dtype.itemsize, pitch // dtype.itemsize, 1))
        bucket.nbytes += pitch

    def flush(self) -> None:
        if self._bucket is not None:
            synchronize(self._device)
            self._ring.submit(self._bucket.slot, self._bucket)
            self._bucket = None

    def _send_in_chunks(self, spec: Spec, tensor: Tensor) -> None:
        for part in tensor.detach().contiguous().view(-1).view(torch.uint8).split(self._capacity):
            slot = self._ring.acquire()
            self._ring.slots[slot][: len(part)].copy_(part)
            synchronize(self._device)
            self._ring.submit(slot, Chunk(slot, len(part), spec))
