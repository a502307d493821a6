"""`stream` to engines on GPUs of their own: the first trainer rank packs the buckets, and broadcasts them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from msgspec.structs import replace
from torch import Tensor

from verl_sglang_fast.errors import SyncError, describe
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.sender.direct.exchange import scratch
from verl_sglang_fast.sender.stream import pack_export
from verl_sglang_fast.transport.broadcast import Broadcast, open_broadcast
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Bucket, Chunk, EndStream, Failure, StartStream
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.ring import open_ring


class StreamApart:
    """Making one and calling it are collectives. It stands for `send_stream`."""

    def __init__(self, group: RankGroup, device: torch.device) -> None:
        self._receives = group.rank in group.world.rollout_ranks
        self._broadcast = open_broadcast(group, device)

    def close(self) -> None:
        if self._broadcast is not None:
            self._broadcast.close()

    def __call__(self, link: Link, weights: Weights, bucket_bytes: int, device: torch.device) -> tuple[list[Spec], int]:
        """Only the trainer ranks know what was sent."""
        if self._broadcast is None:
            return pack_export(weights, None, device)
        if self._receives:
            _pass_to_engine(self._broadcast, link, bucket_bytes, device)
            return [], 0
        with scratch([bucket_bytes], device) as (slot,), _Outbox(self._broadcast, slot).open() as outbox:
            return pack_export(weights, outbox, device)


class _Outbox:
    """`Slots` of which there is one, and whose contents go to all rollout ranks."""

    broken = False

    def __init__(self, broadcast: Broadcast, slot: Tensor) -> None:
        self.slots = [slot]
        self._broadcast = broadcast
        self._between_buckets = True

    @contextmanager
    def open(self) -> Iterator[_Outbox]:
        try:
            yield self
        except Exception as error:
            if self._between_buckets:  # the rollout ranks are listening, and need not wait for their deadline
                with suppress(RuntimeError):
                    self._broadcast.announce(Failure(describe(error)))
            raise
        self._broadcast.announce(EndStream())

    def acquire(self) -> int:
        return 0

    def submit(self, slot: int, command: Bucket | Chunk) -> None:
        self._between_buckets = False
        self._broadcast.announce(command)
        self._broadcast.carry(self.slots[slot][: command.nbytes])
        self._between_buckets = True


def _pass_to_engine(broadcast: Broadcast, link: Link, bucket_bytes: int, device: torch.device) -> None:
    """It listens to the end even if the engine has failed, because the broadcast needs every rollout rank."""
    with open_ring(link, bucket_bytes, device) as ring:
        link.post(StartStream())
        while isinstance(command := broadcast.listen(), Bucket | Chunk):
            slot = ring.acquire()
            broadcast.carry(ring.slots[slot][: command.nbytes])
            ring.submit(slot, replace(command, slot=slot))
        if isinstance(command, Failure):
            raise SyncError(f"the trainer failed: {command.reason}")
        link.post(command)
