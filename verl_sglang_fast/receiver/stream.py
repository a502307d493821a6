"""The engine's side of `stream`: one `load_weights` call over all buckets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.moves import row_major
from verl_sglang_fast.transport.channel import Channel
from verl_sglang_fast.transport.device import mark, release_cached_memory, synchronize
from verl_sglang_fast.transport.messages import Bucket, Chunk, Done, EndStream, Run


def load_stream(model: Any, channel: Channel, slots: list[Tensor], device: torch.device) -> None:
    """Returns at `EndStream`, which the caller answers.

    Loaders join tensors only within one call, and drop a lone half silently, so there must be just one.
    """
    reader = _Reader(channel, slots, device)
    tensors = reader.tensors()
    with torch.no_grad():
        model.load_weights(tensors)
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
        slot, final = self._slots[bucket.slot], bucket.runs[-1]
        # The loader's loop variable holds the last tensor while the next bucket is copied. With memory
        # of its own, that tensor does not keep a whole bucket alive.
        last = Run([final.names.pop()], final.shape, final.dtype, 0, final.step)
        split = bucket.nbytes - last.step
        most, rest = slot[:split].clone(), slot[split : bucket.nbytes].clone()
        # Waiting for the copy here would stall the loader until the trainer's time slice ends.
        copied, holding = mark(self._device), True
        for run in bucket.runs:
            if holding and copied.query():
                self._channel.send(Done())
                holding = False
            yield from _views(most, run)
        if holding:
            copied.synchronize()
            self._channel.send(Done())
        yield from _views(rest, last)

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


def _views(memory: Tensor, run: Run) -> Iterator[tuple[str, Tensor]]:
    flat = memory.view(dtype_named(run.dtype))
    strides = (run.step // flat.itemsize, *row_major(run.shape))
    stacked = flat.as_strided((len(run.names), *run.shape), strides, run.offset // flat.itemsize)
    return zip(run.names, stacked.unbind(), strict=True)
