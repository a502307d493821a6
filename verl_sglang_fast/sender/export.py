"""Trace the trainer's export. It needs no engine, so the first trace is made while that starts."""

from __future__ import annotations

from contextlib import suppress

import torch

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.trace.dry_runs import ExportTrace, trace_export
from verl_sglang_fast.transport.device import release_cached_memory
from verl_sglang_fast.transport.rank_group import RankGroup


class ExportTracer:
    """All its methods are collectives."""

    def __init__(self, trainer: Trainer | NotDirect, group: RankGroup, device: torch.device) -> None:
        """In place of a trainer that cannot be traced, pass the reason."""
        self._trainer = trainer
        self.group = group
        self._device = device
        self._ahead: ExportTrace | None = None

    def trace_ahead(self) -> None:
        """For the next `trace`, which also meets any obstacle again, and reports it."""
        if isinstance(self._trainer, Trainer):
            with suppress(NotDirect), self._trainer.store.readable():
                _, self._ahead = self.trace()
            release_cached_memory(self._device)

    def trace(self) -> tuple[Trainer, ExportTrace]:
        """The trainer's parameters must be readable."""
        trainer = self._trainer
        ahead = self._ahead
        self._ahead = None
        with self.group.raise_on_all_ranks() as is_stale:
            if isinstance(trainer, NotDirect):
                raise trainer
            is_stale.value = ahead is None or not ahead.watch.unchanged()
        if ahead is not None and not is_stale.value:
            return trainer, ahead
        with self.group.raise_on_all_ranks(), self.group.bounding_collectives(self._device) as progress:
            return trainer, trace_export(trainer.models, trainer.export, progress.of)
