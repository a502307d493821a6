"""From the snapshots of the GPUs to each replica's settings, and what to tell the user about them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verl_sglang_fast.errors import ConfigError, describe
from verl_sglang_fast.glue.verl.autotune.sizing import fixed_sleep
from verl_sglang_fast.glue.verl.autotune.tuner import Measure, Tuner
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.server_arguments import our_arguments, unquantized_arguments
from verl_sglang_fast.glue.verl.spec import DEFAULT_FRACTION, JobSpec
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.budget import Budget
from verl_sglang_fast.memory.inputs import GpuSnapshot
from verl_sglang_fast.memory.job import MIB, OffloadPlan
from verl_sglang_fast.options import Options
from verl_sglang_fast.transport.nccl_memory import USUAL_ROOM

START_UP = "start-up (memory is for each GPU, and ~ marks an estimate)"
"""The title of the block."""


@dataclass(frozen=True)
class Launch:
    """For one replica."""

    arguments: dict[str, Any]
    """For SGLang, on top of the user's."""
    options: Options
    """With `sleep` decided."""
    uneven: bool = False
    weights: int = 0
    """Their bytes, if known."""
    token_bytes: int = 0
    activations: int = 0
    """The engine's, by our estimate."""
    offload: OffloadPlan = field(default_factory=OffloadPlan)
    settings: Mapping[str, str] = field(default_factory=dict)
    """The budget's lines of the start-up block."""
    exchange_room: int = USUAL_ROOM


@dataclass(frozen=True)
class Outcome:
    launches: list[Launch]
    warnings: tuple[str, ...] = ()
    refusal: str | None = None

    def launch(self, number: int) -> Launch:
        if self.refusal:
            raise ConfigError(self.refusal)
        return self.launches[number]

    def warn(self) -> None:
        for warning in self.warnings:
            logger.warning("sglang_fast: %s", warning)


def decide_launch(
    spec: JobSpec, snapshots: Sequence[GpuSnapshot], fields: Mapping[str, Any], measure: Measure
) -> Outcome:
    """`fields` are the model's config.json."""
    tuner = Tuner(spec, snapshots, fields, measure)
    arguments = our_arguments(spec, fields)
    try:
        budget = tuner.budget()
    except Exception as error:  # a job that stock verl can run must not fail for want of a budget
        outcome = _untuned(spec, len(snapshots), arguments, describe(error))
    else:
        outcome = _tuned(tuner, budget, arguments)
    if unquantized_arguments(spec, fields):
        note = "The model's files are in FP8, and the engine holds it unquantized, as the trainer does."
        outcome = replace(outcome, warnings=(note, *outcome.warnings))
    return outcome


def _untuned(spec: JobSpec, ranks: int, arguments: Mapping[str, object], cause: str) -> Outcome:
    """The fraction is then the config's own number. We never make one up."""
    rollout = spec.rollout
    if rollout.needs_tuning:
        remedy = f"Set {ROLLOUT}.gpu_memory_utilization to a number, such as 0.7."
        return Outcome([], refusal=f"gpu_memory_utilization=auto cannot be worked out ({cause}). {remedy}")
    fraction = rollout.fraction or DEFAULT_FRACTION
    sleep = fixed_sleep(spec)[0] or ("backup" if spec.why_not_drop else "drop")
    launch = Launch({**arguments, "mem_fraction_static": fraction}, replace(rollout.options, sleep=sleep))
    warning = (
        f"Memory is neither tuned nor checked ({cause}). gpu_memory_utilization stays at your config's {fraction:g}, "
        f"and sleep={sleep}. If the job runs out of memory or its KV cache is too small, set another fraction."
    )
    return Outcome([launch] * (ranks // rollout.engine_size), warnings=(warning,))


def _tuned(tuner: Tuner, budget: Budget, arguments: Mapping[str, object]) -> Outcome:
    warnings = report.warnings(budget)
    if budget.shortfall:
        trouble = f"{report.trouble(budget)} {report.remedy(tuner.remedy())}"
        if budget.shortfall.certain:
            return Outcome([], refusal=f"This job cannot fit its GPUs. {trouble}")
        warnings.insert(0, f"By our estimates (~) this job will run out of GPU memory. {trouble}")
    options = tuner.spec.rollout.options
    if tuner.spec.gets_syncs:
        options = replace(options, bucket_mb=budget.bucket / MIB)
    launches = []
    engine = budget.job.engine
    settings = report.settings(budget)
    for decision in budget.decisions:
        sizes = {"mem_fraction_static": decision.fraction}
        if decision.capped:
            sizes["max_total_tokens"] = decision.tokens
        chosen = replace(options, sleep=decision.sleep, staging_mb=decision.staging / MIB)
        uneven = report.is_uneven(decision)
        figures = engine.weights, engine.token_bytes, engine.activations
        launch = Launch({**arguments, **sizes}, chosen, uneven, *figures, budget.offload, settings)
        launches.append(replace(launch, exchange_room=budget.exchange_room))
    return Outcome(launches, tuple(warnings))
