"""From a survey of the GPUs to each replica's settings, and what to tell the user about them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from verl_sglang_fast.errors import ConfigError, describe
from verl_sglang_fast.integrations.verl.autotune.sizing import fixed_sleep
from verl_sglang_fast.integrations.verl.autotune.tuner import Tuner
from verl_sglang_fast.integrations.verl.config import DEFAULT_FRACTION, users_fraction
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.budget import Budget
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot
from verl_sglang_fast.memory.job import MIB
from verl_sglang_fast.options import Options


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


@dataclass(frozen=True)
class Outcome:
    launches: list[Launch]
    block: str = ""
    warnings: tuple[str, ...] = ()
    refusal: str | None = None

    def launch(self, number: int) -> Launch:
        if self.refusal:
            raise ConfigError(self.refusal)
        return self.launches[number]

    def log(self) -> None:
        if self.block:
            logger.info(self.block)
        for warning in self.warnings:
            logger.warning("sglang_fast: %s", warning)


def may_exchange(setup: Setup) -> bool:
    """Whether the trainer's ranks may come to send each other weights, for which they need a communicator."""
    if setup.job is None or setup.why_stream:
        return False
    return Options.from_custom(setup.rollout.get("custom")).path != "stream"


def settle(
    setup: Setup,
    snapshots: Sequence[GpuSnapshot],
    fields: Mapping[str, Any],
    measure: Callable[[dict[str, Any]], EngineFootprint],
) -> Outcome:
    """`fields` are the model's config.json, and `measure` takes SGLang's arguments."""
    options, arguments = Options.from_custom(setup.rollout.get("custom")), setup.unquantised(fields)
    notes = ("The model's files are in FP8, and the engine holds it unquantised, as the trainer does.",) * bool(
        arguments
    )
    tuner = Tuner(setup, snapshots, fields, measure)
    try:
        budget = tuner.budget()
    except Exception as error:  # a job that stock verl can run must not fail for want of a budget
        fraction = users_fraction(setup.rollout) or DEFAULT_FRACTION
        sleep = fixed_sleep(setup)[0] or ("backup" if setup.why_not_drop else "drop")
        launch = Launch({**arguments, "mem_fraction_static": fraction}, replace(options, sleep=sleep))
        warning = f"Memory is not tuned ({describe(error)}). The fraction is {fraction:g}, and sleep={sleep}."
        return Outcome([launch] * (len(snapshots) // setup.engine_size), warnings=(*notes, warning))
    return _outcome(tuner, budget, options, arguments, notes)


def _outcome(
    tuner: Tuner, budget: Budget, options: Options, arguments: dict[str, Any], notes: tuple[str, ...]
) -> Outcome:
    warnings = (*notes, *report.warnings(budget))
    if budget.shortfall:
        trouble = f"{report.trouble(budget)} {report.remedy(tuner.remedy())}"
        if budget.shortfall.certain:
            return Outcome([], refusal=f"This job cannot fit its GPUs. {trouble}")
        warnings = (f"By our estimates (~) this job will run out of GPU memory. {trouble}", *warnings)
    if tuner.setup.gets_syncs:
        options = replace(options, bucket_mb=budget.bucket / MIB)
    launches, engine = [], budget.job.engine
    for decision in budget.decisions:
        sizes = {"mem_fraction_static": decision.fraction}
        if decision.capped:
            sizes["max_total_tokens"] = decision.tokens
        chosen = replace(options, sleep=decision.sleep)
        uneven = report.is_uneven(decision)
        launches.append(Launch({**arguments, **sizes}, chosen, uneven, engine.weights, engine.token_bytes))
    block = "\n".join(["sglang_fast: memory for each GPU (~ marks an estimate)", *report.decisions(budget)])
    return Outcome(launches, block, warnings)
