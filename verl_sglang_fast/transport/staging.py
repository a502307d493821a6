"""The memory in which a delta waits for its commit. The rollout rank owns it, and the engine keeps it mapped."""

from __future__ import annotations

from enum import IntEnum

import torch

from verl_sglang_fast.kernels.delta_format import HEADER_BYTES
from verl_sglang_fast.kernels.delta_writer import Delta
from verl_sglang_fast.kernels.pointers import bytes_at
from verl_sglang_fast.schedule.rounds import aligned
from verl_sglang_fast.transport.ipc import Block


class State(IntEnum):
    """The rollout rank sets the first two, and the engine the others."""

    EMPTY = 0
    STAGED = 1
    """Every rank of every replica has the whole delta."""
    COMMITTED = 2
    CHECKED = 3
    """`sums` is complete."""


class Staging:
    """One process's views of it."""

    def __init__(self, block: Block, strips: int, device: torch.device) -> None:
        memory = bytes_at(block.address, block.nbytes, device)
        sizes = _index_sizes(strips)
        self.index = memory[: sum(sizes)]
        """All but the records."""
        state, self.header_bytes, starts, sums = self.index.split(sizes)
        self._state = state.view(torch.int32)[:1]
        self.sums = sums.view(torch.int32)[:strips]
        """The checksums of what the engine holds."""
        headers = self.header_bytes.view(torch.int32).view(-1, 2)[:strips]
        self.delta = Delta(headers, starts.view(torch.int64)[:strips], memory[sum(sizes) :])

    @property
    def state(self) -> State:
        return State(int(self._state))

    def set_state(self, state: State) -> None:
        """Behind the current stream's work so far."""
        self._state.fill_(state)


def index_bytes(strips: int) -> int:
    return sum(_index_sizes(strips))


def _index_sizes(strips: int) -> list[int]:
    return [aligned(nbytes) for nbytes in (4, HEADER_BYTES * strips, 8 * strips, 4 * strips)]
