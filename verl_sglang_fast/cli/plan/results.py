"""A plan as JSON and as text."""

from __future__ import annotations

from typing import NamedTuple

from verl_sglang_fast.cli.plan.question import Budgeted, Capacity, Plan, Question
from verl_sglang_fast.cli.text_table import text_table
from verl_sglang_fast.glue.verl.spec import NO_ENGINE, ROLES
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.inputs import ParameterCounts
from verl_sglang_fast.memory.job import GIB, KEEPING_ORDER, MIB

_ALL_PHASES = ("launch", "generation", "sleep", "training", "sync", "waking")


class Findings(NamedTuple):
    counts: list[ParameterCounts]
    """The actor's, for each rank."""
    checkpoint_bytes: int
    shared: Budgeted
    standalone: Budgeted | None

    @property
    def sides(self) -> list[Budgeted]:
        return [self.shared, self.standalone] if self.standalone else [self.shared]

    @property
    def failing(self) -> list[Budgeted]:
        return [side for side in self.sides if side.budget.shortfall]

    @property
    def remedy(self) -> list[str] | None:
        remedies = [side.remedy for side in self.failing]
        if not remedies or not all(remedies):
            return None
        return [override for each in remedies for override in each or ()]

    @property
    def parameters(self) -> tuple[int, int]:
        """The trainable and the frozen ones of the fullest rank."""
        fullest = max(self.counts, key=lambda each: each.dense + each.expert + each.frozen)
        return fullest.dense + fullest.expert, fullest.frozen


def plan_of(question: Question, found: Findings) -> Plan:
    warnings = list(question.warnings)
    for side in found.sides:
        warnings += report.warnings(side.budget)
    trainable, frozen = found.parameters
    assert question.spec.trainer is not None
    chosen = question.spec.trainer.actor.transformer.get("freeze_language_model")
    if frozen > trainable and not question.spec.rollout.lora and chosen is None:
        warnings.append(
            "Most of the model is frozen. Megatron-Bridge freezes some vision-language models by default. To train "
            f"the language model, add +{ROLES['actor']}.megatron.override_transformer_config."
            "freeze_language_model=False."
        )
    strategy = question.spec.trainer.actor.strategy
    if strategy != "megatron" and not strategy.startswith("fsdp"):
        warnings.append(f"The trainer is {strategy}, and its memory is counted as if it were FSDP.")
    return Plan(_figures(question, found, warnings), _text(question, found, warnings))


def _figures(question: Question, found: Findings, warnings: list[str]) -> dict[str, object]:
    """Where only the standalone side has engines, the keys that describe an engine are its own."""
    shared = found.shared
    standalone = found.standalone
    engines = standalone if standalone and question.spec.mode == NO_ENGINE else shared
    budget = engines.budget
    decision = budget.tightest
    short = found.failing[0].budget.shortfall if found.failing else None
    capacity = (standalone or shared).capacity
    peers = shared.budget.job.peers
    trainable, frozen = found.parameters
    phases = {}
    for name, usage in shared.phases.items():
        phases[name] = {part.name: _gib(part.nbytes) for part in usage.parts}
    return {
        "fits": short is None,
        "missing_bytes": short.nbytes if short else 0,
        "missing_for": short.where if short else None,
        "fits_with": found.remedy,
        "edits": question.edits,
        "gpu_memory_gib": _gib(budget.job.gpus[0].total),
        "gpu_memory_utilization": decision.fraction if engines.has_settings else None,
        "engine_weights_gib": _gib(budget.job.engine.weights),
        "kv_cache_gib": _gib(budget.kv_bytes(decision) if engines.has_settings else 0),
        "kv_cache_tokens": decision.tokens if engines.has_settings else 0,
        "held_sequences": capacity.held,
        "wanted_sequences": capacity.wanted,
        "layouts": [layout._asdict() for layout in capacity.layouts],
        "sleep": decision.sleep,
        "bucket_mb": budget.bucket / MIB,
        "exchange_channels": shared.budget.channels if peers.local else None,
        "exchange_local_peers": peers.local,
        "exchange_remote_peers": peers.remote,
        "trainable_parameters_per_rank": trainable,
        "frozen_parameters_per_rank": frozen,
        "kept_on_gpu": [f"{role} {kind}" for role, kind in KEEPING_ORDER if (role, kind) in shared.budget.offload.kept],
        "path": engines.traffic.path,
        "path_reason": engines.traffic.reason,
        "received_gib_per_rank": _gib(engines.traffic.received),
        "stock_received_gib_per_rank": _gib(engines.traffic.stock_received),
        "standalone_path": standalone and standalone.traffic.path,
        "standalone_received_gib_per_rank": standalone and _gib(standalone.traffic.received),
        "standalone_engine_weights_gib": standalone and _gib(standalone.budget.job.engine.weights),
        "phases_gib": phases,
        "host_gib_per_node": _gib(sum(part.nbytes for part in shared.budget.fullest_host)),
        "checkpoint_gib": _gib(found.checkpoint_bytes),
        "warnings": warnings,
    }


def _text(question: Question, found: Findings, warnings: list[str]) -> str:
    shared = found.shared
    hardware = question.hardware
    has_engine = question.spec.mode != NO_ENGINE
    trainable, frozen = found.parameters
    host = shared.budget.fullest_host
    of_the_host = f" of {hardware.host_gb:,g}" if hardware.host_gb else ""
    with_adapter = ", and the adapter" if question.spec.rollout.lora else ""
    lines = [
        f"{question.source.name} on {len(shared.budget.job.gpus)} GPUs of {hardware.gpu_gb:g} GB. Nothing here is "
        "measured: ~ marks an estimate, and the rest is computed.",
        "",
        _table(shared, _ALL_PHASES if has_engine else ("launch", "training", "sync")),
        "",
        f"Parameters on the fullest rank: {trainable / 1e6:,.1f}M trainable, {frozen / 1e6:,.1f}M frozen",
        f"Host: {report.gib(sum(part.nbytes for part in host))}{of_the_host} GiB a node = "
        + " + ".join(report.terms(host)),
        f"Checkpoint: {report.gib(found.checkpoint_bytes)} GiB{with_adapter}",
    ]
    if has_engine:
        lines += _engine_lines(shared)
    if found.standalone is not None:
        own = question.spec.rollout.own_nodes * question.spec.rollout.own_gpus_per_node
        table = _table(found.standalone, ("launch", "generation", "sync"))
        lines += ["", f"The rollout's own {own} GPUs:", "", table, "", *_engine_lines(found.standalone)]
    lines += [f"Warning: {warning}" for warning in warnings]
    if question.edits:
        lines += ["", "This is the plan of your job with these edits:", *(f"- {edit}" for edit in question.edits)]
    lines.append("")
    for side in found.failing:
        where = " on the rollout's own GPUs" if side is found.standalone else ""
        lines.append(f"It does not fit{where}. {report.trouble(side.budget)}")
    if found.failing:
        lines.append(report.remedy(found.remedy))
    else:
        lines.append("With those edits, it fits." if question.edits else "It fits.")
    return "\n".join(lines)


def _table(side: Budgeted, shown: tuple[str, ...]) -> str:
    phases = {name: usage for name, usage in side.phases.items() if name in shown}
    bases = {}
    sizes = []
    for usage in phases.values():
        bases.update({part.name: part.basis for part in usage.parts if part.nbytes})
        sizes.append({part.name: part.nbytes for part in usage.parts})
    rows = [["GiB on the tightest GPU", *phases]]
    for name in sorted(bases, key=bases.__getitem__):
        cells = []
        for phase in sizes:
            cells.append(f"{phase[name] / GIB:.1f}" if name in phase else "")
        rows.append([f"{name} {report.mark(bases[name])}", *cells])
    total = report.gib(side.budget.job.gpus[0].total)
    rows.append([f"to spare, of {total}", *(f"{usage.spare / GIB:.1f}" for usage in phases.values())])
    rows.append(["rank", *(str(usage.rank) for usage in phases.values())])
    return text_table(rows)


def _engine_lines(side: Budgeted) -> list[str]:
    path, reason, received, stock_received = side.traffic
    why = f" ({reason})" if reason else ""
    lines = [
        f"Sync: {path}{why}. Each rank receives {report.gib(received)} GiB; "
        f"with stock verl, {report.gib(stock_received)} GiB."
    ]
    if side.has_settings:
        lines += ["Settings:", *report.decisions(side.budget), *_capacity_lines(side.capacity)]
    return lines


def _capacity_lines(capacity: Capacity) -> list[str]:
    if not (capacity.held or capacity.layouts):  # the verdict says why
        return []
    lines = [
        f"Sequences: the caches hold {capacity.held:,} of full length, and the job wants {capacity.wanted:,} at once."
    ]
    if capacity.layouts:
        lines[0] += " These layouts hold more:"
    for layout in capacity.layouts:
        lines.append(f"  {layout.sequences:,} with {layout.description}: {' '.join(layout.overrides)}")
    return lines


def _gib(nbytes: int) -> float:
    return round(nbytes / GIB, 6)
