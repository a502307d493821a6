"""One rank of the syncs to engines on GPUs of their own, which need not stop for them."""

from __future__ import annotations

from enum import Enum, auto

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.log import logger
from verl_sglang_fast.sender.deltas.path import DeltaPath
from verl_sglang_fast.sender.sender import Sender
from verl_sglang_fast.sender.sync import Sync, SyncReport
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport.device import has_room, synchronize_all_streams
from verl_sglang_fast.transport.ipc import Block
from verl_sglang_fast.transport.messages import BesideRequests


class Way(Enum):
    """How a sync must go on after `stage`."""

    DELTA = auto()
    """With `commit` for each replica, and then `confirm`."""
    WHOLE = auto()
    """With `sync_beside_requests`, or with `sync`."""
    IDLE = auto()
    """With `sync`, for which the engines must be idle: it may trace, prove or stream."""


class SenderApart(Sender):
    """After `sync` or `sync_beside_requests`, and once the engines generate again, call `remember`."""

    staging: Block | None = None
    """A rollout rank's memory for deltas. Set it before `prepare`."""
    _deltas: DeltaPath | None = None
    _why_whole = ""

    def stage(self) -> Way:
        """Send what has changed to the rollout ranks. It touches no engine."""
        direct = self._direct
        if direct is None or not direct.next_needs_no_proof(self._options):
            return Way.IDLE
        assert isinstance(self._trainer, Trainer)
        with self._readable(), self._group.raise_on_all_ranks():
            with self._group.raise_on_all_ranks() as changed:
                self._trainer.export()  # unread, as in verl's own sync: it makes FSDP2 shard its parameters again
                synchronize_all_streams(self._device)  # an optimizer's writes may still be queued
                changed.value = not direct.trainer_is_unchanged()
            if changed.value:
                return Way.IDLE
            return Way.DELTA if self._deltas is not None and self._deltas.stage() else Way.WHOLE

    def commit(self, flush_cache: bool) -> bool:
        """Not a collective. True on the rank that makes its engine's requests, if that engine took the delta."""
        assert self._deltas is not None
        return self._connector.commit(flush_cache) and self._deltas.is_committed

    def confirm(self) -> SyncReport | None:
        """None if an engine has declined the delta, or does not hold the trainer's weights. It then needs `sync`."""
        assert self._deltas is not None and self._direct is not None
        report = self._deltas.confirm(self._connector.patience)
        if report is not None:
            self._direct.count_delta()
        return report

    def sync_beside_requests(self) -> SyncReport | None:
        """A whole sync between two forward passes. None if that cannot be, and then nothing has been written."""
        direct = self._direct
        assert direct is not None
        self._forget()
        with self._open() as (sync, _):
            if sync.changed_model(direct.trainer_is_unchanged):
                return None
            receives = self._group.rank in self._topology.rollout_ranks
            if self._group.all_reduce_max(receives and not has_room(self._device, direct.schedule.receiving_bytes)):
                if self._group.rank == 0:
                    logger.info("sglang_fast: running requests restart, since a whole sync has no room beside them")
                return None
            sync.link.post(BesideRequests())
            return direct.replay(sync, None)

    def sync(self, weights: Weights, slept: bool = False, only_copies: bool = False) -> SyncReport:
        self._forget()
        return super().sync(weights, slept, only_copies)

    def remember(self) -> None:
        """Keep what the last sync sent, for the next one to compare with. The trainer must not have stepped since."""
        direct = self._direct
        if direct is None or self._deltas is None or not direct.next_needs_no_proof(self._options):
            return
        with self._readable(), self._group.raise_on_all_ranks():
            with self._group.raise_on_all_ranks() as changed:
                changed.value = not direct.trainer_is_unchanged()
            if not changed.value:
                self._deltas.remember()

    def _forget(self) -> None:
        if self._deltas is not None:
            self._deltas.forget()

    def _trace(self, sync: Sync) -> None:
        self._deltas = None
        super()._trace(sync)
        if self._direct is None:
            return
        try:
            self._deltas = DeltaPath(self._setup, self._peers, sync.link, self._direct.schedule, self.staging)
        except NotDirect as reason:
            self._why_whole = str(reason)
            if self._group.rank == 0:
                logger.info("sglang_fast: each sync sends whole weights (%s)", reason)

    def _fall_back(self, reason: NotDirect) -> None:
        self._deltas = None
        super()._fall_back(reason)

    def _summary(self, seconds: float) -> dict[str, str]:
        summary = super()._summary(seconds)
        if self._direct is not None:
            summary["later syncs"] = "send what has changed" if self._deltas else f"are whole ({self._why_whole})"
        for kind, gb_per_s in self._peers.host_speeds.items():
            summary[f"{kind} deltas"] = f"go through the hosts, at {gb_per_s:,.1f} GB/s a rank"
        return summary
