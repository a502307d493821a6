"""The one budget function, which `plan` and the launch share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from math import ceil, floor

from verl_sglang_fast.memory.estimates import local_buffers, wanted_staging
from verl_sglang_fast.memory.host import host_parts, still_to_come
from verl_sglang_fast.memory.job import GIB, MIB, Job, OffloadPlan, Part
from verl_sglang_fast.memory.offload import plan_offload
from verl_sglang_fast.memory.phases import (
    KV_CACHE,
    TRAINING,
    Choices,
    Usage,
    at_launch,
    distinct_gpus,
    tightest,
    usual_channels,
)
from verl_sglang_fast.transport.nccl_memory import channels_within

HOST_MEMORY = "host memory"
_BUCKETS = [size * MIB for size in (512, 256, 128, 64, 32, 16)]
"""Larger ones are no faster."""
_FRACTION_STEPS = 1000
_SLACK = 2 * GIB
"""In a job that fits only if our estimates are too high, the fraction must still leave its one sequence room."""


@dataclass(frozen=True)
class Shortfall:
    where: str
    nbytes: int
    certain: bool
    """It remains even if every estimate is too high."""
    usage: Usage | None = None


@dataclass(frozen=True)
class Decision:
    """For one replica."""

    ranks: range
    free: tuple[int, int]
    """The least and the most that one of its ranks will find free at launch."""
    fraction: float
    auto_fraction: float
    """What `fraction` is, or would be if the user had not set it."""
    workable: tuple[float, float] | None
    """The least and the greatest fraction that fit."""
    tokens: int
    capped: bool
    """The workload cannot use all that would fit, so the engine must be told `tokens` too."""
    sleep: str
    why_sleep: str
    phases: dict[str, Usage]
    shortfall: Shortfall | None
    staging: int = 0


@dataclass(frozen=True)
class Budget:
    job: Job
    decisions: list[Decision]
    bucket: int
    short_hosts: dict[str, int]
    """The bytes that each will still need, where that is more than it has."""
    offload: OffloadPlan
    channels: int
    """To each of the job's local peers. A rank that turns out to have fewer peers gets more, in the same memory."""

    @property
    def exchange_room(self) -> int:
        return local_buffers(self.job.peers, self.channels)

    @property
    def shortfall(self) -> Shortfall | None:
        """The largest on any GPU, or else that of the fullest host."""
        worst = self.tightest.shortfall
        if worst is not None:
            return replace(worst, certain=any(each.shortfall and each.shortfall.certain for each in self.decisions))
        if self.job.host_limit is None:
            return None
        missing = sum(part.nbytes for part in self.fullest_host) - self.job.host_limit
        return Shortfall(HOST_MEMORY, missing, certain=False) if missing > 0 else None

    @property
    def fullest_host(self) -> list[Part]:
        backed_up = _backed_up_ranks(self.job, self.decisions)
        uses = []
        for ranks in _ranks_by_host(self.job).values():
            gpus = [self.job.gpus[rank] for rank in ranks]
            uses.append(host_parts(self.job, gpus, len(backed_up.intersection(ranks)), self.offload))
        return max(uses, key=lambda parts: sum(part.nbytes for part in parts))

    @property
    def tightest(self) -> Decision:
        def tightness(decision: Decision) -> tuple[int, int, int]:
            short = decision.shortfall or Shortfall("", 0, False)
            return short.nbytes, -decision.tokens, -decision.phases["generation"].spare

        return max(self.decisions, key=tightness)

    def kv_bytes(self, decision: Decision) -> int:
        return self.job.engine.cache_bytes(decision.tokens)


def decide(job: Job) -> Budget:
    bucket = _bucket(job)
    crowded = _short_hosts(job, range(len(job.gpus)), OffloadPlan())
    decisions = [_decide(job, ranks, bucket, crowded) for ranks in _replicas(job)]
    offload = OffloadPlan()
    channels = usual_channels(job)
    if all(decision.shortfall is None or decision.shortfall.where == TRAINING for decision in decisions):
        choices = {
            d.ranks: Choices(job.engine.cache_bytes(d.tokens), d.sleep == "keep", bucket, staging=d.staging)
            for d in decisions
        }
        offload = plan_offload(job, choices)
        choices = {ranks: replace(each, offload=offload) for ranks, each in choices.items()}
        channels = _channels(job, choices)
        decisions = [
            replace(d, phases=tightest(job, d.ranks, replace(choices[d.ranks], channels=channels))) for d in decisions
        ]
    short_hosts = _short_hosts(job, _backed_up_ranks(job, decisions), offload)
    return Budget(job, decisions, bucket, short_hosts, offload, channels)


def fits(job: Job) -> bool:
    """What `decide` would find, but quickly: replicas whose GPUs are alike are tried once."""
    bucket = _bucket(job)
    crowded = _short_hosts(job, range(len(job.gpus)), OffloadPlan()) if job.hosts else {}
    unlike = {frozenset(distinct_gpus(job, ranks)): ranks for ranks in _replicas(job)}
    if any(_decide(job, ranks, bucket, crowded).shortfall for ranks in unlike.values()):
        return False
    return job.host_limit is None or decide(job).shortfall is None


def _replicas(job: Job) -> list[range]:
    return [range(start, start + job.engine.size) for start in range(0, len(job.gpus), job.engine.size)]


def _backed_up_ranks(job: Job, decisions: list[Decision]) -> set[int]:
    """Those whose weights are on the host in some sleep."""
    saving = ("backup", "drop") if job.first_drop_saves else ("backup",)
    return {rank for decision in decisions if decision.sleep in saving for rank in decision.ranks}


def _decide(job: Job, ranks: range, bucket: int, crowded: dict[str, int]) -> Decision:
    engine = job.engine
    least_kv = engine.cache_bytes(job.sequence_tokens)
    frees = [
        gpu.total - gpu.occupied.nbytes - at_launch(gpu) - engine.process for gpu in map(job.gpus.__getitem__, ranks)
    ]
    free = max(min(frees), 1)
    sleep, why_sleep = _sleep(job, ranks, bucket, crowded)
    choices = Choices(0, sleep == "keep", bucket)

    # SGLang gives the weights and the KV cache together this fraction of the least free memory on any rank.
    def fraction_for(kv: int) -> float:
        return (engine.weights + kv) / free

    def tokens_at(fraction: float) -> int:
        return max(0, int(fraction * free) - engine.weights - engine.fixed_cache) // engine.token_bytes

    needed_kv = least_kv if job.fraction is None else engine.cache_bytes(tokens_at(job.fraction))
    choices = replace(choices, staging=_staging(job, ranks, replace(choices, kv=needed_kv)))
    room = min(usage.spare for usage in tightest(job, ranks, choices).values() if usage.holds_cache)
    lowest = _up(fraction_for(least_kv))
    highest = _down(fraction_for(room))
    ceiling = min(highest, job.most_fraction)
    auto_tokens = max(tokens_at(ceiling), job.sequence_tokens)
    if job.useful_tokens is not None:
        auto_tokens = min(auto_tokens, job.useful_tokens)
    capped = auto_tokens != tokens_at(ceiling)
    # Even where a count of tokens sizes the cache. A lower fraction would starve it if the weights are underestimated.
    auto_fraction = ceiling
    if capped and lowest > ceiling:
        auto_fraction = min(_up(fraction_for(engine.cache_bytes(auto_tokens) + _SLACK)), 1.0)

    tokens = auto_tokens if job.fraction is None else tokens_at(job.fraction)
    tokens = min(tokens, job.most_tokens or tokens)
    choices = replace(choices, kv=engine.cache_bytes(tokens))
    shortfalls = [
        Shortfall(name, -usage.spare, usage.spare_at_best < 0, usage)
        for name, usage in tightest(job, ranks, replace(choices, kv=max(choices.kv, least_kv))).items()
        if usage.spare < 0
    ]
    if job.fraction is not None and tokens < job.sequence_tokens:
        shortfalls.append(Shortfall(KV_CACHE, engine.weights + least_kv - int(job.fraction * free), True))
    others_fit = all(usage.spare >= 0 for usage in tightest(job, ranks, replace(choices, kv=least_kv)).values())
    worst = max(shortfalls, key=lambda short: short.nbytes, default=None)
    return Decision(
        ranks=ranks,
        free=(min(frees), max(frees)),
        fraction=auto_fraction if job.fraction is None else job.fraction,
        auto_fraction=auto_fraction,
        workable=(lowest, highest) if lowest <= highest and others_fit else None,
        tokens=tokens,
        capped=capped and job.fraction is None,
        sleep=sleep,
        why_sleep=why_sleep,
        phases=tightest(job, ranks, choices),
        shortfall=worst and replace(worst, certain=any(short.certain for short in shortfalls)),
        staging=choices.staging,
    )


def _staging(job: Job, ranks: range, choices: Choices) -> int:
    """It takes at most half of what these choices leave, so no job fails for its sake."""
    if job.deltas.staging is not None:
        return job.deltas.staging
    spare = min(usage.spare for usage in tightest(job, ranks, choices).values())
    return min(wanted_staging(job.engine.weights), max(0, spare // 2)) // MIB * MIB


def _sleep(job: Job, ranks: range, bucket: int, crowded: dict[str, int]) -> tuple[str, str]:
    if job.sleep is not None:
        return job.sleep, job.why_sleep
    training = tightest(job, ranks, Choices(0, True, bucket)).get(TRAINING) if job.training_is_known else None
    # Training's peak is the roughest estimate, and to drop the weights costs only a tenth of a second.
    if training and training.spare >= training.total / 2:
        return "keep", "training leaves half of the card free even so"
    if job.why_not_drop is None:
        return "drop", "training needs the room, and the next sync overwrites them"
    if (training is None or training.spare >= 0) and any(job.gpus[rank].host in crowded for rank in ranks):
        return "keep", f"{job.why_not_drop}, and the host has no room for a backup"
    return "backup", job.why_not_drop


def _bucket(job: Job) -> int:
    """One size for all ranks, since they cut their rounds alike. The buckets take at most half of what is free."""
    if job.sync is None:
        return 0
    if job.sync.bucket is not None:
        return job.sync.bucket
    free = tightest(job, range(len(job.gpus)), Choices(0, True, 0))["sync"].spare
    return next((size for size in _BUCKETS if job.sync.buckets * size <= free / 2), _BUCKETS[-1])


def _channels(job: Job, replicas: dict[range, Choices]) -> int:
    """Beyond the usual ones, they take at most half of what the KV cache and the trainer have left in every phase."""
    usual = usual_channels(job)
    if not (job.peers.local and job.training_is_known):
        return usual
    spare = min(usage.spare for ranks, choices in replicas.items() for usage in tightest(job, ranks, choices).values())
    return max(usual, channels_within(local_buffers(job.peers, usual) + spare // 2, job.peers.local))


def _short_hosts(job: Job, backed_up: range | set[int], offload: OffloadPlan) -> dict[str, int]:
    needs = {
        host: still_to_come(job, [job.gpus[rank] for rank in ranks], sum(rank in backed_up for rank in ranks), offload)
        for host, ranks in _ranks_by_host(job).items()
        if host in job.hosts
    }
    return {host: need for host, need in needs.items() if need > job.hosts[host].free}


def _ranks_by_host(job: Job) -> dict[str, list[int]]:
    ranks_on = defaultdict(list)
    for rank, gpu in enumerate(job.gpus):
        ranks_on[gpu.host].append(rank)
    return ranks_on


def _up(fraction: float) -> float:
    return ceil(fraction * _FRACTION_STEPS) / _FRACTION_STEPS


def _down(fraction: float) -> float:
    return floor(fraction * _FRACTION_STEPS) / _FRACTION_STEPS
