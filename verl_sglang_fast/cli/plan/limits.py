"""The largest job that `plan` takes. It builds every layer and budgets every rank, so an absurd one would not end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from verl_sglang_fast.glue.verl.division import model_numbers
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import JobSpec

MOST_LAYERS = 1024
MOST_EXPERTS = 8192
MOST_EXPERTS_IN_ALL = 262_144
MOST_RANKS = 65_536
_LIMITS = {
    **dict.fromkeys(
        ("num_hidden_layers", "num_layers", "depth", "num_nextn_predict_layers", "mtp_num_layers"), MOST_LAYERS
    ),
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts", "num_moe_experts"), MOST_EXPERTS),
    "ep_num_redundant_experts": MOST_EXPERTS,
}


def beyond_limits(job: JobSpec, fields: Mapping[str, Any]) -> list[str]:
    """A message for each size that is too large. `fields` are the model's config.json."""
    assert job.trainer is not None
    rollout = job.rollout
    numbers = model_numbers(fields)
    sizes = [
        *_sizes_in(fields, "config.json's "),
        *_sizes_in(job.trainer.actor.transformer, "override_transformer_config."),
        *_sizes_in(rollout.sglang_arguments, "engine_kwargs.sglang."),
        ("trainer.nnodes x trainer.n_gpus_per_node", job.trainer.ranks, MOST_RANKS),
        (f"{ROLLOUT}.nnodes x n_gpus_per_node", rollout.own_nodes * rollout.own_gpus_per_node, MOST_RANKS),
    ]
    if all(size <= most for _, size, most in sizes):
        sizes = [("layers x experts", numbers.get("num_hidden_layers", 0) * numbers["experts"], MOST_EXPERTS_IN_ALL)]
    return [
        f"{name} is {size:,}, and plan takes at most {most:,}. Check it." for name, size, most in sizes if size > most
    ]


def _sizes_in(section: Mapping[str, object], prefix: str) -> Iterator[tuple[str, int, int]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _sizes_in(value, f"{prefix}{name}.")
        elif name in _LIMITS and type(value) is int:
            yield f"{prefix}{name}", value, _LIMITS[name]
