"""Build a job's trainer on meta tensors: what each rank holds, and what the sync would carry."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from omegaconf import OmegaConf
from transformers import AutoConfig, AutoModelForCausalLM

from verl_sglang_fast.errors import ConfigError, NotDirect, describe
from verl_sglang_fast.integrations.verl.autotune.trainer_memory import Role
from verl_sglang_fast.integrations.verl.config import has_lora, serves_adapter
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.planner import find_pulls
from verl_sglang_fast.layout.provenance import Opaque, Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.layout.trace import ExportTrace, trace_export, trace_load
from verl_sglang_fast.memory.inputs import ParameterCounts
from verl_sglang_fast.options import Options
from verl_sglang_fast.portable.meta_trainer import Layout, meta_trainer

_STAGING = ("pipeline", "num_layers_in")
_SHAPING = (*_STAGING, "num_layers", "moe_layer_freq")
"""Of the overrides for Megatron, those with these words change what a rank holds. The others choose kernels."""


class Traffic(NamedTuple):
    """Into one engine rank."""

    path: str
    reason: str | None
    received: int
    stock_received: int


def actor_shares(actor: Role, folder: Path) -> list[ParameterCounts]:
    """For each rank."""
    if actor.engine_key != "megatron":
        sharded_over = actor.engine.get("fsdp_size", -1)
        each = _parameter_count(actor, folder) // (sharded_over if 0 < sharded_over < actor.ranks else actor.ranks)
        shares = [ParameterCounts(each)] * actor.ranks
    else:
        layout, shares = _layout(actor), []
        for stage in range(layout.pp):
            try:
                with meta_trainer(folder, layout, len(shares), actor.ranks, _trusts(actor)) as trainer:
                    shares += [ParameterCounts.of(trainer.models, stage)] * (actor.ranks // layout.pp)
            except Exception as error:
                raise ConfigError(f"Megatron cannot build this model in this layout: {describe(error)}") from error
    if has_lora(actor.job.actor_rollout_ref.model):  # the adapters themselves are too small to count
        shares = [replace(share, dense=0, expert=0, frozen=share.dense + share.expert) for share in shares]
    return shares


def traffic(setup: Setup, actor: Role, folder: Path, engine_model: Any) -> Traffic:
    trace, reason = None, None
    if actor.engine_key == "megatron":
        try:
            trace = _trace_all_stages(actor, folder)
        except NotDirect as obstacle:
            reason = str(obstacle)
    whole = sum(spec.nbytes for spec in trace.manifest) if trace else 2 * _parameter_count(actor, folder)
    if serves_adapter(setup.model):
        return Traffic("stock", "LoRA is served as an adapter", whole, whole)
    if reason := _why_stream(setup, actor) or reason:
        return Traffic("stream", reason, whole, whole)
    if trace is None:
        kept = sum(parameter.nbytes for parameter in engine_model.parameters())
        return Traffic("direct", "if the launch can trace it; plan traces only Megatron", kept, whole)
    try:
        return Traffic("direct", None, _pulled_bytes(trace, engine_model), whole)
    except NotDirect as obstacle:
        return Traffic("stream", str(obstacle), whole, whole)


def _why_stream(setup: Setup, actor: Role) -> str | None:
    if Options.from_custom(setup.rollout.get("custom")).path == "stream":
        return "as configured"
    if reason := setup.why_stream:
        return reason
    if actor.engine.get("use_megatron_fsdp") or actor.node.strategy not in ("megatron", "fsdp2"):
        return "direct needs Megatron's DDP or FSDP2"
    return None


def _trace_all_stages(actor: Role, folder: Path) -> ExportTrace:
    layout = _layout(actor)
    unstaged = {key: value for key, value in layout.transformer.items() if not any(map(key.__contains__, _STAGING))}
    one_stage = replace(layout, pp=1, vpp=None, transformer=unstaged)
    with meta_trainer(folder, one_stage, 0, actor.ranks // layout.pp, _trusts(actor)) as trainer:
        return trace_export(trainer.models, trainer.export)


def _pulled_bytes(trace: ExportTrace, engine_model: Any) -> int:
    """Which rank holds a tensor does not change how much of it is wanted, so here one rank holds all."""
    load = trace_load(engine_model, trace.manifest)
    if obstacle := trace.obstacle or load.obstacle:
        raise NotDirect(obstacle)
    held = {}
    for name, shape, dtype in trace.manifest:
        opaque = (piece.origin for piece in trace.held.get(name, ()) if isinstance(piece.origin, Opaque))
        held[name] = [Piece(next(opaque, None) or Ref(name, (dtype,)), make_move(0, 0, [(prod(shape), 1, 1)]))]
    return find_pulls(0, load.wanted, ShardIndex([Holders([0], held)], [""])).received_bytes


def _layout(actor: Role) -> Layout:
    overrides: Any = OmegaConf.to_container(actor.engine.override_transformer_config, resolve=True)
    return Layout(
        tp=actor.size("tensor_model"),
        pp=actor.size("pipeline_model"),
        ep=actor.size("expert_model"),
        etp=actor.size("expert_tensor"),
        cp=actor.size("context"),
        vpp=actor.engine.virtual_pipeline_model_parallel_size,
        transformer={
            key: value
            for key, value in overrides.items()
            if any(map(key.__contains__, _SHAPING)) and not key.startswith("recompute")
        },
    )


def _parameter_count(actor: Role, folder: Path) -> int:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=_trusts(actor))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=_trusts(actor))
    except Exception as error:
        raise ConfigError(f"transformers cannot build this as a language model: {describe(error)}") from error
    return sum(parameter.numel() for parameter in model.parameters())


def _trusts(actor: Role) -> bool:
    return bool(actor.job.actor_rollout_ref.model.trust_remote_code)
