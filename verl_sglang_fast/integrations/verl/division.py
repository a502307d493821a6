"""Whether a job's layouts divide its GPUs and its model. Megatron and SGLang find out minutes after the start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from verl_sglang_fast.integrations.verl.autotune.trainer_memory import ROLES, Role
from verl_sglang_fast.integrations.verl.config import ROLLOUT, engine_kwargs

_MEGATRON = f"{ROLES['actor']}.megatron"
_FIRST, _LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"


def indivisible(job: Any, fields: Mapping[str, Any]) -> list[str]:
    """One message for each fault. `fields` are the model's config.json, of which any may be absent."""
    text = {**fields, **(fields.get("text_config") or {})}
    numbers = {name: value for name, value in text.items() if type(value) is int and value > 0}
    numbers["experts"] = next(
        filter(None, map(numbers.get, ("n_routed_experts", "num_experts", "num_local_experts"))), 0
    )
    rollout, actor = job.actor_rollout_ref.rollout, job.actor_rollout_ref.actor
    sizes = {f"trainer.{name}": job.trainer[name] for name in ("nnodes", "n_gpus_per_node")}
    for prefix, node in ((ROLLOUT, rollout), (_MEGATRON, actor.get("megatron") or {})):
        sizes.update({f"{prefix}.{k}": node[k] for k in node if k.endswith("_parallel_size") and node[k] is not None})
    if odd := [
        f"{key} is {n!r}. Use a whole number of 1 or more." for key, n in sizes.items() if type(n) is not int or n < 1
    ]:
        return odd

    ranks = job.trainer.nnodes * job.trainer.n_gpus_per_node
    found = list(_engine(job, ranks, numbers))
    if actor.strategy == "megatron":
        found += _trainer(Role("actor", job, ranks), numbers)
    return found


def _engine(job: Any, ranks: int, numbers: dict[str, int]) -> Iterator[str]:
    rollout, per_node = job.actor_rollout_ref.rollout, job.trainer.n_gpus_per_node
    tp, ep = rollout.tensor_model_parallel_size, rollout.expert_parallel_size
    size, name = tp * rollout.data_parallel_size, f"{ROLLOUT}.tensor_model_parallel_size"
    if not rollout.nnodes:  # otherwise the engines have GPUs of their own
        sized = name if size == tp else f"{name} x data_parallel_size"
        yield from _must_divide(sized, size, ranks, "GPUs (trainer.nnodes x trainer.n_gpus_per_node)")
        if size > per_node and size % per_node:
            yield f"{sized} is {size}, which is not a whole number of nodes of {per_node} GPUs. Use a multiple of that."
    attention = tp if engine_kwargs(rollout).get("enable_dp_attention") else size
    yield from _must_divide(name, attention, numbers.get("num_attention_heads", 0), "attention heads")
    kv_heads = numbers.get("num_key_value_heads", attention)
    if kv_heads % attention and attention % kv_heads:
        yield f"{name} is {attention}, and the model has {kv_heads} KV heads. Use a divisor or a multiple of that."
    if ep not in (1, size):
        yield f"{ROLLOUT}.expert_parallel_size is {ep}. verl takes only 1 or the engine's size, {size}."
    yield from _must_divide(f"{ROLLOUT}.expert_parallel_size", ep, numbers["experts"], "experts")
    if ep == 1 and numbers["experts"]:
        yield from _must_divide(name, size, numbers.get("moe_intermediate_size", 0), "columns of an expert")


def _trainer(role: Role, numbers: dict[str, int]) -> Iterator[str]:
    tp, pp, cp, ep, etp = map(role.size, ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor"))
    for what, size in (
        ("tensor x pipeline x context", tp * pp * cp),
        ("expert x expert_tensor x pipeline", ep * etp * pp),
    ):
        yield from _must_divide(f"{what} parallel size, under {_MEGATRON},", size, role.ranks, "GPUs")
    name = f"{_MEGATRON}.tensor_model_parallel_size"
    yield from _must_divide(name, tp, numbers.get("num_attention_heads", 0), "attention heads")
    yield from _must_divide(f"{_MEGATRON}.expert_model_parallel_size", ep, numbers["experts"], "experts")
    if ep > 1 and "num_hidden_layers" in numbers and not any("expert" in name and n for name, n in numbers.items()):
        yield f"{_MEGATRON}.expert_model_parallel_size is {ep}, but the model has no experts. Set it to 1."

    overrides = role.engine.override_transformer_config
    layers = overrides.get("num_layers") or numbers.get("num_hidden_layers")
    if not layers or overrides.get("pipeline_model_parallel_layout"):
        return
    layers += sum(bool(overrides.get(f"account_for_{part}_in_pipeline_split")) for part in ("embedding", "loss"))
    ends = [overrides[key] for key in (_FIRST, _LAST) if overrides.get(key) is not None]
    rest, stages = layers - sum(ends), pp - len(ends)
    chunks = stages * role.size("virtual_pipeline_model")
    if rest < 0 or stages < 0 or (rest % chunks or not rest if chunks else rest):
        left = f"{rest} of the model's {layers} layers are left for {stages}" if ends else f"{layers} layers go to {pp}"
        virtual = " times their virtual stages" * (chunks != stages)
        yield (
            f"{_MEGATRON}.pipeline_model_parallel_size is {pp}: {left} pipeline stages{virtual}, unevenly. "
            f"Change it, or even the stages with +{_MEGATRON}.override_transformer_config.{_FIRST} and {_LAST}."
        )


def _must_divide(name: str, size: int, whole: int, what: str) -> Iterator[str]:
    if whole % size:
        divisors = [n for n in range(1, min(whole, 4 * size) + 1) if whole % n == 0]
        nearest = sorted(sorted(divisors, key=lambda n: abs(n - size))[:2])
        yield f"{name} is {size}, which does not divide the {whole} {what}. Use {' or '.join(map(str, nearest))}."
