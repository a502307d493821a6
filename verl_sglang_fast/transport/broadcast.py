"""Messages and bytes from the first trainer rank to every rank of a rollout on other GPUs."""

from __future__ import annotations

import msgspec
import torch
from torch import Tensor

from verl_sglang_fast.transport.communicator import Communicator, open_communicator, transfer
from verl_sglang_fast.transport.gloo import Group
from verl_sglang_fast.transport.messages import Message
from verl_sglang_fast.transport.rank_group import RankGroup, broadcast_bytes
from verl_sglang_fast.transport.world import JoinedWorld

_CHANNELS = 8


def open_broadcast(group: RankGroup, device: torch.device) -> Broadcast | None:
    """A collective over the whole group. The trainer's other ranks have no part in a broadcast, and get None."""
    world = group.world
    assert isinstance(world, JoinedWorld)
    byte = torch.zeros(1, dtype=torch.uint8, device=device)
    members = [0, *world.rollout_ranks]
    weights = open_communicator(group, members, device, lambda opened: opened.start_broadcast(byte), _CHANNELS)
    with group.raise_on_all_ranks():
        if weights is None:
            return None
        return Broadcast(world.header_group(group.timeout), weights, group.timeout.total_seconds())


class Broadcast:
    """Each method but `close` is a collective over those ranks."""

    def __init__(self, control: Group, weights: Communicator, timeout_s: float) -> None:
        self._control = control
        self._weights = weights
        self._timeout_s = timeout_s

    def close(self) -> None:
        self._weights.close()

    def announce(self, message: Message) -> None:
        broadcast_bytes(self._control, msgspec.msgpack.encode(message))

    def listen(self) -> Message:
        message: Message = msgspec.msgpack.decode(broadcast_bytes(self._control, b""), type=Message)
        return message

    def carry(self, data: Tensor) -> None:
        """When it returns, every rank's `data` holds the first rank's."""
        if data.numel():
            with transfer([self._weights], self._timeout_s):
                self._weights.start_broadcast(data)
