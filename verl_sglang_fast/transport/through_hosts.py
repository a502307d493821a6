"""Carry a GPU's bytes over gloo, by way of host memory.

NCCL's kernel runs for as long as a transfer lasts, and a GPU runs one process's kernels at a time. So an engine in
another process would lose a share of that time. Copies to and from the host take none of it.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from verl_sglang_fast.transport.device import synchronize
from verl_sglang_fast.transport.gloo import GlooCommunicator, Group
from verl_sglang_fast.transport.nccl import Run

_BYTES_AT_ONCE = 32 << 20
_LEAST_PIECE = 1 << 20


class HostCommunicator(GlooCommunicator):
    """All the work is done in `wait`, with one piece for each peer at a time."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._piece = max(_LEAST_PIECE, _BYTES_AT_ONCE // group.size())  # both ends must cut alike
        self._transfers: list[tuple[Tensor, list[Run], Tensor, list[Run]]] = []

    def start(self, outgoing: Tensor, sends: Iterable[Run], incoming: Tensor, receives: Iterable[Run]) -> None:
        self._transfers.append((outgoing, list(sends), incoming, list(receives)))

    def wait(self, deadline: float) -> None:
        while self._transfers:
            self._carry(*self._transfers.pop(0), deadline)

    def close(self) -> None:
        self._transfers = []
        super().close()

    def _carry(
        self, outgoing: Tensor, sends: list[Run], incoming: Tensor, receives: list[Run], deadline: float
    ) -> None:
        outbox = torch.empty(len(sends) * self._piece, dtype=torch.uint8, device="cpu", pin_memory=outgoing.is_cuda)
        inbox = torch.empty(len(receives) * self._piece, dtype=torch.uint8, device="cpu", pin_memory=incoming.is_cuda)
        longest = max((nbytes for _, _, nbytes in sends + receives), default=0)
        for done in range(0, longest, self._piece):
            leaving = self._pieces(outgoing, sends, done)
            arriving = self._pieces(incoming, receives, done)
            for (_, offset, nbytes), piece in leaving.items():
                outbox[offset : offset + nbytes].copy_(piece, non_blocking=True)
            synchronize(outgoing.device)  # which also frees the inbox
            super().start(outbox, leaving, inbox, arriving)
            super().wait(deadline)
            for (_, offset, nbytes), piece in arriving.items():
                piece.copy_(inbox[offset : offset + nbytes], non_blocking=True)
        synchronize(incoming.device)

    def _pieces(self, buffer: Tensor, runs: list[Run], done: int) -> dict[Run, Tensor]:
        """The next of each run that has one, by its place on the host."""
        pieces = {}
        for number, (peer, offset, nbytes) in enumerate(runs):
            piece = buffer[offset : offset + nbytes][done : done + self._piece]
            if len(piece):
                pieces[peer, number * self._piece, len(piece)] = piece
        return pieces
