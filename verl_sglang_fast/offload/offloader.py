"""Carry out the budget's plan for all models of one trainer rank."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch

from verl_sglang_fast.log import logger
from verl_sglang_fast.memory.estimates import MARGIN
from verl_sglang_fast.memory.job import KEEPING_ORDER, SCORING_ORDER, OffloadPlan, TrainerPart
from verl_sglang_fast.memory.report import gib, name_parts
from verl_sglang_fast.offload.meter import Meter, Peak
from verl_sglang_fast.offload.store import ModelStore, Overlaps
from verl_sglang_fast.transport.rank_group import RankGroup

CHECKED_STEPS = 3


class OffloadTimes(NamedTuple):
    """The seconds for which offloading kept the GPU waiting in one step."""

    before_update_s: float
    in_update_s: float
    """Between waking the engine's weights and waking its KV cache."""
    least_free: int
    """Bytes of GPU memory, in the whole run so far."""


class Offloader:
    """Every trainer rank makes one, and calls its methods in the same order."""

    def __init__(self, stores: Mapping[str, ModelStore], plan: OffloadPlan, meter: Meter) -> None:
        """`stores` has the models that we offload, by role. The engine's KV cache must already have its size."""
        self._stores = stores
        self._meter = meter
        self._kept = [part for part in KEEPING_ORDER if part in plan.kept]
        self._margin = int(MARGIN * meter.total)
        self._syncs = 0
        self._step_began = self._update_began = meter.waited_s
        self.last_step: OffloadTimes | None = None
        self._prefetches = plan.prefetch
        self._late = plan.late
        for role, store in stores.items():
            store.keep(part.kind for part in self._kept if part.role == role)
            store.reserve_host()
        self._set_overlaps(prefetch=False)

    @property
    def is_leaving(self) -> bool:
        """If so, the device was idle when that began, and has done nothing since but read the optimizer's state."""
        return any(store.is_leaving for store in self._stores.values())

    def after_sleep(self, fetch_actor: bool = True) -> None:
        """Parameters overlap only from here to the sync. A trainer may also score while the engine has the memory."""
        self._set_overlaps(self._prefetches)
        actor = self._stores.get("actor")
        if actor and fetch_actor and self._prefetches:  # they come in while verl hands out the batch
            with suppress(torch.OutOfMemoryError):  # SGLang answers for rank 0, and this rank may not be asleep yet
                actor.prefetch()
            actor.notice_writes()

    def before_sync(self, group: RankGroup, to_sync: int, to_generate: int) -> None:
        """Make room for the engine, which will take that many more bytes than now in the sync, and afterwards."""
        self._update_began = self._meter.waited_s
        checking = bool(self._kept) and self._syncs <= CHECKED_STEPS  # the first sync is before the first step
        with self._meter.waiting():
            for role, store in self._stores.items():
                store.offload_overdue()
                if role != "actor" or checking or self._meter.free() < to_sync + self._margin:
                    store.finish()
            if checking:
                with group.raise_on_all_ranks():
                    self._check_peaks(group, to_generate)
        self._set_overlaps(prefetch=False)
        self._syncs += 1

    def after_sync(self) -> None:
        with self._meter.waiting():
            for store in self._stores.values():
                store.finish()

    def end_update(self) -> None:
        """Once the engine is awake."""
        self._meter.free()
        now = self._meter.waited_s
        self.last_step = OffloadTimes(
            self._update_began - self._step_began, now - self._update_began, self._meter.least_free
        )
        self._step_began = now

    def _set_overlaps(self, prefetch: bool) -> None:
        following = dict(pairwise(role for role in SCORING_ORDER if role in self._stores))
        for role, store in self._stores.items():
            overlaps = Overlaps(leaves_late=role in self._late)
            if prefetch:
                next_to_score = self._stores.get(following.get(role, ""))
                overlaps = replace(overlaps, lingers=role != "ref", next_to_score=next_to_score)
            store.set_overlaps(overlaps)

    def _check_peaks(self, group: RankGroup, to_generate: int) -> None:
        spare = self._meter.free() - to_generate
        peak = self._meter.take_peak()
        sizes = {part: self._device_bytes(part) for part in self._kept}
        mine = parts_to_offload(sizes, spare, peak, self._margin)
        found = group.all_gather((mine, min(spare, peak.free if peak else spare)))
        leaving = [part for part in self._kept if any(part in parts for parts, _ in found)]
        if not leaving:
            return
        for part in leaving:
            self._kept.remove(part)
            if part.role in self._stores:
                self._stores[part.role].stop_keeping(part.kind)
        self._prefetches = False  # the budget had counted on memory that is not there
        self._late = frozenset()
        if group.rank == 0:
            least, rank = min((free, rank) for rank, (_, free) in enumerate(found))
            logger.warning(
                "sglang_fast: offload=auto now also offloads %s. By the measured peaks, rank %d would have %s GiB of "
                "GPU memory to spare, and the margin is %s GiB.",
                *(name_parts(leaving), rank, gib(least), gib(self._margin)),
            )

    def _device_bytes(self, part: TrainerPart) -> int:
        store = self._stores.get(part.role)
        return store.device_bytes(part.kind) if store else 0


def parts_to_offload(kept: Mapping[TrainerPart, int], spare: int, peak: Peak | None, margin: int) -> list[TrainerPart]:
    """The last of `kept` go first, until generation's `spare` bytes and the trainer's peak both leave the margin."""
    leaving = []
    at_peak, peak_role = peak or (margin, None)
    for part, nbytes in reversed(list(kept.items())):
        lowers_peak = part.role != peak_role  # a model's own pass needs all of it
        if nbytes and (spare < margin or (at_peak < margin and lowers_peak)):
            leaving.append(part)
            spare += nbytes
            if lowers_peak:
                at_peak += nbytes
    return leaving
