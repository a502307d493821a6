"""Whether a job's layouts divide its GPUs and its model. Megatron and SGLang find out minutes after the start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import ROLES, JobSpec, ModelSpec, RolloutSpec, TrainerSpec

_MEGATRON = f"{ROLES['actor']}.megatron"
_FIRST = "num_layers_in_first_pipeline_stage"
_LAST = "num_layers_in_last_pipeline_stage"


def indivisible(job: JobSpec, fields: Mapping[str, Any]) -> list[str]:
    """One message for each fault. `fields` are the model's config.json, of which any may be absent."""
    assert job.trainer is not None
    numbers = model_numbers(fields)
    found = list(undivided_engine(job.rollout, job.trainer, numbers))
    if job.trainer.actor.is_megatron:
        found += _megatron(job.trainer.actor, numbers)
        found += _pipeline(job.trainer.actor, numbers)
    return found


def model_numbers(fields: Mapping[str, Any]) -> dict[str, int]:
    """The language model's sizes that are above zero, and always `experts`."""
    text = dict(fields)
    for key in ("thinker_config", "llm_config", "language_config", "text_config"):
        if isinstance(text.get(key), Mapping):
            text |= text[key]
    numbers = {name: value for name, value in text.items() if type(value) is int and value > 0}
    numbers["experts"] = (
        numbers.get("n_routed_experts") or numbers.get("num_experts") or numbers.get("num_local_experts") or 0
    )
    return numbers


def undivided_engine(rollout: RolloutSpec, trainer: TrainerSpec, numbers: dict[str, int]) -> Iterator[str]:
    size = rollout.engine_size
    per_node = trainer.gpus_per_node
    name = f"{ROLLOUT}.tensor_model_parallel_size"
    sized = name if rollout.dp == 1 else f"{name} x data_parallel_size"
    if rollout.own_nodes:
        own = rollout.own_nodes * rollout.own_gpus_per_node
        if size > own:
            yield f"{sized} is {size}, and the rollout has {own} GPUs of its own. Lower it, or raise {ROLLOUT}.nnodes."
    else:
        yield from _must_divide(sized, size, trainer.ranks, "GPUs (trainer.nnodes x trainer.n_gpus_per_node)")
        if size > per_node and size % per_node:
            yield f"{sized} is {size}, which is not a whole number of nodes of {per_node} GPUs. Use a multiple of that."
    attention = size // rollout.attention_groups
    yield from _must_divide(name, attention, numbers.get("num_attention_heads", 0), "attention heads")
    kv_heads = numbers.get("num_key_value_heads", attention)
    if kv_heads % attention and attention % kv_heads:
        yield f"{name} is {attention}, and the model has {kv_heads} KV heads. Use a divisor or a multiple of that."
    if rollout.ep not in (1, size):
        yield f"{ROLLOUT}.expert_parallel_size is {rollout.ep}. verl takes only 1 or the engine's size, {size}."
    yield from _must_divide(f"{ROLLOUT}.expert_parallel_size", rollout.ep, numbers["experts"], "experts")
    if rollout.ep == 1 and numbers["experts"]:
        yield from _must_divide(name, size, numbers.get("moe_intermediate_size", 0), "columns of an expert")


def _megatron(actor: ModelSpec, numbers: dict[str, int]) -> Iterator[str]:
    tensor = f"tensor_model_parallel_size ({actor.tp})"
    pipeline = f"pipeline_model_parallel_size ({actor.pp})"
    what = f"Under {_MEGATRON}, {tensor} x {pipeline} x context_parallel_size ({actor.cp})"
    yield from _must_divide(what, actor.tp * actor.pp * actor.cp, actor.ranks, "GPUs")
    experts = f"expert_model_parallel_size ({actor.ep}) x expert_tensor_parallel_size ({actor.etp})"
    what = f"Under {_MEGATRON}, {experts} x {pipeline}"
    for fault in _must_divide(what, actor.ep * actor.etp * actor.pp, actor.ranks, "GPUs"):
        follows = f" Unless it is set, it follows TP: try {_MEGATRON}.expert_tensor_parallel_size=1."
        yield fault + follows * (actor.etp == actor.tp > 1)
    name = f"{_MEGATRON}.tensor_model_parallel_size"
    yield from _must_divide(name, actor.tp, numbers.get("num_attention_heads", 0), "attention heads")
    yield from _must_divide(f"{_MEGATRON}.expert_model_parallel_size", actor.ep, numbers["experts"], "experts")
    has_experts = any("expert" in name and number for name, number in numbers.items())
    if actor.ep > 1 and "num_hidden_layers" in numbers and not has_experts:
        yield f"{_MEGATRON}.expert_model_parallel_size is {actor.ep}, but the model has no experts. Set it to 1."


def _pipeline(actor: ModelSpec, numbers: dict[str, int]) -> Iterator[str]:
    overrides = actor.transformer
    layers = overrides.get("num_layers") or numbers.get("num_hidden_layers")
    if not layers or overrides.get("pipeline_model_parallel_layout"):
        return
    for part in ("embedding", "loss"):
        if overrides.get(f"account_for_{part}_in_pipeline_split"):
            layers += 1
    ends = [overrides[key] for key in (_FIRST, _LAST) if overrides.get(key) is not None]
    rest = layers - sum(ends)
    stages = actor.pp - len(ends)
    chunks = stages * (actor.vpp or 1)
    if chunks == 0 and rest == 0:  # the end stages are the only ones
        return
    if chunks > 0 and rest > 0 and rest % chunks == 0:
        return
    left = f"{layers} layers go to {actor.pp} pipeline stages"
    if ends:
        left = f"{rest} of the model's {layers} layers are left for {stages} pipeline stages"
    if chunks != stages:
        left += " times their virtual stages"
    yield (
        f"{_MEGATRON}.pipeline_model_parallel_size is {actor.pp}: {left}, unevenly. "
        f"Change it, or even the stages with +{_MEGATRON}.override_transformer_config.{_FIRST} and {_LAST}."
    )


def _must_divide(name: str, size: int, whole: int, what: str) -> Iterator[str]:
    if whole % size:
        divisors = [n for n in range(1, min(whole, 4 * size) + 1) if whole % n == 0]
        divisors.sort(key=lambda n: abs(n - size))
        nearest = sorted(divisors[:2])
        yield f"{name} is {size}, which does not divide the {whole} {what}. Use {' or '.join(map(str, nearest))}."
