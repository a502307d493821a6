"""Work out a job's plan from the measurements of its models. It imports none of the stack."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from verl_sglang_fast.cli.plan.capacity import capacity_of, other_layouts
from verl_sglang_fast.cli.plan.checkpoint_size import checkpoint_bytes
from verl_sglang_fast.cli.plan.measurements import Measurements, Shape, Traced
from verl_sglang_fast.cli.plan.question import Budgeted, Capacity, Plan, Question, Traffic
from verl_sglang_fast.cli.plan.results import Findings, plan_of
from verl_sglang_fast.cli.plan.standalone import budget_standalone
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.autotune.tuner import Tuner
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.path import PathChoice, choose_path, standalone_job
from verl_sglang_fast.glue.verl.server_arguments import server_arguments
from verl_sglang_fast.glue.verl.spec import NO_ENGINE, JobSpec, ModelSpec, TrainerSpec
from verl_sglang_fast.glue.verl09.trainer.offload_mode import expected_offloadable
from verl_sglang_fast.memory.estimates import usable_bytes
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.options import PREFIX

_ESTIMATED = ("moe_enable_deepep", "moe_token_dispatcher_type")
"""They need DeepEP, change no parameter, and are in the budget's estimates."""


def make_plan(question: Question, measured: Measurements) -> Plan:
    spec = question.spec
    trainer = question.spec.trainer
    hardware = question.hardware
    assert trainer is not None
    for name in measured.unknown_arguments(sorted(spec.rollout.sglang_arguments)):
        raise ConfigError(f"SGLang has no argument {name}. Correct {ROLLOUT}.engine_kwargs.sglang.{name}.")
    counts, shape, uncounted = _actor(spec, trainer.actor, measured)
    arguments = server_arguments(spec, question.fields)
    footprint = measured.engine(arguments)

    apart = standalone_job(spec)[1]
    choice = apart if spec.mode == NO_ENGINE else choose_path(spec)
    if shape is None:
        traced = Traced(2 * measured.parameter_count())
    else:
        traced = measured.trace(shape, arguments if choice.path == "direct" else None)
    carried = _traffic(spec, choice, traced, footprint)
    if carried.path != "direct" and spec.rollout.options.path == "direct" and not spec.rollout.own_nodes:
        raise ConfigError(f"direct cannot be used ({carried.reason}). Set {PREFIX}.path=auto to allow stream.")

    host_limit = None if hardware.host_gb is None else int(hardware.host_gb * GIB)
    tuner = Tuner(spec, _snapshots(question, trainer, counts), question.fields, measured.engine, host_limit)
    budget = tuner.budget()
    budget = replace(budget, job=replace(budget.job, uncounted=(*budget.job.uncounted, *uncounted)))
    capacity = Capacity(0, 0)
    if spec.mode != NO_ENGINE:
        capacity = capacity_of(spec, budget, question.fields, trainer.ranks, footprint, tuner.budget)
    shared = Budgeted(budget, tuner.remedy() if budget.shortfall else None, carried, capacity)

    standalone = None
    if spec.rollout.own_nodes:
        if apart.path != "direct":
            carried = Traffic(apart.path, apart.reason, traced.exported, traced.exported)
        standalone = budget_standalone(spec, question.fields, usable_bytes(hardware.gpu_gb), measured.engine, carried)
    if measured.builds:  # so that a next question, such as one with longer responses, needs no imports
        for _, changed in other_layouts(spec, question.fields, trainer.ranks, footprint):
            with suppress(ConfigError):
                measured.engine(server_arguments(changed, question.fields))
    checkpoint = checkpoint_bytes(spec, traced.exported // 2, counts)
    return plan_of(question, Findings(counts, checkpoint, shared, standalone))


def _actor(
    spec: JobSpec, actor: ModelSpec, measured: Measurements
) -> tuple[list[ParameterCounts], Shape | None, list[str]]:
    """Each rank's parameters, Megatron's layout, and the overrides that those leave out."""
    shape = None
    uncounted = []
    if actor.is_megatron:
        shape = {name: getattr(actor, name) for name in ("tp", "pp", "ep", "etp", "cp", "vpp")}
        overrides = {key: value for key, value in actor.transformer.items() if not key.startswith("recompute")}
        shape.update(transformer=overrides, mtp=actor.has_mtp)
        stages = measured.stages(shape)
        for name, cause in stages.left_out.items():
            del overrides[name]
            if name not in _ESTIMATED:
                uncounted.append(f"override_transformer_config.{name} ({cause})")
        ranks = [counts for counts in stages.counts for _ in range(actor.ranks // actor.pp)]
    else:
        shards = actor.fsdp_size if 0 < actor.fsdp_size < actor.ranks else actor.ranks
        ranks = [ParameterCounts(measured.parameter_count() // shards)] * actor.ranks
    if spec.rollout.lora:  # the adapters themselves are too small to count
        ranks = [replace(each, dense=0, expert=0, frozen=each.dense + each.expert + each.frozen) for each in ranks]
    return ranks, shape, uncounted


def _traffic(spec: JobSpec, choice: PathChoice, traced: Traced, footprint: EngineFootprint) -> Traffic:
    """`choice` is the path that the settings allow."""
    whole = traced.exported
    if spec.rollout.lora == "adapter":
        slots = spec.rollout.sglang_arguments.get("max_loras_per_batch") or 1
        adapter = footprint.adapter // slots * spec.rollout.engine_size
        return Traffic(choice.path, f"{choice.reason}, so after the first sync only that travels", adapter, adapter)
    if choice.path != "direct":
        return Traffic(choice.path, choice.reason, whole, whole)
    if traced.obstacle:
        return Traffic("stream", traced.obstacle, whole, whole)
    if traced.received is None:
        return Traffic("direct", "if the launch can trace it; plan traces only Megatron", footprint.weights, whole)
    return Traffic("direct", None, traced.received, whole)


def _snapshots(question: Question, trainer: TrainerSpec, counts: list[ParameterCounts]) -> list[GpuSnapshot]:
    """A critic is taken to be of the actor's size."""
    card = usable_bytes(question.hardware.gpu_gb)
    joined = question.hardware.nvlink_gpus
    offloadable = expected_offloadable(question.spec)
    snapshots = []
    for rank, held in enumerate(counts):
        host = str(rank // trainer.gpus_per_node)
        domain = str(rank // joined) if joined else None
        snapshots.append(GpuSnapshot(host, card, None, dict.fromkeys(trainer.roles, held), None, offloadable, domain))
    return snapshots
