"""What `plan` is asked, and its answer as JSON and as text."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from verl_sglang_fast.cli.text_table import text_table
from verl_sglang_fast.glue.verl.spec import NO_ENGINE, ROLES, JobSpec
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.budget import Budget, backed_up_ranks
from verl_sglang_fast.memory.host import host_parts
from verl_sglang_fast.memory.inputs import ParameterCounts
from verl_sglang_fast.memory.job import GIB, KEEPING_ORDER, MIB, Part
from verl_sglang_fast.memory.phases import Usage

QUESTION, ANSWER = "question.pickle", "answer.pickle"
"""In a folder that only this user can open."""
_ALL_PHASES = ("launch", "generation", "sleep", "training", "sync", "waking")


@dataclass(frozen=True)
class Question:
    spec: JobSpec
    source: Path
    fields: dict[str, Any]
    gb: float
    warnings: list[str]
    variables: dict[str, str]
    """For the process that builds the engine."""
    nvlink_gpus: int | None = None
    """How many share one NVLink domain, if that is larger than a node."""


@dataclass(frozen=True)
class Plan:
    figures: dict[str, Any]
    text: str


class Traffic(NamedTuple):
    """Into one engine rank."""

    path: str
    reason: str | None
    received: int
    stock_received: int


class Budgeted(NamedTuple):
    """One side of a job: the trainer's GPUs, or those that the rollout has to itself."""

    budget: Budget
    remedy: list[str] | None
    traffic: Traffic

    @property
    def phases(self) -> dict[str, Usage]:
        """Each on its tightest GPU."""
        decisions = self.budget.decisions
        return {name: min((d.phases[name] for d in decisions), key=lambda u: u.spare) for name in decisions[0].phases}

    @property
    def has_settings(self) -> bool:
        """False if no fraction can work."""
        return self.budget.job.fraction is not None or self.budget.tightest.phases["generation"].spare >= 0


def plan_of(question: Question, counts: list[ParameterCounts], shared: Budgeted, standalone: Budgeted | None) -> Plan:
    """Where only the standalone side has engines, the keys that describe an engine are its own."""
    has_engine, sides = question.spec.mode != NO_ENGINE, list(filter(None, (shared, standalone)))
    engines = shared if has_engine or standalone is None else standalone
    budget, decision, chosen = engines.budget, engines.budget.tightest, engines.has_settings
    failing = [side for side in sides if side.budget.shortfall]
    short = failing[0].budget.shortfall if failing else None
    remedies = [side.remedy for side in failing]
    remedy = [override for each in remedies for override in each or ()] if remedies and all(remedies) else None
    host, kept = _fullest_host(shared.budget), shared.budget.offload.kept
    warnings = [*question.warnings, *(warning for side in sides for warning in report.warnings(side.budget))]
    fullest = max(counts, key=lambda each: each.dense + each.expert + each.frozen)
    trainable = fullest.dense + fullest.expert
    if fullest.frozen > trainable and not question.spec.rollout.lora:
        warnings.append(
            "Most of the model is frozen. Megatron-Bridge freezes some vision-language models by default. To train "
            f"the language model, add +{ROLES['actor']}.megatron.override_transformer_config."
            "freeze_language_model=False."
        )
    peers = shared.budget.job.peers
    figures = {
        "fits": short is None,
        "missing_bytes": short.nbytes if short else 0,
        "missing_for": short.where if short else None,
        "fits_with": remedy,
        "gpu_memory_gib": _gib(budget.job.gpus[0].total),
        "gpu_memory_utilization": decision.fraction if chosen else None,
        "engine_weights_gib": _gib(budget.job.engine.weights),
        "kv_cache_gib": _gib(budget.kv_bytes(decision) if chosen else 0),
        "kv_cache_tokens": decision.tokens if chosen else 0,
        "sleep": decision.sleep,
        "bucket_mb": budget.bucket / MIB,
        "exchange_channels": shared.budget.channels if peers.local else None,
        "exchange_local_peers": peers.local,
        "exchange_remote_peers": peers.remote,
        "trainable_parameters_per_rank": trainable,
        "frozen_parameters_per_rank": fullest.frozen,
        "kept_on_gpu": [f"{role} {kind}" for role, kind in KEEPING_ORDER if (role, kind) in kept],
        "path": engines.traffic.path,
        "path_reason": engines.traffic.reason,
        "received_gib_per_rank": _gib(engines.traffic.received),
        "stock_received_gib_per_rank": _gib(engines.traffic.stock_received),
        "standalone_path": standalone and standalone.traffic.path,
        "standalone_received_gib_per_rank": standalone and _gib(standalone.traffic.received),
        "standalone_engine_weights_gib": standalone and _gib(standalone.budget.job.engine.weights),
        "phases_gib": {name: {p.name: _gib(p.nbytes) for p in usage.parts} for name, usage in shared.phases.items()},
        "host_gib_per_node": _gib(sum(part.nbytes for part in host)),
        "warnings": warnings,
    }

    lines = [
        f"{question.source.name} on {len(shared.budget.job.gpus)} GPUs of {question.gb:g} GB. Nothing here is "
        "measured: ~ marks an estimate, and the rest is computed.",
        "",
        _table(shared, _ALL_PHASES if has_engine else ("launch", "training", "sync")),
        "",
        f"Parameters on the fullest rank: {trainable / 1e6:,.1f}M trainable, {fullest.frozen / 1e6:,.1f}M frozen",
        f"Host: {report.gib(sum(part.nbytes for part in host))} GiB a node = {' + '.join(report.terms(host))}",
        *(_engine_lines(shared) if has_engine else ()),
    ]
    if standalone is not None:
        own = question.spec.rollout.own_nodes * question.spec.rollout.own_gpus_per_node
        lines += ["", f"The rollout's own {own} GPUs:", "", _table(standalone, ("launch", "generation", "sync")), ""]
        lines += _engine_lines(standalone)
    lines += [*(f"Warning: {warning}" for warning in warnings), ""]
    for side in failing:
        where = " on the rollout's own GPUs" if side is standalone else ""
        lines.append(f"It does not fit{where}. {report.trouble(side.budget)}")
    return Plan(figures, "\n".join([*lines, report.remedy(remedy) if failing else "It fits."]))


def _table(side: Budgeted, shown: tuple[str, ...]) -> str:
    phases = {name: usage for name, usage in side.phases.items() if name in shown}
    names = {part.name: part.basis for usage in phases.values() for part in usage.parts if part.nbytes}
    sizes = [{part.name: part.nbytes for part in usage.parts} for usage in phases.values()]
    total = report.gib(side.budget.job.gpus[0].total)
    rows = [
        ["GiB on the tightest GPU", *phases],
        *(
            [f"{name} {report.mark(basis)}", *(f"{of[name] / GIB:.1f}" if name in of else "" for of in sizes)]
            for name, basis in sorted(names.items(), key=lambda item: item[1])
        ),
        [f"to spare, of {total}", *(f"{usage.spare / GIB:.1f}" for usage in phases.values())],
        ["rank", *(str(usage.rank) for usage in phases.values())],
    ]
    return text_table(rows)


def _engine_lines(side: Budgeted) -> list[str]:
    path, reason, received, stock_received = side.traffic
    return [
        f"Sync: {path}{f' ({reason})' if reason else ''}. Each rank receives {report.gib(received)} GiB; "
        f"with stock verl, {report.gib(stock_received)} GiB.",
        *(["Settings:", *report.decisions(side.budget)] if side.has_settings else []),
    ]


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
