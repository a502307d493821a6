"""The engine's side of `stream`: one iterator of tensors over all buckets."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.moves import row_major
from verl_sglang_fast.receiver.loading import Load
from verl_sglang_fast.transport.channel import Channel
from verl_sglang_fast.transport.device import mark, release_cached_memory, synchronize
from verl_sglang_fast.transport.messages import Bucket, Chunk, Done, EndStream

_TENSORS_BETWEEN_LOOKS = 8


def load_stream(load: Load, channel: Channel, slots: list[Tensor], device: torch.device) -> None:
    """Returns at `EndStream`, which the caller answers."""
    reader = _Reader(channel, slots, device)
    tensors = reader.tensors()
    with torch.no_grad():
        load(tensors)
    if (left := next(tensors, None)) is not None:
        raise SyncError(f"load_weights returned without reading {left[0]}")
    if not reader.finished:
        raise SyncError("load_weights swallowed an error in the stream of weights")
    synchronize(device)
    release_cached_memory(device)


class _Reader:
    """Loaders keep tensors past their bucket, so they are only ever given copies, never ring memory."""

    def __init__(self, channel: Channel, slots: list[Tensor], device: torch.device) -> None:
        self._channel = channel
        self._slots = slots
        self._device = device
        self.finished = False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        while not isinstance(message := self._channel.receive(), EndStream):
            if isinstance(message, Bucket):
                yield from self._unpack(message)
            elif isinstance(message, Chunk):
                yield message.spec.name, self._assemble(message)
            else:
                raise SyncError(f"the trainer sent {type(message).__name__} in the middle of a stream")
        self.finished = True

    def _unpack(self, bucket: Bucket) -> Iterator[tuple[str, Tensor]]:
        # The loader's loop variable holds the last tensor while the next bucket is copied. With memory
        # of its own, that tensor does not keep a whole bucket alive.
        slot, split = self._slots[bucket.slot], bucket.offsets[-1] * dtype_named(bucket.dtypes[-1]).itemsize
        tensors = _views(slot[:split].clone(), bucket.shapes[:-1], bucket.dtypes, bucket.offsets)
        tensors += _views(slot[split : bucket.nbytes].clone(), bucket.shapes[-1:], bucket.dtypes[-1:], [0])
        copied, rest = mark(self._device), zip(bucket.names, tensors, strict=True)
        # Load rather than wait: the copy cannot run until the trainer's time slice on the GPU ends.
        while not copied.query() and (some := list(islice(rest, _TENSORS_BETWEEN_LOOKS))):
            yield from some
        copied.synchronize()
        self._channel.send(Done())
        yield from rest

    def _assemble(self, first: Chunk) -> Tensor:
        tensor = torch.empty(first.spec.shape, dtype=dtype_named(first.spec.dtype), device=self._device)
        rest, chunk = tensor.view(-1).view(torch.uint8), first
        while True:
            rest[: chunk.nbytes].copy_(self._slots[chunk.slot][: chunk.nbytes])
            synchronize(self._device)
            self._channel.send(Done())
            rest = rest[chunk.nbytes :]
            if not len(rest):
                return tensor
            following = self._channel.receive()
            if not isinstance(following, Chunk) or following.spec != first.spec:
                raise SyncError(f"the trainer broke off in the middle of {first.spec.name}")
            chunk = following


def _views(memory: Tensor, shapes: list[tuple[int, ...]], dtypes: list[str], offsets: list[int]) -> list[Tensor]:
    """One for each shape. The loader sets the pace of a stream, so this adds no Python loop to its work."""
    typed = {dtype: memory.view(dtype_named(dtype)) for dtype in set(dtypes)}
    return list(map(Tensor.as_strided, map(typed.__getitem__, dtypes), shapes, map(row_major, shapes), offsets))
