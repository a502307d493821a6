"""All trainer ranks, and the ways in which they talk to each other."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from verl_sglang_fast.errors import NotDirect, SyncError, describe
from verl_sglang_fast.transport.deadline import Progress, collectives_within
from verl_sglang_fast.transport.exchange_group import exchange_group
from verl_sglang_fast.transport.roll_call import RollCall

T = TypeVar("T")

_PATIENCE_S = 30
"""How long a failed rank waits to tell the others, who may be blocked in a collective that it has left."""
_SPIN_S = 0.1


class Team:
    """Every method is a collective over the default process group."""

    def __init__(self, timeout_s: float) -> None:
        """A rank may wait that long for its engine, and must then still have time to tell the others."""
        self._timeout = timedelta(seconds=1.5 * timeout_s)
        self._patience = timedelta(seconds=min(_PATIENCE_S, timeout_s))
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        # Verdicts have a group of their own, so that an early one is never matched with another collective.
        self._talk, self._verdicts = (
            dist.new_group(backend="gloo", timeout=self._timeout) if self.size > 1 else None for _ in range(2)
        )
        self._bulk: dist.ProcessGroup | None = None
        self._agreed: BaseException | None = None
        self._roll = RollCall(self.rank, self.size) if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        return self._gather(value, self._talk)

    def most(self, value: int) -> int:
        return self._reduce(value, dist.ReduceOp.MAX)

    def total(self, value: int) -> int:
        return self._reduce(value, dist.ReduceOp.SUM)

    def trade(self, outgoing: list[bytes]) -> list[bytes]:
        """Send `outgoing[r]` to rank r, and return what each rank sent here."""
        if self.size == 1:
            return outgoing
        sent = torch.tensor([len(data) for data in outgoing])
        expected = torch.empty_like(sent)
        dist.all_to_all_single(expected, sent, group=self._talk)
        payload = torch.frombuffer(bytearray(b"".join([*outgoing, b"\0"])), dtype=torch.uint8)[:-1]  # may be empty
        incoming = torch.empty(int(expected.sum()), dtype=torch.uint8)
        dist.all_to_all_single(incoming, payload, expected.tolist(), sent.tolist(), group=self._talk)
        return [part.numpy().tobytes() for part in incoming.split(expected.tolist())]

    def broadcast_each(self, data: bytes) -> list[bytes]:
        """Like `gather`, which would pad every rank's bytes to the longest."""
        told = []
        for rank, size in enumerate(self.gather(len(data))):
            if size and self.size > 1:
                buffer = bytearray(data if rank == self.rank else size)
                dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), rank, group=self._talk)
                told.append(bytes(buffer))
            else:
                told.append(data if size else b"")
        return told

    def open_exchange(self, device: torch.device) -> None:
        """Call it before `exchange`."""
        if self.size > 1:
            self._bulk = exchange_group(device)

    def exchange(self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]) -> Any:
        """Start one round of weights, on the device's own back end, after the work queued so far.

        Work that is queued after `complete` sees what arrived.
        """
        incoming, outgoing = incoming[: sum(received)], outgoing[: sum(sent)]
        if self.size == 1:
            incoming.copy_(outgoing)
            return None
        return dist.all_to_all_single(incoming, outgoing, received, sent, group=self._bulk, async_op=True)

    def complete(self, exchange: Any, device: torch.device) -> None:
        if exchange is None:
            return
        # NCCL's timed wait looks only once a millisecond, which is as long as a round over NVLink takes.
        until = time.monotonic() + _SPIN_S * (device.type == "cuda")
        while time.monotonic() < until and not exchange.is_completed():
            pass
        exchange.wait(self._timeout)

    def hurrying_others(self) -> AbstractContextManager[Progress]:
        """Within the block, the trainer's own process groups wait no longer than ours."""
        return collectives_within(self._timeout)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, with the rank and the cause.

        The error is `NotDirect` if that is all that was raised, and `SyncError` otherwise.
        """
        with self._roll.present() if self._roll else nullcontext():
            try:
                yield
            except Exception as error:
                if error is self._agreed:
                    raise
                self._agree(error)
            else:
                self._agree(None)

    def _agree(self, error: Exception | None) -> None:
        mine = None if error is None else (isinstance(error, NotDirect), describe(error))
        if self._roll:
            anyone, fatal = torch.tensor([int(mine is not None)]), mine is not None and not mine[0]
            if mine:
                self._roll.report(mine[1])
            try:
                dist.all_reduce(anyone, group=self._verdicts, async_op=True).wait(
                    self._patience if fatal else self._timeout
                )
            except RuntimeError as lost:
                if not mine:
                    self._roll.report(f"lost contact with another trainer rank: {lost}")
                self._agreed = SyncError(self._roll.culprit())
                raise self._agreed from error or lost
            if mine:
                self._roll.report(None)
            if not anyone:
                return
        elif mine is None:
            return
        reports = [(*report, rank) for rank, report in enumerate(self._gather(mine, self._verdicts)) if report]
        harmless, cause, rank = min(reports, key=lambda report: (report[0], report[2]))
        self._agreed = (NotDirect if harmless else SyncError)(f"rank {rank}: {cause}")
        raise self._agreed from error

    def _gather(self, value: T, group: Any) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=group)
        return values

    def _reduce(self, value: int, op: Any) -> int:
        if self.size == 1:
            return value
        reduced = torch.tensor([value])
        dist.all_reduce(reduced, op, group=self._talk)
        return int(reduced)
