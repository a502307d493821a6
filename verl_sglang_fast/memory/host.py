"""Host memory: what a job needs of it, and what a machine or its container has."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil

from verl_sglang_fast.memory.estimates import HOST_PER_PROCESS, PINNED_ROUNDING, exchange_on_host
from verl_sglang_fast.memory.job import Gpu, Host, Job, Model, OffloadPlan, Part

# For cgroup v2 and v1: the limit, the use, and the line of memory.stat for file cache that the kernel can drop.
_V2 = "memory.max", "memory.current", ("inactive_file", "active_file")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")


def host_parts(job: Job, gpus: list[Gpu], backups: int, offload: OffloadPlan) -> list[Part]:
    """The use of one host with these GPUs, of which `backups` save the engine's weights to it."""
    models = [model for gpu in gpus for model in gpu.models]
    at_launch = sum(model.offloaded(stepped=False) for model in models)  # with what `auto` is about to bring back
    offloaded = max(at_launch, sum(model.under(offload).offloaded(stepped=True) for model in models))
    return [
        Part("offloaded trainer", offloaded + sum(model.on_host for model in models), "computed"),
        Part("engine backup", backups * job.engine.weights, "computed"),
        Part("copy for deltas", len(gpus) * job.deltas.sent, "estimated"),
        Part("pinned rounding", _rounding(models, stepped=True), "estimated"),
        Part("exchange", len(gpus) * exchange_on_host(job.peers), "estimated"),
        Part("processes", 2 * len(gpus) * HOST_PER_PROCESS, "estimated"),
    ]


def still_to_come(job: Job, gpus: list[Gpu], backups: int, offload: OffloadPlan) -> int:
    """The part of that which is not yet in use when the engine is about to start."""
    models = [model for gpu in gpus for model in gpu.models]
    pinned = sum(model.offloaded(stepped=False) for model in models) + _rounding(models, stepped=False)
    return sum(part.nbytes for part in host_parts(job, gpus, backups, offload)) - pinned - len(gpus) * HOST_PER_PROCESS


def _rounding(models: list[Model], stepped: bool) -> int:
    return int(PINNED_ROUNDING * sum(model.offloaded(stepped, by_verl=True) for model in models))


def measure_host(root: Path = Path("/")) -> Host:
    machine = Host(psutil.virtual_memory().available, None)
    return min([machine, *_cgroups(root)], key=lambda host: host.free)


def _cgroups(root: Path) -> Iterator[Host]:
    """A limit may sit on any ancestor of ours, and a container may see its own group at the top of the tree."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, cache_lines = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / ancestor
            try:
                limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group here, or its limit is "max"
                continue
            yield Host(limit - used + sum(int(stat.get(name, 0)) for name in cache_lines), limit)
