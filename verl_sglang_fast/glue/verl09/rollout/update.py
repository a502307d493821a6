"""The driver's part in a sync to engines on GPUs of their own: stage, commit, confirm.

verl's manager aborts every request before it calls a checkpoint engine, and its trainers make that manager themselves.
See https://github.com/verl-project/verl/blob/v0.9.1/verl/checkpoint_engine/base.py
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar, cast, runtime_checkable
from weakref import WeakKeyDictionary

from verl.utils.ray_utils import auto_await

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.seam import Function, argument_of
from verl_sglang_fast.glue.verl.stack import is_available
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.recovery.groups import group_of
from verl_sglang_fast.glue.verl09.rollout.metrics import note_standalone_sync
from verl_sglang_fast.sender.apart import Way

if TYPE_CHECKING:
    from ray import ActorID
    from ray.actor import ActorHandle
    from verl.checkpoint_engine.base import CheckpointEngineManager
    from verl.single_controller.ray import RayWorkerGroup

T = TypeVar("T")

_members: WeakKeyDictionary[RayWorkerGroup, list[tuple[ActorID, int]]] = WeakKeyDictionary()
"""For a trainer's worker group, the engines with which it has formed its group."""


@runtime_checkable
class ReplicaApart(Protocol):
    """One of ours."""

    workers: list[ActorHandle]
    is_asleep: bool
    continues_requests: bool
    joins: int
    """How often a new engine has taken the place of a lost one."""

    async def stop_for_weights(self, version: int | None) -> None: ...

    async def go_on(self, version: int | None, has_new_weights: bool) -> None: ...


def take_over_updates() -> None:
    """Once, in each process that holds a replica of ours."""
    if not (seams.UPDATE_REPLICAS.exists and seams.BUILD_GROUP.exists):
        return  # the check of the seams refuses a job that needs them
    seams.BUILD_GROUP.wrap(_keep_our_group)
    verls_update = seams.UPDATE_REPLICAS.get()
    restarts_replicas = is_available(seams.RESTARTS)

    async def update_weights(manager: CheckpointEngineManager, *args: object, **kwargs: object) -> object:
        if not (manager.replicas and all(isinstance(each, ReplicaApart) for each in manager.replicas)):
            return await verls_update(manager, *args, **kwargs)
        version = argument_of("global_steps", verls_update, (manager, *args), kwargs)

        async def sync(manager: CheckpointEngineManager) -> object:
            if manager.backend != ROLLOUT_NAME:
                return await verls_update(manager, *args, **kwargs)
            if _members.get(manager.actor_wg) == _engines(manager) and await update_beside_requests(manager, version):
                note_standalone_sync(manager.replicas)
                return {}
            metrics = await verls_update(manager, *args, **kwargs)
            for replica in manager.replicas:
                replica.is_asleep = False
            await _on_all_ranks(manager, "remember")
            return metrics

        if restarts_replicas:
            return await group_of(manager).update(version, sync)
        return await sync(manager)

    seams.UPDATE_REPLICAS.set(auto_await(update_weights))  # not `wrap`: `auto_await` looks at its caller's frame


async def update_beside_requests(manager: CheckpointEngineManager, version: int | None) -> bool:
    """False if the engines must stand still for this sync, as under verl."""
    replicas: list[ReplicaApart] = manager.replicas
    if any(each.is_asleep for each in replicas):
        return False
    way = await _on_all_ranks(manager, "stage", version)
    if way is Way.DELTA:
        await _all_of(_commit(replica, version) for replica in replicas)
        return bool(await _on_all_ranks(manager, "confirm"))
    if way is Way.IDLE or not all(each.continues_requests for each in replicas):
        return False
    await asyncio.gather(*(replica.stop_for_weights(version) for replica in replicas))
    written = bool(await _on_all_ranks(manager, "sync_beside_requests"))
    await asyncio.gather(*(replica.go_on(version, written) for replica in replicas))
    if written:
        await _on_all_ranks(manager, "remember")
    return written


async def _commit(replica: ReplicaApart, version: int | None) -> None:
    """No replica waits for another."""
    await replica.stop_for_weights(version)
    flush_cache = not replica.continues_requests
    calls = (worker.execute_checkpoint_engine.remote("commit", flush_cache) for worker in replica.workers)
    await replica.go_on(version, any(await asyncio.gather(*calls)))


async def _on_all_ranks(manager: CheckpointEngineManager, method: str, *args: object) -> object:
    """Call a collective method of `FastCheckpointEngine`, on whose result all ranks agree."""
    ranks = manager.actor_wg.world_size
    calls = manager.actor_wg.execute_checkpoint_engine(*([each] * ranks for each in (method, *args)))
    calls += [worker.execute_checkpoint_engine.remote(method, *args) for worker in _workers(manager)]
    return (await asyncio.gather(*calls))[0]


def _keep_our_group(verls_build: Function, manager: CheckpointEngineManager, *args: object, **kwargs: object) -> None:
    """verl builds the group at every sync. For us that would mean to trace, plan and prove again."""
    if any(isinstance(replica, ReplicaApart) for replica in manager.replicas):
        note_standalone_sync(manager.replicas)
    if manager.backend != ROLLOUT_NAME:
        verls_build(manager, *args, **kwargs)
        return
    members = _engines(manager)
    if _members.pop(manager.actor_wg, None) != members:
        verls_build(manager, *args, **kwargs)
    _members[manager.actor_wg] = members


def _workers(manager: CheckpointEngineManager) -> list[ActorHandle]:
    return [worker for replica in manager.replicas for worker in replica.workers]


def _engines(manager: CheckpointEngineManager) -> list[tuple[ActorID, int]]:
    return [(replica.workers[0]._actor_id, replica.joins) for replica in manager.replicas]


async def _all_of(calls: Iterable[Awaitable[T]]) -> list[T]:
    """If one raises, the others first end, since another sync may follow."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast("list[T]", results)
