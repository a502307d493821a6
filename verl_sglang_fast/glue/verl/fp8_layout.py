"""Whether an FP8 engine's shards are whole blocks. SGLang finds out minutes after the start, and names no remedy."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from verl_sglang_fast.glue.verl.division import model_numbers, undivided_engine
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import JobSpec, RolloutSpec

_BLOCK = 128
_LARGEST_ENGINE = 64
WHOLE_SHARED_EXPERTS = "SGLANG_SHARED_EXPERT_TP1"
_TRUE_TO_SGLANG = ("true", "1", "yes", "y")


def cut_blocks(job: JobSpec, fields: Mapping[str, Any], variables: Mapping[str, str] = os.environ) -> str | None:
    """A message if the layout cuts a block, with the sizes that work.

    `fields` are the model's config.json, and `variables` the engine's environment.
    """
    assert job.trainer is not None
    rollout = job.rollout
    numbers = model_numbers(fields)
    shared_whole = variables.get(WHOLE_SHARED_EXPERTS, "").lower() in _TRUE_TO_SGLANG
    cuts = list(_cuts(rollout, numbers, shared_whole)) if rollout.quantization == "fp8" else []
    if not cuts:
        return None
    whole: list[str] = []
    apart: list[str] = []
    for tp in range(1, _LARGEST_ENGINE + 1):
        for ep, found in ((1, whole), (tp * rollout.dp, apart)):
            trial = replace(rollout, tp=tp, ep=ep)
            if not any(chain(_cuts(trial, numbers, shared_whole), undivided_engine(trial, job.trainer, numbers))):
                found.append(str(tp))
                break
    remedies = []
    if whole:
        remedies.append(f"{' or '.join(whole)} with expert_parallel_size=1")
    if apart:
        remedies.append(f"{' or '.join(apart)} with expert_parallel_size equal to the engine's size")
    remedy = f"Set {ROLLOUT}.tensor_model_parallel_size to {', or to '.join(remedies)}."
    if not remedies:
        remedy = "No size works for this model. Name these layers in SGLANG_FP8_IGNORED_LAYERS, or do not quantize."
    return f"FP8 comes in blocks of {_BLOCK}, and each rank of this engine would hold {' and '.join(cuts)}. {remedy}"


def _cuts(rollout: RolloutSpec, numbers: Mapping[str, int], shared_whole: bool) -> Iterator[str]:
    for what, width in _shard_widths(rollout, numbers, shared_whole).items():
        if width % _BLOCK:
            yield f"{width} columns of {what}"


def _shard_widths(rollout: RolloutSpec, numbers: Mapping[str, int], shared_whole: bool) -> dict[str, int]:
    size = rollout.engine_size
    given = rollout.sglang_arguments
    attention = size // rollout.attention_groups
    heads = numbers.get("num_attention_heads", 0)
    expert = numbers.get("moe_intermediate_size", 0)
    widths = {}  # a linear layer that a rank holds whole may end in part of a block
    if "kv_lora_rank" in numbers and attention > 1:
        plain, rotary, value = (numbers.get(f"{kind}_head_dim", 0) for kind in ("qk_nope", "qk_rope", "v"))
        widths["the queries"] = heads // attention * (plain + rotary)
        widths["the values"] = heads // attention * value
    elif "kv_lora_rank" not in numbers and heads and attention > 1:
        head = numbers.get("head_dim") or numbers.get("hidden_size", 0) // heads
        widths["the queries"] = heads // attention * head
        widths["the keys"] = max(1, numbers.get("num_key_value_heads", heads) // attention) * head
    dense_size = given.get("moe_dense_tp_size") or size
    if dense_size > 1 and (not numbers["experts"] or "first_k_dense_replace" in numbers):
        widths["a dense layer"] = numbers.get("intermediate_size", 0) // dense_size
    if numbers["experts"]:
        widths["an expert"] = expert * rollout.ep // size
        stays_whole = shared_whole or given.get("moe_a2a_backend", "none") != "none"
        shared = numbers.get("shared_expert_intermediate_size") or numbers.get("n_shared_experts", 0) * expert
        if size > 1 and not stays_whole:
            widths["the shared experts"] = shared // size
    return widths
