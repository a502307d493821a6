"""One rank's part in the syncs by delta: find what has changed, stage it, and check what the engine made of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from verl_sglang_fast.errors import NotDirect, name_some
from verl_sglang_fast.kernels.delta_format import CHECKSUM, HEADER_BYTES, record_bounds
from verl_sglang_fast.kernels.delta_writer import MOST_ROW_BYTES, strips_of
from verl_sglang_fast.kernels.table import SOURCE, TARGET, span_bytes
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory.estimates import packed_delta
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.report import gib
from verl_sglang_fast.options import PREFIX
from verl_sglang_fast.sender.deltas.last_sent import Found, LastSent, fetched_bytes
from verl_sglang_fast.sender.deltas.routes import Outbox, Routes, offsets_at
from verl_sglang_fast.sender.direct.copy_schedule import CopySchedule
from verl_sglang_fast.sender.sync import Setup, SyncReport
from verl_sglang_fast.transport.device import release_cached_memory, synchronize
from verl_sglang_fast.transport.exchange_group import ExchangeGroup
from verl_sglang_fast.transport.ipc import Block
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import DeltasInstalled, InstallDeltas
from verl_sglang_fast.transport.staging import Staging, State, index_bytes
from verl_sglang_fast.transport.waiting import Patience

HOST_SHARE = 1 / 6
"""Of a host's free memory, the most for the copies. Adam's moments, which may be yet to come, are four times theirs."""
_LONGEST_REST = 31
_POLL_S = 0.001


class _Packed(NamedTuple):
    found: Found
    headers: Outbox | None = None
    records: Outbox | None = None


class DeltaPath:
    """It lasts as long as its schedule. All but `is_committed` and `forget` are collectives."""

    def __init__(
        self,
        setup: Setup,
        peers: ExchangeGroup,
        link: Link,
        schedule: CopySchedule,
        memory: Block | None,
    ) -> None:
        """`memory` is a rollout rank's, for staging. It raises `NotDirect` on all ranks if there can be no deltas."""
        self._setup = setup
        self._group = group = setup.group
        self._schedule = schedule
        self._routes = Routes(group, peers, schedule)
        self._fetched = sum(fetched_bytes(schedule))
        self._staging: Staging | None = None
        self._check_host_has_room()
        with group.raise_on_all_ranks():
            if group.rank in setup.topology.rollout_ranks:
                self._install(link, memory)
        with group.raise_on_all_ranks():
            self._last_sent = LastSent(schedule, self._routes.sent.by_round, setup.device)
        peers.connect_hosts()
        self._in_step = False
        """The senders' copy is what the engines hold."""
        self._rest = self._last_rest = 0
        """The whole syncs to come before the next try."""
        self._report: SyncReport | None = None

    def forget(self) -> None:
        """Before any other sync."""
        self._in_step = False

    def remember(self) -> None:
        """After a whole sync. The trainer's weights must still be those that it sent."""
        if self._rest:
            self._rest -= 1
            return
        with self._schedule.ready_to_fetch(), self._group.raise_on_all_ranks():
            self._last_sent.renew()
        self._in_step = True

    def stage(self) -> bool:
        """It touches no engine. False if the sync must be a whole one."""
        if not self._in_step:
            return False
        self._in_step = False
        try:
            return self._stage()
        finally:
            release_cached_memory(self._setup.device)

    @property
    def is_committed(self) -> bool:
        return self._staging is None or self._staging.state >= State.COMMITTED

    def confirm(self, patience: Patience) -> SyncReport | None:
        """After the commits. None if some engine needs a whole sync."""
        group = self._group
        with group.raise_on_all_ranks() as declined:
            declined.value = not self.is_committed
        with group.raise_on_all_ranks() as differs:
            wrong = self._wrong_tensors(patience) if self.is_committed else []
            differs.value = bool(wrong)
        if differs.value:
            rank, names = next(pair for pair in enumerate(group.all_gather(wrong)) if pair[1])
            self._rest_longer()
            if group.rank == 0:
                logger.warning(
                    "sglang_fast: after a delta, %s lacks the trainer's values in one of %s, so a whole sync follows. "
                    "Samples since the last sync may have come from wrong weights.",
                    group.world.name_of(rank),
                    name_some(names),
                )
        if differs.value or declined.value:
            return None
        self._in_step = True
        self._last_rest = 0
        return self._report

    def _stage(self) -> bool:
        group = self._group
        routes = self._routes
        staging = self._staging
        with self._schedule.ready_to_fetch(), group.raise_on_all_ranks():
            if staging is not None:
                staging.set_state(State.EMPTY)
            packed = self._pack()
        fits, changed_words, words = zip(*group.all_gather(packed.found), strict=True)
        changed = sum(changed_words) / max(1, sum(words))
        if not all(fits):
            return self._give_up(changed, f"{group.world.name_of(fits.index(False))} has no room for its delta")
        assert packed.headers is not None and packed.records is not None

        nothing = packed.headers.data[:0]
        with group.raise_on_all_ranks():
            routes.carry(packed.headers, staging.header_bytes if staging else nothing, routes.cuts * HEADER_BYTES)
            cuts = routes.cuts
            if staging is not None:
                bounds = record_bounds(staging.delta.headers)
                staging.delta.starts.copy_(bounds[:-1])
                cuts = offsets_at(bounds, routes.cuts)
        records = staging.delta.records if staging else nothing
        needs = group.all_gather((int(cuts.max()), len(records), routes.strips))
        for rank, (needed, room, _) in enumerate(needs):
            if needed > room:
                lack = f"{group.world.name_of(rank)} would stage {gib(needed)} GiB, and has room for {gib(room)}"
                return self._give_up(changed, f"{lack}; {PREFIX}.staging_mb gives it more")

        with group.raise_on_all_ranks():
            routes.carry(packed.records, records, cuts)
            synchronize(self._setup.device)
        if staging is not None:
            staging.sums.zero_()
            staging.set_state(State.STAGED)
            synchronize(self._setup.device)
        nbytes = sum(needed + strips * HEADER_BYTES for needed, _, strips in needs)
        self._report = SyncReport("direct", nbytes, proved=False, speeds=self._schedule.speeds, changed=changed)
        return True

    def _pack(self) -> _Packed:
        routes = self._routes
        device = self._setup.device
        room = packed_delta(self._fetched, self._setup.options.bucket_bytes)
        try:
            headers = torch.empty((int(routes.sent.bounds[-1]), 2), dtype=torch.int32, device=device)
            records = torch.empty(room, dtype=torch.uint8, device=device)
            found = self._last_sent.find_delta(headers, records)
            if not found.fits:
                return _Packed(found)
            header_box = routes.fan_out(headers.view(torch.uint8).view(-1), routes.sent.bounds * HEADER_BYTES)
            record_box = routes.fan_out(records, offsets_at(record_bounds(headers), routes.sent.bounds))
            return _Packed(found, header_box, record_box)
        except torch.OutOfMemoryError:
            return _Packed(Found(False, 0, 0))

    def _give_up(self, changed: float, reason: str) -> bool:
        self._rest_longer()
        if self._group.rank == 0:
            said = "sglang_fast: %.1f%% of the weights have changed, so the next %d syncs are whole (%s)"
            logger.info(said, 100 * changed, self._rest + 1, reason)
        return False

    def _rest_longer(self) -> None:
        """To keep the copy and to compare with it would only slow down a job whose deltas never serve."""
        self._rest = self._last_rest = min(_LONGEST_REST, 2 * self._last_rest + 1)

    def _wrong_tensors(self, patience: Patience) -> list[str]:
        staging = self._staging
        if staging is None:
            return []
        patience.until(lambda: staging.state == State.CHECKED, "find its checksums", _POLL_S)
        routes = self._routes
        expected = staging.delta.headers[:, CHECKSUM] * routes.times_counted
        wrong = (staging.sums != expected).nonzero().view(-1).cpu().numpy()
        firsts, stops = strips_of(routes.rows)
        touched = np.searchsorted(wrong, stops) > np.searchsorted(wrong, firsts)
        return [self._schedule.targets[number] for number in np.unique(routes.rows[touched, TARGET])]

    def _check_host_has_room(self) -> None:
        group = self._group
        hosts = self._setup.topology.hosts
        fetched = group.all_gather(self._fetched)
        with group.raise_on_all_ranks():
            needed = sum(nbytes for nbytes, host in zip(fetched, hosts, strict=True) if host == hosts[group.rank])
            free = measure_host().free
            if self._fetched and needed > HOST_SHARE * free:
                raise NotDirect(
                    f"its host has {gib(free)} GiB free, and a copy of what it sends would take {gib(needed)}"
                )

    def _install(self, link: Link, memory: Block | None) -> None:
        routes = self._routes
        if memory is None or memory.nbytes <= index_bytes(routes.strips):
            raise NotDirect(f"it has no room to stage; {PREFIX}.staging_mb gives it some")
        if span_bytes(routes.rows, SOURCE).max(initial=0) > MOST_ROW_BYTES:
            raise NotDirect(f"{PREFIX}.bucket_mb is 2048 or more")
        self._staging = Staging(memory, routes.strips, self._setup.device)
        self._staging.index.zero_()
        synchronize(self._setup.device)
        assert memory.handle is not None
        tables = routes.rows.tobytes(), routes.multipliers.tobytes(), routes.post_ops
        installed = link.ask(InstallDeltas(memory.handle, memory.nbytes, routes.strips, *tables), DeltasInstalled)
        if installed.obstacle:
            raise NotDirect(installed.obstacle)
