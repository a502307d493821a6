"""Trace, schedule and check full-size models for their real rank counts, with no cluster. It is run as a module."""

from __future__ import annotations

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from verl_sglang_fast.cli.bench import scale_fsdp
from verl_sglang_fast.cli.bench import scale_steps as steps
from verl_sglang_fast.cli.bench.lone_rank import Script, hosts_of
from verl_sglang_fast.cli.bench.model_config import write_config
from verl_sglang_fast.cli.bench.results import Cost, Links, ScaleJob, ScaleResults, ShardedJob, StandaloneTraffic
from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.memory.job import MIB
from verl_sglang_fast.portable.meta_trainer import Layout
from verl_sglang_fast.portable.published_models import PUBLISHED

T = TypeVar("T")


LARGE_CLUSTER = 4096
BUCKETS_MB = (512, 256, 64, 16)
"""Of those that the budget may choose. The cost of planning is highest just before ranks begin to forward."""


@dataclass(frozen=True)
class Apart:
    """The job with its engines on GPUs of their own."""

    receivers: int
    trainer: tuple[int, Layout] | None = None
    """Its ranks and layout, if they are not the job's."""


@dataclass(frozen=True)
class Job:
    ranks: int
    layout: Layout
    engine_size: int
    replicas: tuple[int, ...] = (1,)
    """Multiples of `ranks` at which the cost of planning is measured."""
    apart: tuple[Apart, ...] = ()


_FIRST = "num_layers_in_first_pipeline_stage"
_LAST = "num_layers_in_last_pipeline_stage"
JOBS = {
    "Moonlight-16B": Job(8, Layout(tp=2, pp=2, ep=2, etp=2, transformer={_LAST: 13}), 4, apart=(Apart(8),)),
    "Qwen3-30B-A3B": Job(8, Layout(tp=4, ep=8), 4),
    "DeepSeek-V3": Job(
        256,
        Layout(pp=16, ep=16, transformer={_FIRST: 4, _LAST: 1}),
        16,
        replicas=(1, 4, 10, 16),
        apart=(Apart(128), Apart(256, (32, Layout(pp=4, ep=8, transformer={_FIRST: 16})))),
    ),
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

    report_progress(f"{name}: tracing {job.ranks} trainer ranks")
    # A real rank's dry run passes over all stages' tensors, as this one's does.
    whole = partial(steps.trace_trainer_rank, folder, replace(job.layout, pp=1, transformer={}), per_stage)
    ((manifest, _, export_cost),) = _each(whole, [0])
    trace = partial(steps.trace_trainer_rank, folder, job.layout, job.ranks)
    held = [data for _, data, _ in _each(trace, range(job.ranks))]

    report_progress(f"{name}: scheduling and checking {job.ranks} engine ranks")
    watched = list(range(0, job.ranks, per_stage))
    pointers = _each(
        partial(steps.plan_receivers, folder, manifest, held, job.engine_size, watched), range(job.engine_size)
    )
    return TracedJob(manifest, export_cost, held, watched, pointers)


def traffic(pointers: list[steps.Receivers]) -> tuple[list[int], Counter[int]]:
    """The bytes that each rank receives, and that each sends."""
    pulled = [senders for place in pointers for senders in place.pulled.values()]
    return [sum(senders.values()) for senders in pulled], sum(map(Counter, pulled), Counter())


def links(pointers: list[steps.Receivers], ranks: int, local: bool) -> Links:
    hosts = hosts_of(ranks)
    peers = Counter[tuple[str, int]]()
    nbytes = Counter[tuple[str, int]]()
    for place in pointers:
        for receiver, senders in place.pulled.items():
            for sender, size in senders.items():
                if sender != receiver and (hosts[sender] == hosts[receiver]) == local:
                    for end in (("sends", sender), ("receives", receiver)):
                        peers[end] += 1
                        nbytes[end] += size
    return Links(max(peers.values(), default=0), max(nbytes.values(), default=0))


def count_job_rounds(pointers: list[steps.Receivers]) -> int:
    received, sent = traffic(pointers)
    return -(-max(*received, *sent.values()) // steps.ROUND_BYTES)


def plan_job(name: str, job: Job, folder: Path) -> ScaleJob:
    traced = trace_job(name, job, folder)
    held = traced.held
    watched = traced.watched
    pointers = traced.pointers
    received, sent = traffic(pointers)

    report_progress(f"{name}: cutting rounds")
    rounds = count_job_rounds(pointers)
    requests = {
        sender: {rank: data for place in pointers for rank, data in place.requests.get(sender, {}).items()}
        for sender in watched
    }

    def planning(replicas: int, buckets_mb: Sequence[int]) -> dict[int, Cost]:
        wanted = [place.wanted for place in pointers]
        busiest = max(watched, key=sent.__getitem__)
        return _planning(partial(steps.script_of_sender, held, job.layout.pp, wanted, busiest, replicas), buckets_mb)

    return ScaleJob(
        ranks=job.ranks,
        kept_bytes=max(place.kept_bytes for place in pointers),
        most_received_bytes=max(received),
        mean_received_bytes=sum(received) // len(received),
        most_sent_bytes=max(sent.values()),
        stock_received_bytes=sum(spec.nbytes for spec in traced.manifest),
        rounds=rounds,
        stages_in_every_round=sum(_each(partial(steps.sends_in_every_round, job.ranks, rounds), requests.values())),
        stages=job.layout.pp,
        export_trace=traced.export_cost,
        load_trace=max((place.cost for place in pointers), key=lambda cost: cost.cpu_s),
        planning={job.ranks * replicas: planning(replicas, BUCKETS_MB[:1])[BUCKETS_MB[0]] for replicas in job.replicas},
        faults=sorted({fault for place in pointers for fault in place.faults}),
        planning_by_bucket=planning(job.replicas[-1], BUCKETS_MB)
        if job.ranks * job.replicas[-1] == LARGE_CLUSTER
        else {},
        standalone=[_standalone(job, apart, traced, folder) for apart in job.apart],
        local=links(pointers, job.ranks, local=True),
        remote=links(pointers, job.ranks, local=False),
    )


def plan_sharded_job(
    fields: dict[str, Any], folder: Path, ranks: int = LARGE_CLUSTER, buckets_mb: Sequence[int] = BUCKETS_MB
) -> ShardedJob:
    report_progress(f"FSDP2: tracing and planning one of {ranks} ranks")
    write_config("the model", fields, folder)
    ((manifest, held, export_cost),) = _each(partial(scale_fsdp.trace_first_rank, folder), [ranks])
    size = fields["num_key_value_heads"]
    wanted, costs = zip(*_each(partial(steps.trace_engine_rank, folder, manifest, size), range(size)), strict=True)
    script = partial(scale_fsdp.script_of_first_rank, manifest, held, list(wanted), ranks)
    return ShardedJob(ranks, export_cost, max(costs, key=lambda cost: cost.cpu_s), _planning(script, buckets_mb))


def _planning(script: Callable[[int], Script], buckets_mb: Sequence[int]) -> dict[int, Cost]:
    scripts = _each(script, [size * MIB for size in buckets_mb])
    return dict(zip(buckets_mb, _each(steps.cost_of_planning, scripts), strict=True))


def _standalone(job: Job, apart: Apart, traced: TracedJob, folder: Path) -> StandaloneTraffic:
    held = traced.held
    if apart.trainer:
        ranks, layout = apart.trainer
        held = [data for _, data, _ in _each(partial(steps.trace_trainer_rank, folder, layout, ranks), range(ranks))]
    places = [
        (held, each.wanted, job.engine_size, apart.receivers, place) for place, each in enumerate(traced.pointers)
    ]
    received, sent = zip(*_each(steps.traffic_apart, *zip(*places, strict=True)), strict=True)
    most_received = max(map(max, received))
    return StandaloneTraffic(
        senders=len(held),
        receivers=apart.receivers,
        most_received_bytes=most_received,
        busiest_link_bytes=max(most_received, *sum(sent, Counter[int]()).values()),
        least_sent_bytes=sum(spec.nbytes for spec in traced.manifest) // len(held),
    )


def _each(step: Callable[..., T], *items: Iterable[object]) -> list[T]:
    """Each item gets a fresh process, so that memory which an earlier one freed hides none of its cost."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([steps.__name__])
    workers = min(8, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        return list(pool.map(step, *items))


if __name__ == "__main__":
    jobs = {name: plan_job(name, job, Path(name).resolve()) for name, job in JOBS.items()}
    sharded = plan_sharded_job(scale_fsdp.LLAMA_70B, Path("Llama-70B").resolve())
    Path("results.json").write_bytes(msgspec.json.encode(ScaleResults(jobs, sharded)))
