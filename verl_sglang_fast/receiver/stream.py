"""The engine's side of `stream`: one iterator of tensors over all buckets."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from msgspec.structs import replace
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.moves import row_major
from verl_sglang_fast.receiver.loading import Load
from verl_sglang_fast.transport.channel import Channel
from verl_sglang_fast.transport.device import mark, release_cached_memory, synchronize
from verl_sglang_fast.transport.messages import Bucket, Chunk, Done, EndStream, Run

_TENSORS_BETWEEN_LOOKS = 8


def load_stream(load: Load, channel: Channel, slots: list[Tensor], device: torch.device) -> None:
    """Returns at `EndStream`, which the caller answers."""
    reader = _Reader(channel, slots, device)
    tensors = reader.tensors()
    load(tensors)
    left = next(tensors, None)
    if left is not None:
        raise SyncError(f"load_weights returned without reading {left[0]}")
    if not reader.finished:
        raise SyncError("load_weights swallowed an error in the stream of weights")
    synchronize(device)
    release_cached_memory(device)


def read_to_host(channel: Channel, slots: list[Tensor]) -> dict[str, Tensor]:
    """As `load_stream`, with one copy for each bucket. SGLang would make one for each tensor.

    PyTorch keeps pinned memory that has been freed, so later calls wait for no new pages.
    """
    return dict(_Reader(channel, slots, torch.device("cpu"), pins=slots[0].is_cuda).tensors())


class _Reader:
    """Loaders keep tensors past their bucket, so they are only ever given copies, never ring memory."""

    def __init__(self, channel: Channel, slots: list[Tensor], device: torch.device, pins: bool = False) -> None:
        self._empty = partial(torch.empty, device=device, pin_memory=pins)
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
        counts = [run.count for run in bucket.runs]
        if min(counts, default=0) < 1 or sum(counts) != len(bucket.names):
            raise SyncError("the trainer sent a bucket whose names do not match its tensors")
        # The loader's loop variable holds the last tensor while the next bucket is copied. With memory
        # of its own, that tensor does not keep a whole bucket alive.
        *runs, last = bucket.runs
        slot = self._slots[bucket.slot]
        split = (last.offset + (last.count - 1) * last.pitch) * dtype_named(last.dtype).itemsize
        tensors = _views(self._copy_of(slot[:split]), [*runs, replace(last, count=last.count - 1)])
        tensors += _views(self._copy_of(slot[split : bucket.nbytes]), [replace(last, offset=0, count=1)])
        copied = mark(self._device)
        rest = zip(bucket.names, tensors, strict=True)
        # Load rather than wait: the copy cannot run until the trainer's time slice on the GPU ends.
        while not copied.query() and (some := list(islice(rest, _TENSORS_BETWEEN_LOOKS))):
            yield from some
        copied.synchronize()
        self._channel.send(Done())
        yield from rest

    def _copy_of(self, part: Tensor) -> Tensor:
        return self._empty(len(part), dtype=torch.uint8).copy_(part)

    def _assemble(self, first: Chunk) -> Tensor:
        tensor = self._empty(first.spec.shape, dtype=dtype_named(first.spec.dtype))
        rest = tensor.view(-1).view(torch.uint8)
        chunk = first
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


def _views(memory: Tensor, runs: list[Run]) -> list[Tensor]:
    """The loader sets the pace of a stream, and `unbind` makes its tensors twice as fast as a loop would."""
    dtypes = {run.dtype for run in runs}
    typed = {dtype: memory.view(dtype_named(dtype)) for dtype in dtypes}
    tensors: list[Tensor] = []
    for run in runs:
        shape = (run.count, *run.shape)
        strides = (run.pitch, *row_major(run.shape))
        tensors += typed[run.dtype].as_strided(shape, strides, run.offset).unbind()
    return tensors
