"""Measure the GPUs and settle each replica's memory, before SGLang starts."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.device import get_torch_device, get_visible_devices_keyword
from verl.utils.fs import copy_to_local

from verl_sglang_fast.errors import ConfigError, describe
from verl_sglang_fast.glue.common.config import DEFAULT_FRACTION, users_fraction
from verl_sglang_fast.glue.common.fitting import Fitting
from verl_sglang_fast.glue.common.setup import Setup
from verl_sglang_fast.glue.common.sizing import fixed_sleep
from verl_sglang_fast.glue.verl09.workers import training_engines
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.budget import Budget
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.job import MIB
from verl_sglang_fast.memory.survey import Reading, Share, Weighing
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


@dataclass(frozen=True)
class _Outcome:
    launches: list[Launch]
    block: str = ""
    cautions: tuple[str, ...] = ()
    refusal: str | None = None


@dataclass(frozen=True)
class Tuning:
    """A decision that is still being made, while the servers' actors import SGLang. Any process may wait for it."""

    outcome: Any

    async def launch(self, number: int) -> Launch:
        outcome: _Outcome = await self.outcome
        if outcome.refusal:
            raise ConfigError(outcome.refusal)
        return outcome.launches[number]

    async def log(self) -> None:
        outcome: _Outcome = await self.outcome
        if outcome.block:
            logger.info(outcome.block)
        for caution in outcome.cautions:
            logger.warning("sglang_fast: %s", caution)


async def tune(setup: Setup, workers: list[Any]) -> Tuning:
    """It has one launch for each run of `engine_size` workers."""
    surveys = await asyncio.gather(*(worker.__ray_call__.remote(_survey, bool(setup.job)) for worker in workers))
    readings, places = zip(*surveys, strict=True)
    node, devices = places[0]
    variables = {**dict.fromkeys(get_platform().ray_noset_envvars(), "1"), get_visible_devices_keyword(): devices}
    # A process of its own, since weighing replaces SGLang's global state. It ends with the call, and frees the GPU.
    return Tuning(
        ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_settle)
        .options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False), runtime_env={"env_vars": variables})
        .remote(setup, readings)
    )


def _survey(actor: Any, with_trainer: bool) -> tuple[Reading, tuple[str, str]]:
    """Runs in each worker."""
    shares = {}
    for role, engine in training_engines(actor).items() if with_trainer else ():
        if isinstance(engine.module, list):
            from megatron.core import parallel_state

            shares[role] = Share.of(engine.module, parallel_state.get_pipeline_model_parallel_rank())
        else:
            shares[role] = Share.of([engine.module])
    get_torch_device().empty_cache()
    free, total = get_torch_device().mem_get_info()
    reading = Reading(ray.util.get_node_ip_address(), total, free, shares, measure_host())
    return reading, (ray.get_runtime_context().get_node_id(), os.environ[get_visible_devices_keyword()])


def _settle(setup: Setup, readings: list[Reading]) -> _Outcome:
    from transformers import PreTrainedConfig

    folder = copy_to_local(setup.model.path, use_shm=setup.model.get("use_shm", False))
    fields = PreTrainedConfig.get_config_dict(folder)[0]
    options, arguments = Options.from_custom(setup.rollout.get("custom")), setup.unquantised(fields)
    notes = ("The model's files are in FP8, and the engine holds it unquantised, as the trainer does.",) * bool(
        arguments
    )

    def weigh(server_arguments: dict[str, Any]) -> Weighing:
        from verl_sglang_fast.glue import sglang_meta

        return sglang_meta.weigh_or_explain(folder, server_arguments)[1]

    fitting = Fitting(setup, readings, fields, weigh)
    try:
        budget = fitting.budget()
    except Exception as error:  # a job that stock verl can run must not fail for want of a budget
        fraction = users_fraction(setup.rollout) or DEFAULT_FRACTION
        sleep = fixed_sleep(setup)[0] or ("backup" if setup.why_stock else "drop")
        launch = Launch({**arguments, "mem_fraction_static": fraction}, replace(options, sleep=sleep))
        caution = f"Memory is not tuned ({describe(error)}). The fraction is {fraction:g}, and sleep={sleep}."
        return _Outcome([launch] * (len(readings) // setup.engine_size), cautions=(*notes, caution))
    return _outcome(fitting, budget, options, arguments, notes)


def _outcome(
    fitting: Fitting, budget: Budget, options: Options, arguments: dict[str, Any], notes: tuple[str, ...]
) -> _Outcome:
    cautions = (*notes, *report.cautions(budget))
    if budget.shortfall:
        trouble = f"{report.trouble(budget)} {report.remedy(fitting.remedy())}"
        if budget.shortfall.certain:
            return _Outcome([], refusal=f"This job cannot fit its GPUs. {trouble}")
        cautions = (f"By our estimates (~) this job will run out of GPU memory. {trouble}", *cautions)
    if not fitting.setup.why_stock:
        options = replace(options, bucket_mb=budget.bucket / MIB)
    launches = []
    for decision in budget.decisions:
        sizes = {"mem_fraction_static": decision.fraction}
        if decision.capped:
            sizes["max_total_tokens"] = decision.tokens
        chosen = replace(options, sleep=decision.sleep)
        launches.append(Launch({**arguments, **sizes}, chosen, report.is_uneven(decision), budget.job.engine.weights))
    block = "\n".join(["sglang_fast: memory for each GPU (~ marks an estimate)", *report.decisions(budget)])
    return _Outcome(launches, block, cautions)
