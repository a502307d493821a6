"""The replicas that get their syncs together: which take part in the next, and what follows if one is lost in it."""

from __future__ import annotations

import asyncio
import copy
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import ray

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import EngineLost
from verl_sglang_fast.glue.verl.remote import run_in_worker
from verl_sglang_fast.glue.verl09.recovery import limits
from verl_sglang_fast.glue.verl09.recovery.keeper import Keeper, Start
from verl_sglang_fast.glue.verl09.recovery.threads import raise_if_ending, repeat
from verl_sglang_fast.glue.verl09.recovery.trainer_calls import follow_trainer_calls, trainer_calls
from verl_sglang_fast.glue.verl09.recovery.workers import WorkerWatch, find_dead
from verl_sglang_fast.glue.verl09.rollout.workers import adapter_of, last_switch, rollout_worker
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from verl.checkpoint_engine.base import CheckpointEngineManager

    from verl_sglang_fast.glue.verl09.recovery.replica import LastingReplica
    from verl_sglang_fast.glue.verl09.rollout.adapter import ReplicaInfo
    from verl_sglang_fast.glue.verl09.rollout.replica import FastReplica

SyncOnce = Callable[["CheckpointEngineManager"], Awaitable[object]]
"""Given a manager, it syncs that manager's replicas."""

_POLL_S = 0.05
_TRAINER_WAITS_S = 10.0
"""A trainer that has had no call for so long is waiting for samples, and is not on its way to a sync."""
_groups: weakref.WeakKeyDictionary[CheckpointEngineManager, Group] = weakref.WeakKeyDictionary()


def group_of(manager: CheckpointEngineManager) -> Group:
    if manager not in _groups:
        kind = BesideTrainer if manager.backend == "naive" else Apart
        _groups[manager] = kind(manager)
    return _groups[manager]


def keeper_of(replica: LastingReplica) -> tuple[Group, Keeper] | None:
    """None before its first sync, and in a process that does not sync it."""
    for group in _groups.values():
        if replica in group.keepers:
            return group, group.keepers[replica]
    return None


def dead_worker() -> str | None:
    """After an error, which a surviving rank may have raised first."""
    workers: dict[str, ActorHandle] = {}
    for group in _groups.values():
        workers.update(group.workers_by_name())
    return find_dead(workers)


def count_restarts() -> int:
    starts = [keeper.start for group in _groups.values() for keeper in group.keepers.values()]
    return sum(start.number + start.has_ended for start in starts)


class Group:
    def __init__(self, manager: CheckpointEngineManager) -> None:
        self.keepers: dict[FastReplica, Keeper] = {}
        self._manager = weakref.ref(manager)
        self._trainers: list[ActorHandle] = manager.actor_wg.workers
        self._members: list[Keeper] = []
        self._sync: SyncOnce | None = None
        self._version: int | None = None
        self._calls_at_sync = 0
        self._is_ahead = False
        """The engines have weights that the trainer may have stepped since `_version`."""
        follow_trainer_calls()
        repeat("workers", self._manager, WorkerWatch(self.workers_by_name).look)
        repeat("syncs", self._manager, self._sync_if_none_is_left)

    async def update(self, version: int | None, sync: SyncOnce) -> object:
        """Sync all replicas that are up, and let the new ones generate."""
        manager = self._manager()
        assert manager is not None
        with trainer_calls.lock:
            new = [replica for replica in manager.replicas if replica not in self.keepers]
            await asyncio.gather(*(run_in_worker(worker, _outlive_engines) for each in new for worker in each.workers))
            self.keepers = self.keepers | {replica: Keeper(replica, self._manager) for replica in new}
            self._members = [self.keepers[replica] for replica in manager.replicas]
            self._sync = sync
            if version not in (None, self._version):
                self._version = version
                self._is_ahead = False
            result, synced = await self._sync_survivors(manager, sync)
            self._calls_at_sync = trainer_calls.count
            await asyncio.gather(*(self._open(keeper, start) for keeper, start in synced.items() if not start.is_open))
            return result

    def before_sleep(self) -> None:
        """Before any of its replicas sleeps."""

    def after_sleep(self, keeper: Keeper) -> None:
        """Before the trainer takes that replica's GPUs."""

    async def _sync_survivors(
        self, manager: CheckpointEngineManager, sync: SyncOnce
    ) -> tuple[object, dict[Keeper, Start]]:
        raise NotImplementedError

    async def _sync_at_once(self, sync: SyncOnce) -> None:
        raise NotImplementedError

    def _may_sync_at_once(self) -> bool:
        raise NotImplementedError

    async def _open(self, keeper: Keeper, start: Start) -> None:
        if keeper.has_crashed:
            switch = await run_in_worker(keeper.replica.workers[0], last_switch)
            limits.refuse_nan_weights(keeper.name, switch.report.nan_weights if switch.report else ())
        await keeper.open(start, self._version, self._is_ahead)

    def _up(self) -> dict[Keeper, Start]:
        starts = {keeper: keeper.start for keeper in self._members}
        return {keeper: start for keeper, start in starts.items() if start.is_up}

    def _all_wait_for_weights(self) -> bool:
        return len(self._up()) == len(self._members) > 0 and not any(each.is_serving for each in self._members)

    def _sync_if_none_is_left(self) -> None:
        """The driver is then waiting for samples, so the next sync would never come."""
        if trainer_calls.idle_s() and self._all_wait_for_weights():
            with trainer_calls.lock:
                is_due = trainer_calls.idle_s() and self._all_wait_for_weights() and self._may_sync_at_once()
                if is_due and self._sync is not None:
                    asyncio.run(self._sync_at_once(self._sync))

    def workers_by_name(self) -> dict[str, ActorHandle]:
        return {f"trainer rank {rank}": worker for rank, worker in enumerate(self._trainers)}


class BesideTrainer(Group):
    """All trainer ranks take part in each sync, also those whose engine is away."""

    _told: dict[Keeper, Start] | None = None
    """The engines that the workers know of."""
    has_the_gpus = False

    def before_sleep(self) -> None:
        """A new engine must be traced first, or it would not know which of its tensors it may drop."""
        with trainer_calls.lock:
            if not self.has_the_gpus:  # another replica has come here first
                return
            self._take_the_gpus()
            while not all(start.is_joined for start in self._up().values()):
                self._tell_workers(traces=True)
                self._take_the_gpus()

    def after_sleep(self, keeper: Keeper) -> None:
        _wait_until(lambda: keeper.is_settled)

    @asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        """Within the block the trainer has the GPUs. A sync then wakes the engines."""
        assert self._sync is not None
        running = [keeper.replica for keeper in self._members if keeper.is_serving and not keeper.is_paused]
        await asyncio.gather(*(replica.abort_all_requests() for replica in running))
        await asyncio.gather(*(keeper.replica.sleep() for keeper in self._members))
        yield
        await self.update(self._version, self._sync)
        await asyncio.gather(*(replica.resume_generation() for replica in running))

    async def _sync_survivors(
        self, manager: CheckpointEngineManager, sync: SyncOnce
    ) -> tuple[object, dict[Keeper, Start]]:
        if self._told is None:
            self._told = {keeper: keeper.start for keeper in self._members}
        while True:
            self._take_the_gpus()
            if self._told != self._up():
                self._tell_workers(traces=False)
            result = await sync(manager)
            if not self._blame(await run_in_worker(self._trainers[0], _loss)):
                break
        self.has_the_gpus = True
        for keeper in self._members:
            keeper.allow_start(True)
        return result, self._told

    def _may_sync_at_once(self) -> bool:
        others = [group for group in _groups.values() if isinstance(group, Apart)]
        return self.has_the_gpus and not others

    async def _sync_at_once(self, sync: SyncOnce) -> None:
        """The trainer has not stepped since the last sync, as the engines have had its GPUs."""
        async with self.asleep():
            pass

    def _take_the_gpus(self) -> None:
        self.has_the_gpus = False
        for keeper in self._members:
            keeper.allow_start(False)
        _wait_until(self._all_are_settled)

    def _all_are_settled(self) -> bool:
        return all(keeper.is_settled for keeper in self._members)

    def _tell_workers(self, traces: bool) -> None:
        self._told = told = self._up()
        calls = []
        for keeper in self._members:
            infos = told[keeper].infos if keeper in told else None
            for number, worker in enumerate(keeper.replica.workers):
                calls.append(run_in_worker(worker, _change_engine, infos and infos[number], bool(told), traces))
        if not self._blame(ray.get(calls)[0]):
            for start in told.values():
                start.is_joined = True

    def _blame(self, lost: EngineLost | None) -> bool:
        if lost is not None:
            _blame(lost, self._told or {}, self._trainers)
        return lost is not None


class Apart(Group):
    """Our checkpoint engine forms a group with the replicas that are up.

    verl's back ends cannot change their group, so the workers of a lost engine stay in it and drop what they get.
    """

    async def _sync_survivors(
        self, manager: CheckpointEngineManager, sync: SyncOnce
    ) -> tuple[object, dict[Keeper, Start]]:
        while True:
            _wait_until(self._can_sync)
            up = self._up()
            if not up:
                continue
            for keeper, start in up.items():
                if not start.is_joined and start.infos:
                    await keeper.replica.join(start.infos)
                    start.is_joined = True
            taking_part = copy.copy(manager)
            if manager.backend == ROLLOUT_NAME:
                taking_part.replicas = [keeper.replica for keeper in up]
            try:
                return await sync(taking_part), up
            except EngineLost as error:
                rollout_ranks = [worker for replica in taking_part.replicas for worker in replica.workers]
                _blame(getattr(error, "cause", error), up, [*self._trainers, *rollout_ranks])

    def _can_sync(self) -> bool:
        return any(each.is_serving for each in self._members) or self._all_wait_for_weights()

    def _may_sync_at_once(self) -> bool:
        return trainer_calls.count == self._calls_at_sync or trainer_calls.idle_s() > _TRAINER_WAITS_S

    async def _sync_at_once(self, sync: SyncOnce) -> None:
        if trainer_calls.count != self._calls_at_sync:
            self._is_ahead = True
            logger.info(
                "sglang_fast: no replica is left, and the trainer has worked since version %s. Until the next sync, "
                "samples come from its present weights, and span that version and the next.",
                self._version,
            )
        paused = [keeper for keeper in self._members if keeper.is_paused]
        async with AsyncExitStack() as stack:
            for group in list(_groups.values()):
                if isinstance(group, BesideTrainer) and group.has_the_gpus:  # as in a validation
                    await stack.enter_async_context(group.asleep())
            await self.update(self._version, sync)
        await asyncio.gather(*(keeper.replica.abort_all_requests() for keeper in paused))

    def workers_by_name(self) -> dict[str, ActorHandle]:
        found = super().workers_by_name()
        for keeper in self._members:
            for rank, worker in enumerate(keeper.replica.workers):
                found[f"verl's worker {rank} of {keeper.name}"] = worker
        return found


def _wait_until(is_done: Callable[[], bool]) -> None:
    while not is_done():
        raise_if_ending()
        time.sleep(_POLL_S)


def _blame(lost: EngineLost, starts: dict[Keeper, Start], ranks: list[ActorHandle]) -> None:
    if lost.rank is not None:
        for keeper, start in starts.items():
            if ranks[lost.rank]._actor_id in [worker._actor_id for worker in keeper.replica.workers]:
                keeper.fail(start, f"it was lost in a sync ({lost})")
                return
    raise lost


def _outlive_engines(actor: object) -> None:
    adapter_of(actor).outlives_engines = True


def _change_engine(actor: object, info: ReplicaInfo | None, any_is_up: bool, traces: bool) -> EngineLost | None:
    worker = rollout_worker(actor)
    # Under a LoRA adapter, verl sends the other weights only once.
    worker.base_sync_done = "dummy" not in worker.config.rollout.load_format
    worker.rollout.change_engine(info, any_is_up, traces)
    return _loss(actor)


def _loss(actor: object) -> EngineLost | None:
    return adapter_of(actor).loss
