"""Trace, schedule and check full-size models for their real rank counts, with no cluster. It is run as a module."""

from __future__ import annotations

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from verl_sglang_fast.cli.bench import scale_steps as steps
from verl_sglang_fast.cli.bench.model_config import write_config
from verl_sglang_fast.cli.bench.results import Cost, ScaleJob, ScaleResults, say
from verl_sglang_fast.layout.trace import Spec
from verl_sglang_fast.portable.meta_trainer import Layout
from verl_sglang_fast.portable.published_models import PUBLISHED

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    ranks: int
    layout: Layout
    engine_size: int
    replicas: tuple[int, ...] = (1,)
    """Multiples of `ranks` at which the cost of planning is measured."""


_FIRST, _LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
JOBS = {
    "Moonlight-16B": Job(8, Layout(tp=2, pp=2, ep=2, etp=2, transformer={_LAST: 13}), 4),
    "Qwen3-30B-A3B": Job(8, Layout(tp=4, ep=8), 4),
    "DeepSeek-V3": Job(256, Layout(pp=16, ep=16, transformer={_FIRST: 4, _LAST: 1}), 16, replicas=(1, 4, 10)),
}


@dataclass(frozen=True)
class TracedJob:
    manifest: list[Spec]
    export_cost: Cost
    held: list[bytes]
    watched: list[int]
    """One sender of each pipeline stage."""
    pointers: list[steps.Receivers]


def trace_job(name: str, job: Job, folder: Path) -> TracedJob:
    write_config(name, PUBLISHED[name], folder)
    per_stage = job.ranks // job.layout.pp

    say(f"{name}: tracing {job.ranks} trainer ranks")
    # A real rank's dry run passes over all stages' tensors, as this one's does.
    whole = partial(steps.trace_trainer_rank, folder, replace(job.layout, pp=1, transformer={}), per_stage)
    ((manifest, _, export_cost),) = _each(whole, [0])
    trace = partial(steps.trace_trainer_rank, folder, job.layout, job.ranks)
    held = [data for _, data, _ in _each(trace, range(job.ranks))]

    say(f"{name}: scheduling and checking {job.ranks} engine ranks")
    watched = list(range(0, job.ranks, per_stage))
    pointers = _each(
        partial(steps.plan_receivers, folder, manifest, held, job.engine_size, watched), range(job.engine_size)
    )
    return TracedJob(manifest, export_cost, held, watched, pointers)


def traffic(pointers: list[steps.Receivers]) -> tuple[list[int], Counter[int]]:
    """The bytes that each rank receives, and that each sends."""
    pulled = [senders for place in pointers for senders in place.pulled.values()]
    return [sum(senders.values()) for senders in pulled], sum(map(Counter, pulled), Counter())


def count_job_rounds(pointers: list[steps.Receivers]) -> int:
    received, sent = traffic(pointers)
    return -(-max(*received, *sent.values()) // steps.ROUND_BYTES)


def plan_job(name: str, job: Job, folder: Path) -> ScaleJob:
    traced = trace_job(name, job, folder)
    held, watched, pointers = traced.held, traced.watched, traced.pointers
    received, sent = traffic(pointers)

    say(f"{name}: cutting rounds")
    rounds = count_job_rounds(pointers)
    requests = {
        sender: {rank: data for place in pointers for rank, data in place.requests.get(sender, {}).items()}
        for sender in watched
    }

    def schedule(replicas: int, senders: list[int]) -> list[tuple[list[int], Cost]]:
        one = partial(steps.schedule_one_rank, held, job.layout.pp, replicas, pointers[0].wanted, rounds=rounds)
        return _each(one, [requests[sender] for sender in senders])

    busiest = max(watched, key=sent.__getitem__)
    return ScaleJob(
        ranks=job.ranks,
        kept_bytes=max(place.kept_bytes for place in pointers),
        most_received_bytes=max(received),
        mean_received_bytes=sum(received) // len(received),
        most_sent_bytes=max(sent.values()),
        stock_received_bytes=sum(spec.nbytes for spec in traced.manifest),
        rounds=rounds,
        stages_in_every_round=sum(min(by_round) > 0 for by_round, _ in schedule(1, watched)),
        stages=job.layout.pp,
        export_trace=traced.export_cost,
        load_trace=max((place.cost for place in pointers), key=lambda cost: cost.cpu_s),
        planning={job.ranks * replicas: schedule(replicas, [busiest])[0][1] for replicas in job.replicas},
        faults=sorted({fault for place in pointers for fault in place.faults}),
    )


def _each(step: Callable[..., T], items: Iterable[object]) -> list[T]:
    """Each item gets a fresh process, so that memory which an earlier one freed hides none of its cost."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([steps.__name__])
    workers = min(8, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        return list(pool.map(step, items))


if __name__ == "__main__":
    jobs = {name: plan_job(name, job, Path(name).resolve()) for name, job in JOBS.items()}
    Path("results.json").write_bytes(msgspec.json.encode(ScaleResults(jobs)))
