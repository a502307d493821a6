"""The budget of a job's engines on GPUs of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from verl_sglang_fast.cli.plan.capacity import capacity_of
from verl_sglang_fast.cli.plan.question import Budgeted, Traffic
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.autotune.tuner import Change, Measure, Tuner, as_overrides
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl.division import indivisible
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.path import standalone_job
from verl_sglang_fast.glue.verl.server_arguments import server_arguments
from verl_sglang_fast.glue.verl.spec import NO_ENGINE, JobSpec, Origin
from verl_sglang_fast.memory.budget import Budget
from verl_sglang_fast.memory.inputs import GpuSnapshot
from verl_sglang_fast.memory.remedies import smallest_change
from verl_sglang_fast.options import PREFIX

_MOST_DOUBLINGS = 5


def parse_trainers_side(config: DictConfig) -> JobSpec:
    """The job as the trainer's GPUs see it, with the checkpoint engine that a launch would choose."""
    job = parse_job(config)
    if not job.rollout.own_nodes:
        return job
    assert job.trainer is not None
    mode = job.mode if job.trainer.shares_gpus else NO_ENGINE
    return replace(job, rollout=standalone_job(job)[0].rollout, mode=mode, origin=Origin(config, parse_trainers_side))


def budget_standalone(
    job: JobSpec, fields: Mapping[str, Any], card: int, measure: Measure, traffic: Traffic
) -> Budgeted:
    """`card` is the bytes of one GPU. All replicas are alike, so one stands for them."""
    origin = job.origin
    assert origin is not None

    def budget_of(changed: JobSpec) -> Budget:
        spec, _ = standalone_job(changed)
        hosts = (str(rank // spec.rollout.own_gpus_per_node) for rank in range(spec.rollout.engine_size))
        return Tuner(spec, [GpuSnapshot(host, card) for host in hosts], fields, measure).budget()

    def fits(changes: list[Change]) -> bool:
        changed = origin.changed({key: value for change in changes for key, value in change.items()})
        try:
            return not indivisible(changed, fields) and not budget_of(changed).shortfall
        except ConfigError:  # SGLang cannot split the model that way
            return False

    budget = budget_of(job)
    changes = smallest_change(_changes(job), fits) if budget.shortfall else None
    gpus = job.rollout.own_nodes * job.rollout.own_gpus_per_node
    capacity = capacity_of(job, budget, fields, gpus, measure(server_arguments(job, fields)), budget_of)
    return Budgeted(budget, as_overrides(changes, origin) if changes else None, traffic, capacity)


def _changes(job: JobSpec) -> list[Change]:
    """From cheap to dear."""
    rollout = job.rollout
    changes: list[Change] = [{f"{ROLLOUT}.gpu_memory_utilization": "auto"}, {f"{PREFIX}.bucket_mb": "auto"}]
    # The experimental entry points copy their own count of nodes over the rollout's.
    nodes_key = "rollout.nnodes" if job.origin and job.origin.has("rollout.nnodes") else f"{ROLLOUT}.nnodes"
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        size = rollout.engine_size << doublings
        changes.append({f"{ROLLOUT}.tensor_model_parallel_size": rollout.tp << doublings})
        if rollout.ep > 1:  # verl ties it to the engine's size
            changes[-1][f"{ROLLOUT}.expert_parallel_size"] = size
        nodes = -(-size // rollout.own_gpus_per_node)
        if nodes > rollout.own_nodes:
            changes[-1] |= dict.fromkeys((nodes_key, f"{ROLLOUT}.nnodes"), nodes)
    return changes
