"""How many sequences the engines' caches hold, and the layouts on the same GPUs that hold more."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from verl_sglang_fast.cli.plan.question import Capacity, Layout
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.autotune.tuner import Change, as_overrides, is_valid, may_take_fp8, own_fraction_removed
from verl_sglang_fast.glue.verl.division import model_numbers
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import JobSpec, RolloutSpec
from verl_sglang_fast.memory.budget import Budget
from verl_sglang_fast.memory.inputs import EngineFootprint

_WORTHWHILE = 1.1
"""A dearer layout must hold this many times as much."""
_MOST_LAYOUTS = 5
_LARGEST_ENGINE = 64
"""Unless the job's is larger. Beyond it, a token spends its time between the nodes."""
_DP_ATTENTION = "enable_dp_attention"


def capacity_of(
    spec: JobSpec,
    budget: Budget,
    fields: Mapping[str, Any],
    gpus: int,
    footprint: EngineFootprint,
    budget_of: Callable[[JobSpec], Budget],
) -> Capacity:
    """The engines have that many `gpus`. A job that does not fit needs a remedy first, and gets no layouts."""
    assert spec.origin is not None
    held = _held(spec, budget, gpus)
    wanted = _wanted(spec, gpus)
    if budget.shortfall:
        return Capacity(held, wanted)
    layouts: list[Layout] = []
    best = held
    for change, changed in other_layouts(spec, fields, gpus, footprint):
        if best >= wanted:
            break
        running = ceil(wanted / (gpus // changed.rollout.engine_size))
        if running > (spec.rollout.max_num_seqs or running):  # fewer engines must each take more
            change[f"{ROLLOUT}.max_num_seqs"] = running
            changed = replace(changed, rollout=replace(changed.rollout, max_num_seqs=running))
        try:
            other = budget_of(changed)
        except ConfigError:  # SGLang cannot split the model that way
            continue
        sequences = 0 if other.shortfall else _held(changed, other, gpus)
        if sequences >= min(wanted, _WORTHWHILE * best) and sequences > best:
            best = sequences
            layouts.append(Layout(as_overrides([change], spec.origin), sequences, _describe(changed.rollout)))
    return Capacity(held, wanted, _some_of(layouts))


def other_layouts(
    spec: JobSpec, fields: Mapping[str, Any], gpus: int, footprint: EngineFootprint
) -> Iterator[tuple[Change, JobSpec]]:
    """From cheap to dear: FP8 changes what is sampled, and a larger engine waits more for its collectives."""
    rollout = spec.rollout
    if rollout.disaggregated_sizes:
        return
    auto = {key: value for change in own_fraction_removed(rollout) for key, value in change.items()}
    if auto:
        arguments = {name: value for name, value in rollout.sglang_arguments.items() if name != "mem_fraction_static"}
        rollout = replace(rollout, fraction=None, sglang_arguments=arguments)
        yield dict(auto), replace(spec, rollout=rollout)
    numbers = model_numbers(fields)
    in_fp8 = not rollout.quantization and not rollout.lora and may_take_fp8(fields)
    for quantization in (rollout.quantization, "fp8") if in_fp8 else (rollout.quantization,):
        for size, groups in _splits(rollout, gpus, numbers, footprint):
            wishes = (size, 1) if rollout.ep > 1 else (1, size)
            for experts in wishes if numbers["experts"] else (1,):
                changed = _with_layout(rollout, size, groups, experts, quantization)
                if is_valid(replace(spec, rollout=changed), fields):
                    if changed != rollout:
                        yield {**auto, **_settings_of(changed, rollout)}, replace(spec, rollout=changed)
                    break


def _splits(
    rollout: RolloutSpec, gpus: int, numbers: Mapping[str, int], footprint: EngineFootprint
) -> Iterator[tuple[int, int]]:
    """Each engine's size, and its groups of DP attention. Those help only while ranks would hold the same heads."""
    distinct_heads = 1 if "kv_lora_rank" in numbers else numbers.get("num_key_value_heads", gpus)
    for size in range(1, min(gpus, max(_LARGEST_ENGINE, rollout.engine_size)) + 1):
        if gpus % size or 4 * size < rollout.engine_size:
            continue
        yield size, 1
        for groups in range(2, size // distinct_heads + 1) if footprint.splits_attention else ():
            if size % groups == 0:
                yield size, groups


def _with_layout(rollout: RolloutSpec, size: int, groups: int, experts: int, quantization: str | None) -> RolloutSpec:
    arguments = dict(rollout.sglang_arguments)
    if groups > 1 or _DP_ATTENTION in arguments:
        arguments[_DP_ATTENTION] = groups > 1
    return replace(
        rollout, tp=size // groups, dp=groups, ep=experts, quantization=quantization, sglang_arguments=arguments
    )


def _settings_of(changed: RolloutSpec, before: RolloutSpec) -> Change:
    settings: Change = {
        f"{ROLLOUT}.tensor_model_parallel_size": changed.tp,
        f"{ROLLOUT}.data_parallel_size": changed.dp,
        f"{ROLLOUT}.expert_parallel_size": changed.ep,
    }
    if _DP_ATTENTION in changed.sglang_arguments:
        settings[f"{ROLLOUT}.engine_kwargs.sglang.{_DP_ATTENTION}"] = changed.sglang_arguments[_DP_ATTENTION]
    if changed.quantization != before.quantization:
        settings[f"{ROLLOUT}.quantization"] = changed.quantization
    return settings


def _held(spec: JobSpec, budget: Budget, gpus: int) -> int:
    """A budget may have one replica that stands for all."""
    fitting = [decision for decision in budget.decisions if decision.phases["generation"].spare >= 0]
    in_each_group = sum(decision.tokens // budget.job.sequence_tokens for decision in fitting)
    replicas = gpus // spec.rollout.engine_size
    return in_each_group * spec.rollout.attention_groups * replicas // len(budget.decisions)


def _wanted(spec: JobSpec, gpus: int) -> int:
    """A step's samples, as far as `max_num_seqs` lets them run at once."""
    assert spec.trainer is not None
    samples = max(spec.trainer.prompts_per_step, spec.trainer.actor.mini_batch) * spec.rollout.samples
    return min(samples, (spec.rollout.max_num_seqs or samples) * (gpus // spec.rollout.engine_size))


def _describe(rollout: RolloutSpec) -> str:
    words = [f"engines of {rollout.engine_size} GPU{'s' * (rollout.engine_size > 1)}"]
    if rollout.attention_groups > 1:
        words.append(f"DP attention in {rollout.attention_groups} groups")
    if rollout.ep > 1:
        words.append("expert parallelism")
    if rollout.quantization:
        words.append(rollout.quantization.upper())
    return ", ".join(words)


def _some_of(layouts: list[Layout]) -> list[Layout]:
    """They come in rising order. The cheapest stays, and so does the best of those that sample as the job does."""
    unquantized = []
    for layout in layouts:
        if not any("quantization" in each for each in layout.overrides):
            unquantized.append(layout)
    kept = [*layouts[:1], *unquantized[-1:]]
    others = [layout for layout in reversed(layouts) if layout not in kept]
    kept += others[: _MOST_LAYOUTS - len(kept)]
    return [layout for layout in reversed(layouts) if layout in kept]
