"""What the benchmark found. The field names are those of `bench --json`."""

from __future__ import annotations

from typing import ClassVar

from msgspec import Struct, field

from verl_sglang_fast.cli.text_table import text_table

_LOCAL_SPEEDS = {8: 120e9, 32: 370e9}
"""Bytes a second that NCCL reaches between H100s with NVSwitch, by the number of channels."""
_REMOTE_SPEED = 45e9
"""Nine tenths of a 400 Gb/s link for each GPU."""


class Contender(Struct):
    """Times are medians. None means not measured."""

    sync_s: float
    exact: bool
    """After every timed sync and switch, the engine's bits equalled those of one `load_weights` call."""
    scaled: bool = False
    """`sync_s` is a sample's time, scaled up to all tensors."""
    bucket_mb: float | None = None
    switch_s: float | None = None
    first_sync_s: float | None = None
    head_start_s: float | None = None
    """The part of the first sync that a job runs while SGLang starts. `first_sync_s` leaves it out."""
    extra_gpu_bytes: int | None = None
    gpu_bytes_left: int | None = None
    extra_host_bytes: int | None = None
    sync_runs_s: list[float] = []
    switch_runs_s: list[float] = []


class SyncResults(Struct):
    model: str
    device: str
    versions: dict[str, str]
    tensors: int
    model_bytes: int
    largest_tensor_bytes: int
    export_alone_s: float
    load_weights_alone_s: float
    contenders: dict[str, Contender]

    def wrong(self) -> list[str]:
        return _ours_that_are_wrong(self.contenders)

    def as_text(self) -> str:
        over_slower = self.contenders["stream"].sync_s / max(self.export_alone_s, self.load_weights_alone_s)
        figures = [
            *_ratios(self.contenders),
            ["export alone", seconds_text(self.export_alone_s)],
            ["load_weights alone", seconds_text(self.load_weights_alone_s)],
            ["stream / the slower of those two", f"{over_slower:,.2f}x"],
        ]
        model = f"{self.model}: {self.tensors:,} tensors, {size_text(self.model_bytes)}"
        return "\n\n".join([_contenders_text(model, self), text_table(figures)])


class StockResults(Struct):
    model: str
    device: str
    versions: dict[str, str]
    contenders: dict[str, Contender]

    def wrong(self) -> list[str]:
        return []

    def as_text(self) -> str:
        return _contenders_text(self.model, self)


class _ComputingResults(StockResults):
    """Of syncs that compute as they copy."""

    subject: ClassVar[str]

    def wrong(self) -> list[str]:
        return _ours_that_are_wrong(self.contenders)

    def as_text(self) -> str:
        model = f"{self.model} {self.subject}"
        return "\n\n".join([_contenders_text(model, self), text_table(_ratios(self.contenders))])


class Fp8Results(_ComputingResults):
    subject = "into an FP8 engine, beside plain copies of its bf16 bytes"


class MergedResults(_ComputingResults):
    subject = "with LoRA merged into all linear layers"


def _ours_that_are_wrong(contenders: dict[str, Contender]) -> list[str]:
    """Stock verl's errors are shown, but do not fail the run."""
    return [name for name, found in contenders.items() if name.startswith(("stream", "direct")) and not found.exact]


def _ratios(contenders: dict[str, Contender]) -> list[list[str]]:
    sync = {name: found.sync_s for name, found in contenders.items()}
    switch = {name: found.switch_s for name, found in contenders.items() if found.switch_s}
    ratios = {
        "direct / device copy": sync["direct"] / sync["device_copy"],
        "stock / direct, sync": sync["stock"] / sync["direct"],
        "stock / direct, whole switch": switch["stock"] / switch["direct"],
    }
    if "direct_offloaded" in contenders:
        ratios |= {
            "offloaded direct / host-to-device copy": sync["direct_offloaded"] / sync["host_to_device_copy"],
            "offloaded stock / direct, sync": sync["stock_offloaded"] / sync["direct_offloaded"],
            "offloaded stock / direct, whole switch": switch["stock_offloaded"] / switch["direct_offloaded"],
        }
    return [[name, f"{ratio:,.2f}x"] for name, ratio in ratios.items()]


def _contenders_text(model: str, results: SyncResults | StockResults) -> str:
    rows = [
        ["", "sync", "whole switch", "first sync", "head start", "extra GPU", "left on GPU", "extra host", "result"]
    ]
    for name, found in results.contenders.items():
        rows.append(
            [
                name + (" (scaled)" if found.scaled else ""),
                *map(seconds_text, (found.sync_s, found.switch_s, found.first_sync_s, found.head_start_s)),
                *map(size_text, (found.extra_gpu_bytes, found.gpu_bytes_left, found.extra_host_bytes)),
                _verdict(found.exact),
            ]
        )
    saver = results.versions["torch-memory-saver"]
    return f"{model}, on {results.device}, with torch-memory-saver {saver}. Medians.\n\n{text_table(rows)}"


class KernelSpeed(Struct):
    moves: int
    nbytes: int
    kernel_s: float
    device_copy_s: float
    exact: bool


class KernelResults(Struct):
    device: str
    kinds: dict[str, KernelSpeed]

    def wrong(self) -> list[str]:
        return [kind for kind, speed in self.kinds.items() if not speed.exact]

    def as_text(self) -> str:
        rows = [["", "moves", "bytes", "kernel", "of a device copy's speed", "result"]]
        rows += [
            [
                kind,
                f"{s.moves:,}",
                size_text(s.nbytes),
                seconds_text(s.kernel_s),
                f"{s.device_copy_s / s.kernel_s:.0%}",
                _verdict(s.exact),
            ]
            for kind, s in self.kinds.items()
        ]
        return f"One TP16 rank of DeepSeek-V3, on {self.device}. Medians.\n\n{text_table(rows)}"


class FetchSpeed(Struct):
    rounds: int
    nbytes: int
    fetch_s: float
    host_to_device_copy_s: float
    exact: bool


class FetchResults(Struct):
    device: str
    jobs: dict[str, FetchSpeed]

    def wrong(self) -> list[str]:
        return [name for name, speed in self.jobs.items() if not speed.exact]

    def as_text(self) -> str:
        rows = [["", "rounds", "bytes", "fetch", "over a host-to-device copy", "result"]]
        for name, speed in self.jobs.items():
            ratio = f"{speed.fetch_s / speed.host_to_device_copy_s:.2f}x"
            rows.append(
                [
                    name,
                    str(speed.rounds),
                    size_text(speed.nbytes),
                    seconds_text(speed.fetch_s),
                    ratio,
                    _verdict(speed.exact),
                ]
            )
        return f"One offloaded rank of eight, on {self.device}. Medians.\n\n{text_table(rows)}"


class Cost(Struct):
    cpu_s: float
    peak_bytes: int


class StandaloneTraffic(Struct):
    """To engines on GPUs of their own. A link's bytes are those of its busier direction."""

    senders: int
    receivers: int
    most_received_bytes: int
    busiest_link_bytes: int
    least_sent_bytes: int
    """The model over the senders."""


class ShardedJob(Struct):
    """One rank of a dense model under FSDP2."""

    ranks: int
    export_trace: Cost
    load_trace: Cost
    planning_by_bucket: dict[int, Cost]


class Links(Struct):
    """Within hosts of eight GPUs, or between them. Each figure is the largest of any rank, in either direction."""

    peers: int = 0
    nbytes: int = 0


class ScaleJob(Struct):
    """Bytes are for one rank, and count those that it sends to itself."""

    ranks: int
    kept_bytes: int
    most_received_bytes: int
    mean_received_bytes: int
    most_sent_bytes: int
    stock_received_bytes: int
    rounds: int
    stages_in_every_round: int
    stages: int
    export_trace: Cost
    load_trace: Cost
    planning: dict[int, Cost]
    """By the number of ranks."""
    faults: list[str]
    planning_by_bucket: dict[int, Cost] = {}
    """By MiB, for the largest number of ranks."""
    standalone: list[StandaloneTraffic] = []
    local: Links = field(default_factory=Links)
    remote: Links = field(default_factory=Links)


class ScaleResults(Struct):
    jobs: dict[str, ScaleJob]
    fsdp: ShardedJob | None = None

    def wrong(self) -> list[str]:
        return [name for name, job in self.jobs.items() if job.faults]

    def as_text(self) -> str:
        columns = [_traffic(job) for job in self.jobs.values()]
        rows = [["", *self.jobs], *([label, *(column[label] for column in columns)] for label in columns[0])]
        apart = [["", "receives / keeps", "busiest link / the least it could be"]]
        costs = [["", "CPU time", "peak memory"]]
        for name, job in self.jobs.items():
            for each in job.standalone:
                least = max(job.kept_bytes, each.least_sent_bytes)
                ratios = each.most_received_bytes / job.kept_bytes, each.busiest_link_bytes / least
                apart.append([f"{name}, {each.senders} GPUs to {each.receivers}", *(f"{r:.3f}x" for r in ratios)])
            costs += _costs(name, job, job.planning, max(job.planning))
        if self.fsdp:
            costs += _costs("Llama-70B, FSDP2", self.fsdp, {}, self.fsdp.ranks)
        tables = {"For one rank, computed:": rows, "To engines on other GPUs, computed:": apart, "Measured:": costs}
        return "\n\n".join(f"{title}\n\n{text_table(table)}" for title, table in tables.items())


def _costs(name: str, job: ScaleJob | ShardedJob, by_ranks: dict[int, Cost], most_ranks: int) -> list[list[str]]:
    parts = {"tracing the export": job.export_trace, "tracing the loader": job.load_trace}
    parts |= {f"planning for {ranks:,} ranks": cost for ranks, cost in by_ranks.items()}
    for size, cost in job.planning_by_bucket.items():
        parts[f"planning for {most_ranks:,} ranks, buckets of {size} MiB"] = cost
    return [[f"{name}: {part}", seconds_text(cost.cpu_s), size_text(cost.peak_bytes)] for part, cost in parts.items()]


def _traffic(job: ScaleJob) -> dict[str, str]:
    stock = job.stock_received_bytes
    floors = {}
    for channels, speed in _LOCAL_SPEEDS.items():
        floors[f"direct on {channels} channels"] = max(job.local.nbytes / speed, job.remote.nbytes / _REMOTE_SPEED)
    # Each rank has its own share already, and a gather can use all of a host's links at once.
    floors["stock"] = stock * (1 - 1 / job.ranks) / _LOCAL_SPEEDS[32]
    return {
        "ranks": str(job.ranks),
        "keeps": f"{job.kept_bytes / 1e9:,.2f} GB",
        "receives / keeps": f"{job.most_received_bytes / job.kept_bytes:.3f}x",
        "stock receives / keeps": f"{stock / job.kept_bytes:.1f}x",
        "busiest sender / mean received": f"{job.most_sent_bytes / job.mean_received_bytes:.3f}x",
        "rounds": str(job.rounds),
        "stages that send in every round": f"{job.stages_in_every_round} of {job.stages}",
        "local peers": f"{job.local.peers}, for {job.local.nbytes / 1e9:,.2f} GB",
        "remote peers": f"{job.remote.peers}, for {job.remote.nbytes / 1e9:,.2f} GB",
        **{f"least time of {who}": seconds_text(seconds) for who, seconds in floors.items()},
        "every byte from its source": _verdict(not job.faults),
    }


def seconds_text(value: float | None) -> str:
    return "-" if value is None else f"{value * 1000:,.1f} ms" if value < 1 else f"{value:,.2f} s"


def size_text(value: int | None) -> str:
    return "-" if value is None else f"{value / 2**20:,.0f} MiB"


def _verdict(exact: bool) -> str:
    return "exact" if exact else "WRONG"
