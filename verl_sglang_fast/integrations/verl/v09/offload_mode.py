"""What the option `offload` comes to in a job, as far as its settings tell."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from verl_sglang_fast.integrations.seam import OFFLOAD
from verl_sglang_fast.integrations.verl.spec import JobSpec
from verl_sglang_fast.integrations.verl.stack import is_available
from verl_sglang_fast.memory.job import GRADIENTS, OPTIMIZER, PARAMETERS, TrainerPart

_UNQUANTISED_MOMENTS = (4, 6, 8)
"""Bytes of both together."""


class OffloadMode(NamedTuple):
    mode: str
    reason: str | None = None
    """Why that is not the user's choice, if it makes a difference to this job."""


def choose_offload(job: JobSpec) -> OffloadMode:
    wanted, trainer = job.rollout.options.offload, job.trainer
    if wanted == "stock" or trainer is None:
        return OffloadMode("stock")
    actor = trainer.actor
    reason = None
    if not actor.is_megatron:
        reason = f"the trainer is {actor.strategy}, and not Megatron"
    elif not is_available(OFFLOAD):
        reason = "the installed code lacks something that our moves need"
    if reason:
        matters = wanted == "auto" or actor.param_offload or actor.optimizer_offload
        return OffloadMode("stock", reason if matters else None)
    if wanted == "auto" and not trainer.shares_gpus:
        return OffloadMode("flags", "no engine shares the trainer's GPUs")
    return OffloadMode(wanted)


def expected_movable(job: JobSpec, roles: Iterable[str]) -> frozenset[TrainerPart]:
    """For `plan`. A launch asks the models themselves."""
    if job.trainer is None or choose_offload(job).mode == "stock":
        return frozenset()
    parts = set()
    for role in roles:
        model = job.trainer.models[role]
        optimizer = model.optimizer
        if not model.is_megatron or model.quantised_by:
            continue
        if role == "ref":
            parts.add(TrainerPart(role, PARAMETERS))
        elif optimizer.distributed and not (model.megatron_fsdp or model.registers_buffers):
            parts |= {TrainerPart(role, PARAMETERS), TrainerPart(role, GRADIENTS)}
            plain_adam = optimizer.name == "adam" and optimizer.moments_itemsize in _UNQUANTISED_MOMENTS
            if plain_adam and not optimizer.host_fraction:
                parts.add(TrainerPart(role, OPTIMIZER))
    return frozenset(parts)
