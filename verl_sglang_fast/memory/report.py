"""A budget in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from verl_sglang_fast.log import aligned_lines
from verl_sglang_fast.memory.budget import HOST_MEMORY, Budget, Decision
from verl_sglang_fast.memory.job import GIB, KEEPING_ORDER, MIB, OPTIMIZER, Basis, Part, TrainerPart
from verl_sglang_fast.memory.offload import offloaded_by_us
from verl_sglang_fast.memory.phases import KV_CACHE, TRAINING, Usage

EVEN_ENOUGH = 0.9
"""SGLang refuses to start if one rank has less than this share of another's free memory."""

_SLEEPS = {"keep": "keeps the weights", "drop": "drops the weights", "backup": "backs the weights up to the host"}


def gib(nbytes: int) -> str:
    return f"{nbytes / GIB:,.1f}" if abs(nbytes) >= GIB or not nbytes else f"{nbytes / GIB:.3f}"


def decisions(budget: Budget) -> list[str]:
    return aligned_lines(settings(budget))


def settings(budget: Budget) -> dict[str, str]:
    """Each decision for the tightest replica, with its arithmetic."""
    job = budget.job
    decision = budget.tightest
    kv = budget.kv_bytes(decision)
    generation = decision.phases["generation"]
    if job.fraction is not None:
        why = f"yours; auto would be {decision.auto_fraction:g}" if decision.workable else "yours; no fraction can work"
    elif decision.capped and decision.tokens == job.useful_tokens:
        why = "auto: the most that fits; the KV cache takes only what the workload can fill"
    elif decision.fraction == job.most_fraction:
        why = "auto: verl's default, since what else will run on these GPUs is not known"
    else:
        why = "auto: the most that fits" if decision.workable else "auto: the least that can work"
    lines = {
        "gpu_memory_utilization": f"{decision.fraction:g} of the {gib(decision.free[0])} GiB free at launch ({why})",
        KV_CACHE: f"{gib(kv)} GiB = {decision.tokens:,} tokens x {job.engine.token_bytes:,} bytes"
        + (f" + {gib(job.engine.fixed_cache)} GiB of recurrent state" if job.engine.fixed_cache >= GIB // 8 else ""),
        f"generation, rank {generation.rank}": arithmetic(generation),
        "sleep": f"{_SLEEPS[decision.sleep]} ({decision.why_sleep})",
    }
    if job.sync is not None:
        spare = f"{gib(decision.phases['sync'].spare)} GiB to spare in the sync"
        lines["bucket"] = (
            f"{budget.bucket / MIB:g} MiB ({'auto' if job.sync.bucket is None else 'as configured'}; {spare})"
        )
    if job.deltas.staging != 0:
        lines["staging"] = f"{decision.staging / MIB:,g} MiB ({'as configured' if job.deltas.staging else 'auto'})"
    if job.peers.local or job.peers.remote:
        lines["exchange"] = _exchange(budget)
    lines |= _offload(budget)
    if len(variants := sorted({(other.fraction, other.sleep) for other in budget.decisions})) > 1:
        sleeps = " or ".join(sorted({sleep for _, sleep in variants}))
        lines["all replicas"] = f"{variants[0][0]:g} to {variants[-1][0]:g}, and sleep={sleeps}; above is the tightest"
    return lines


def name_parts(parts: Iterable[TrainerPart]) -> str:
    kinds = defaultdict(list)
    for part in sorted(parts, key=KEEPING_ORDER.index):
        kinds[part.role].append(part.kind)
    return ", ".join(f"{role} ({', '.join(names)})" for role, names in kinds.items()) or "nothing"


def _exchange(budget: Budget) -> str:
    peers = budget.job.peers
    kinds = []
    if peers.local:
        kinds.append(f"~{peers.local:,} local peers on {budget.channels} channels ({gib(budget.exchange_room)} GiB)")
    if peers.remote:
        kinds.append(f"~{peers.remote:,} remote peers")
    return " and ".join(kinds)


def _offload(budget: Budget) -> dict[str, str]:
    plan = budget.offload
    ours = offloaded_by_us(budget.job)
    if not ours:
        return {}
    lines = {"offload": f"we offload {name_parts(ours - plan.kept)}"}
    if budget.job.chooses_offload:
        lines["offload"] = f"auto keeps {name_parts(plan.kept)} on the GPU; {lines['offload']}"
    overlaps = ["parameters come in behind scoring"] if plan.prefetch else []
    for role, following in (("critic", "the actor's training"), ("actor", "the sync")):
        if role in plan.late:
            overlaps.append(f"the {role}'s {OPTIMIZER} leaves behind {following}")
    if overlaps:
        lines["overlap"] = "; ".join(overlaps)
    return lines


def arithmetic(usage: Usage) -> str:
    return f"{gib(usage.total)} GiB - {' - '.join(terms(usage.parts))} = {gib(usage.spare)} to spare"


def mark(basis: Basis) -> str:
    return "~" if basis == "estimated" else ""


def terms(parts: Iterable[Part]) -> list[str]:
    return [f"{mark(part.basis)}{gib(part.nbytes)} {part.name}" for part in parts if part.nbytes]


def trouble(budget: Budget) -> str:
    """Why the job does not fit."""
    decision = budget.tightest
    short = budget.shortfall
    assert short is not None
    missing = f"{gib(short.nbytes)} GiB ({short.nbytes:,} bytes)"
    if short.where == HOST_MEMORY:
        return f"The fullest node lacks {missing} of {HOST_MEMORY}."
    usage = short.usage
    if usage is None:
        text = f"A fraction of {decision.fraction:g} is {missing} too little for the weights and one whole sequence."
    else:
        text = f"Rank {usage.rank} lacks {missing} for {short.where}: {arithmetic(usage)}."
    if short.where == TRAINING:
        return f"{text} That is with every sequence at its longest."
    if budget.job.fraction is None:
        return text
    ranges = [other.workable for other in budget.decisions if other.workable]
    if len(ranges) == len(budget.decisions):
        lowest = max(low for low, _ in ranges)
        highest = min(high for _, high in ranges)
        if lowest <= highest:
            return f"{text} Fractions from {lowest:g} to {highest:g} can work."
    return f"{text} No one fraction can work."


def remedy(overrides: list[str] | None) -> str:
    if overrides is None:
        return "It needs more memory or a smaller job: no offload flag, batch size or layout that we tried is enough."
    return f"It fits with: {' '.join(overrides)}"


def warnings(budget: Budget) -> list[str]:
    """What may go wrong in a job that is allowed to start."""
    found = [
        f"Not counted in full, as the model cannot be built with it here: {each}." for each in budget.job.uncounted
    ]
    uneven = next(filter(is_uneven, budget.decisions), None)
    if uneven:
        least, most = map(gib, uneven.free)
        found.append(
            f"Ranks {uneven.ranks[0]} to {uneven.ranks[-1]} have from {least} to {most} GiB free, and the KV cache is "
            f"sized for {least}. SGLang refuses ranks that are over 10% apart, so its check is made a warning. "
            "If the trainer's stages do not explain the difference, look for other processes on these GPUs."
        )
    if budget.short_hosts:
        name, need = max(budget.short_hosts.items(), key=lambda item: item[1] - budget.job.hosts[item[0]].free)
        host = budget.job.hosts[name]
        limit = f" under its cgroup limit of {gib(host.limit)} GiB" if host.limit else ""
        found.append(
            f"Host {name} needs about {gib(need)} GiB more memory for offload, backups and the engine, and has "
            f"{gib(host.free)} GiB free{limit}. Give it more, use more nodes, or offload less."
        )
    return found


def is_uneven(decision: Decision) -> bool:
    least, most = decision.free
    return least < EVEN_ENOUGH * most
