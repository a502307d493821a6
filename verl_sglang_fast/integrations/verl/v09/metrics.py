"""The figures of one step that go to verl's logger."""

from __future__ import annotations

import ray
from verl.workers.rollout.replica import RolloutMode

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.integrations.verl.remote import run_in_worker
from verl_sglang_fast.integrations.verl.v09.adapter import FastServerAdapter, Switch
from verl_sglang_fast.integrations.verl.v09.replica import FastReplica
from verl_sglang_fast.integrations.verl.v09.workers import rollout_worker
from verl_sglang_fast.memory.job import GIB


def step_metrics(replicas: list[object], update_s: float | None = None) -> dict[str, float]:
    """Times are those of the slowest rank. `update_s` is verl's own time for waking and syncing."""
    ours = [replica for replica in replicas if isinstance(replica, FastReplica)]
    if not ours:
        return {}
    workers = [worker for replica in ours for worker in replica.workers]
    switches: list[Switch] = ray.get([run_in_worker(worker, _last_switch) for worker in workers])
    report = switches[0].report
    figures = {
        "sleep_s": max(replica.sleep_s for replica in ours),
        "wake_s": max(switch.wake_s for switch in switches),
        "sync_s": max(switch.sync_s for switch in switches),
        "path": PATHS_BY_CODE.index(report.path if report else "stock"),
    }
    if ours[0].rollout_mode == RolloutMode.STANDALONE:
        figures["pause_s"] = max(replica.pause_s for replica in ours)
    if report:
        figures.update(bytes=report.nbytes, proved=int(report.proved))
        figures["proof_s"] = max(switch.report.proof_s for switch in switches if switch.report)
        for kind, speed in report.speeds.items():
            figures[f"{kind}_gb_per_s"] = speed.gb_per_s
    moves = [switch.moves for switch in switches if switch.moves]
    if moves:
        figures["offload_s"] = max(each.before_update_s + each.in_update_s for each in moves)
        figures["least_free_gib"] = min(each.least_free for each in moves) / GIB
        if update_s is not None:
            figures["switch_s"] = figures["sleep_s"] + max(each.before_update_s for each in moves) + update_s
    return {f"{ROLLOUT_NAME}/{name}": value for name, value in figures.items()}


def _last_switch(actor: object) -> Switch:
    adapter: FastServerAdapter = getattr(actor, "server_adapter", None) or rollout_worker(actor).rollout
    return adapter.last_switch()
