"""What `plan` is asked, and its answer as JSON and as text."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_sglang_fast.cli.text_table import text_table
from verl_sglang_fast.integrations.verl.spec import JobSpec
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.budget import Budget, backed_up_ranks
from verl_sglang_fast.memory.host import host_parts
from verl_sglang_fast.memory.job import GIB, KEEPING_ORDER, MIB, Part

QUESTION, ANSWER = "question.pickle", "answer.pickle"
"""In a folder that only this user can open."""


@dataclass(frozen=True)
class Question:
    spec: JobSpec
    source: Path
    fields: dict[str, Any]
    gb: float
    warnings: list[str]


@dataclass(frozen=True)
class Plan:
    figures: dict[str, Any]
    text: str


def plan_of(
    question: Question,
    budget: Budget,
    remedy: list[str] | None,
    path: str,
    reason: str | None,
    received: int,
    stock_received: int,
) -> Plan:
    job, decision, short = budget.job, budget.tightest, budget.shortfall
    phases = {name: min((d.phases[name] for d in budget.decisions), key=lambda u: u.spare) for name in decision.phases}
    host = _fullest_host(budget)
    warnings = [*question.warnings, *report.warnings(budget)]
    chosen = job.fraction is not None or decision.phases["generation"].spare >= 0
    figures = {
        "fits": short is None,
        "missing_bytes": short.nbytes if short else 0,
        "missing_for": short.where if short else None,
        "fits_with": remedy,
        "gpu_memory_gib": _gib(job.gpus[0].total),
        "gpu_memory_utilization": decision.fraction if chosen else None,
        "engine_weights_gib": _gib(job.engine.weights),
        "kv_cache_gib": _gib(budget.kv_bytes(decision) if chosen else 0),
        "kv_cache_tokens": decision.tokens if chosen else 0,
        "sleep": decision.sleep,
        "bucket_mb": budget.bucket / MIB,
        "kept_on_gpu": [f"{role} {kind}" for role, kind in KEEPING_ORDER if (role, kind) in budget.offload.kept],
        "path": path,
        "path_reason": reason,
        "received_gib_per_rank": _gib(received),
        "stock_received_gib_per_rank": _gib(stock_received),
        "phases_gib": {name: {part.name: _gib(part.nbytes) for part in usage.parts} for name, usage in phases.items()},
        "host_gib_per_node": _gib(sum(part.nbytes for part in host)),
        "warnings": warnings,
    }

    names = {part.name: part.basis for usage in phases.values() for part in usage.parts}
    sizes = [{part.name: part.nbytes for part in usage.parts} for usage in phases.values()]
    rows = [
        ["GiB on the tightest GPU", *phases],
        *(
            [f"{name} {report.mark(basis)}", *(f"{of[name] / GIB:.1f}" if name in of else "" for of in sizes)]
            for name, basis in sorted(names.items(), key=lambda item: item[1])
        ),
        [f"to spare, of {report.gib(job.gpus[0].total)}", *(f"{usage.spare / GIB:.1f}" for usage in phases.values())],
        ["rank", *(str(usage.rank) for usage in phases.values())],
    ]
    lines = [
        f"{question.source.name} on {len(job.gpus)} GPUs of {question.gb:g} GB. Nothing here is measured: "
        "~ marks an estimate, and the rest is computed.",
        "",
        text_table(rows),
        "",
        f"Host: {report.gib(sum(part.nbytes for part in host))} GiB a node = {' + '.join(report.terms(host))}",
        f"Sync: {path}{f' ({reason})' if reason else ''}. Each rank receives {report.gib(received)} GiB; "
        f"with stock verl, {report.gib(stock_received)} GiB.",
        *(["Settings:", *report.decisions(budget)] if chosen else []),
        *(f"Warning: {warning}" for warning in warnings),
        "",
        f"It does not fit. {report.trouble(budget)}\n{report.remedy(remedy)}" if short else "It fits.",
    ]
    return Plan(figures, "\n".join(lines))


def _fullest_host(budget: Budget) -> list[Part]:
    gpus = budget.job.gpus
    backed_up = [gpus[rank].host for rank in backed_up_ranks(budget.job, budget.decisions)]
    each = (
        host_parts(budget.job, [gpu for gpu in gpus if gpu.host == host], backed_up.count(host), budget.offload)
        for host in {gpu.host for gpu in gpus}
    )
    return max(each, key=lambda parts: sum(part.nbytes for part in parts))


def _gib(nbytes: int) -> float:
    return round(nbytes / GIB, 6)
