"""What stays on the GPU, and which of the trainer's transfers overlap. Both get only what the KV cache has left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from verl_sglang_fast.memory.job import KEEPING_ORDER, OPTIMIZER, PARAMETERS, Job, OffloadPlan, TrainerPart
from verl_sglang_fast.memory.phases import Choices, distinct_gpus, phases


def plan_offload(job: Job, replicas: Mapping[range, Choices]) -> OffloadPlan:
    """`replicas` has each one's ranks, and its other settings."""
    plan = OffloadPlan()
    offloadable = offloaded_by_us(job)
    if not offloadable or not job.training_is_known:
        return plan
    cases = {(gpu, choices) for ranks, choices in replicas.items() for gpu in distinct_gpus(job, ranks)}

    def spares(trial: OffloadPlan) -> list[int]:
        found = [phases(job, gpu, 0, replace(choices, offload=trial)) for gpu, choices in cases]
        return [usage.spare for each in found for usage in each.values()]

    # A job starts even if training is short with every sequence at its longest. Then that must get no shorter.
    least = [min(0, spare) for spare in spares(plan)]

    def if_it_fits(trial: OffloadPlan) -> OffloadPlan:
        fits = all(spare >= floor for spare, floor in zip(spares(trial), least, strict=True))
        return trial if fits else plan

    for part in KEEPING_ORDER:
        if job.chooses_offload and part in offloadable:
            plan = if_it_fits(replace(plan, kept=plan.kept | {part}))
    leaving = offloadable - plan.kept
    if job.steps_in_order:
        if any(part.kind == PARAMETERS for part in leaving):
            plan = if_it_fits(replace(plan, prefetch=True))
        for role in ("actor", "critic"):
            if (role, OPTIMIZER) in leaving:
                plan = if_it_fits(replace(plan, late=plan.late | {role}))
    return plan


def offloaded_by_us(job: Job) -> set[TrainerPart]:
    """The parts that would leave the GPU, if every rank that has them can offload them itself."""
    ours = set()
    verls = set()
    for model in {model for gpu in job.gpus for model in gpu.models}:
        for kind, nbytes in model.leaving().items():
            if nbytes and kind in model.ours:
                ours.add(TrainerPart(model.role, kind))
            elif nbytes:
                verls.add(TrainerPart(model.role, kind))
    return ours - verls
