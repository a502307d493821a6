"""The figures of one step that go to verl's logger."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import ray
from ray.exceptions import RayActorError
from verl.workers.rollout.replica import RolloutMode

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.remote import run_in_worker
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.recovery.groups import count_restarts
from verl_sglang_fast.glue.verl09.rollout.adapter import Switch
from verl_sglang_fast.glue.verl09.rollout.workers import last_switch
from verl_sglang_fast.memory.job import GIB

if TYPE_CHECKING:
    from ray.actor import ActorHandle

_synced: list[object] = []
"""The replicas of the last standalone sync, until its metrics are logged."""
_slept: set[object] = set()
"""Those beside the trainer that have slept in this step, and so get a sync before its end."""


@runtime_checkable
class TimedReplica(Protocol):
    """One of ours."""

    workers: list[ActorHandle]
    rollout_mode: RolloutMode
    sleep_s: float
    server_handle: ActorHandle

    def is_away(self) -> bool: ...


def note_standalone_sync(replicas: Sequence[object]) -> None:
    _log_with_verls_records()
    _synced[:] = replicas


def note_sleep(replica: object) -> None:
    _log_with_verls_records()
    _slept.add(replica)


def take_step_metrics(replicas: Sequence[object], update_s: float | None = None) -> dict[str, float]:
    figures = step_metrics(replicas, update_s)
    _synced.clear()
    _slept.clear()
    return figures


@functools.cache
def _log_with_verls_records() -> None:
    """Only verl's default trainer asks for the metrics of a sync. All others, a recipe's too, log through this.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/trainer/ppo/ray_trainer.py#L1802
    """

    @seams.LOG_METRICS.wrap
    def add_ours(
        verls_log: Function, tracking: object, data: dict[str, Any], *args: object, **kwargs: object
    ) -> object:
        if _synced:
            data = {**data, **take_step_metrics(_synced)}
        elif _slept and "timing_s/step" in data:
            data = {**data, **take_step_metrics(list(_slept), data.get("timing_s/update_weights"))}
        return verls_log(tracking, data, *args, **kwargs)


def step_metrics(replicas: Sequence[object], update_s: float | None = None) -> dict[str, float]:
    """Times are those of the slowest rank. `update_s` is verl's own time for waking and syncing."""
    ours = [replica for replica in replicas if isinstance(replica, TimedReplica)]
    if not ours:
        return {}
    ours = [replica for replica in ours if not replica.is_away()] or ours
    workers = [worker for replica in ours for worker in replica.workers]
    switches: list[Switch] = ray.get([run_in_worker(worker, last_switch) for worker in workers])
    report = switches[0].report
    figures = {
        "sleep_s": max(replica.sleep_s for replica in ours),
        "wake_s": max(switch.wake_s for switch in switches),
        "sync_s": max(switch.sync_s for switch in switches),
        "path": PATHS_BY_CODE.index(report.path if report else "stock"),
        "restarts": count_restarts(),
    }
    if ours[0].rollout_mode == RolloutMode.STANDALONE:
        pauses = [replica.server_handle.take_longest_pause.remote() for replica in ours]
        figures["pause_s"] = max(map(_pause_in, pauses))
        figures["delta"] = int(report is not None and report.changed is not None)
    if report:
        figures.update(bytes=report.nbytes, proved=int(report.proved))
        if report.changed is not None:
            figures["changed"] = report.changed
        figures["proof_s"] = max(switch.report.proof_s for switch in switches if switch.report)
        for kind, speed in report.speeds.items():
            figures[f"{kind}_gb_per_s"] = speed.gb_per_s
    offloads = [switch.offload for switch in switches if switch.offload]
    if offloads:
        figures["offload_s"] = max(each.before_update_s + each.in_update_s for each in offloads)
        figures["least_free_gib"] = min(each.least_free for each in offloads) / GIB
        if update_s is not None:
            figures["switch_s"] = figures["sleep_s"] + max(each.before_update_s for each in offloads) + update_s
    return {f"{ROLLOUT_NAME}/{name}": value for name, value in figures.items()}


def _pause_in(answer: ray.ObjectRef) -> float:
    try:
        return float(ray.get(answer))
    except RayActorError:
        return 0.0
