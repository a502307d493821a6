"""Build a job's trainer on meta tensors: what each rank holds, and what the sync would carry."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch import nn
from transformers import AutoConfig
from verl.utils.model import get_hf_auto_model_class

from verl_sglang_fast.cli.plan.results import Traffic
from verl_sglang_fast.errors import ConfigError, NotDirect, describe
from verl_sglang_fast.glue.verl.path import PathChoice
from verl_sglang_fast.glue.verl.spec import JobSpec, ModelSpec
from verl_sglang_fast.layout.blocks import quantized_manifest
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Opaque, Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.memory.inputs import ParameterCounts
from verl_sglang_fast.memory.settings import build_with_most
from verl_sglang_fast.portable.meta_trainer import Layout, meta_trainer
from verl_sglang_fast.receiver.derived import DerivedTensors
from verl_sglang_fast.receiver.fp8 import held_in_fp8
from verl_sglang_fast.receiver.loading import Loadable
from verl_sglang_fast.schedule.planner import find_pulls
from verl_sglang_fast.trace.dry_runs import ExportTrace, trace_export, trace_load

_STAGING = ("pipeline", "num_layers_in")
_ESSENTIAL = (*_STAGING, "num_layers", "moe_layer_freq")
"""Without the overrides that have these words, Megatron's stages would be of another model."""
_ESTIMATED = ("moe_enable_deepep", "moe_token_dispatcher_type")
"""They need DeepEP, change no parameter, and are in the budget's estimates."""


class Actor(NamedTuple):
    counts: list[ParameterCounts]
    """For each rank."""
    layout: Layout | None
    """For Megatron, with the overrides that it could be built with."""
    left_out: list[str]


def build_actor(spec: JobSpec, actor: ModelSpec, folder: Path) -> Actor:
    trusted, layout, left_out = spec.rollout.trust_remote_code, None, dict[str, str]()
    if actor.is_megatron:

        def stage(layout: Layout, number: int) -> ParameterCounts:
            with meta_trainer(folder, layout, number * actor.ranks // actor.pp, actor.ranks, trusted) as trainer:
                return ParameterCounts.of(trainer.models, number)

        def first_stage(overrides: dict[str, Any]) -> tuple[Layout, ParameterCounts]:
            layout = Layout(actor.tp, actor.pp, actor.ep, actor.etp, actor.cp, actor.vpp, overrides, actor.has_mtp)
            return layout, stage(layout, 0)

        try:
            (layout, first), left_out = build_with_most(first_stage, actor.transformer, _is_essential)
            stages = [first, *(stage(layout, number) for number in range(1, actor.pp))]
        except Exception as error:
            raise ConfigError(f"Megatron cannot build this model in this layout: {describe(error)}") from error
        ranks = [counts for counts in stages for _ in range(actor.ranks // actor.pp)]
    else:
        shards = actor.fsdp_size if 0 < actor.fsdp_size < actor.ranks else actor.ranks
        ranks = [ParameterCounts(_parameter_count(folder, trusted) // shards)] * actor.ranks
    if spec.rollout.lora:  # the adapters themselves are too small to count
        ranks = [replace(counts, dense=0, expert=0, frozen=counts.dense + counts.expert) for counts in ranks]
    uncounted = [
        f"override_transformer_config.{name} ({why})" for name, why in left_out.items() if name not in _ESTIMATED
    ]
    return Actor(ranks, layout, uncounted)


def traffic(spec: JobSpec, actor: Actor, folder: Path, engine_model: nn.Module, choice: PathChoice) -> Traffic:
    """`choice` is the path that the settings allow."""
    trusted, trace = spec.rollout.trust_remote_code, None
    if actor.layout is not None:
        try:
            trace = _trace_all_stages(actor.layout, len(actor.counts), folder, trusted)
        except NotDirect as obstacle:
            if choice.path == "direct":
                choice = PathChoice("stream", str(obstacle))
    whole = sum(tensor.nbytes for tensor in trace.manifest) if trace else 2 * _parameter_count(folder, trusted)
    if choice.path != "direct":
        return Traffic(choice.path, choice.reason, whole, whole)
    if trace is None:
        kept = sum(parameter.nbytes for parameter in engine_model.parameters())
        return Traffic("direct", "if the launch can trace it; plan traces only Megatron", kept, whole)
    try:
        return Traffic("direct", None, _pulled_bytes(trace, engine_model, spec.rollout.quantization == "fp8"), whole)
    except NotDirect as obstacle:
        return Traffic("stream", str(obstacle), whole, whole)


def _trace_all_stages(layout: Layout, ranks: int, folder: Path, trusted: bool) -> ExportTrace:
    unstaged = {key: value for key, value in layout.transformer.items() if not _has_any(key, _STAGING)}
    one_stage = replace(layout, pp=1, vpp=None, transformer=unstaged)
    with meta_trainer(folder, one_stage, 0, ranks // layout.pp, trusted) as trainer:
        return trace_export(trainer.models, trainer.export)


def _pulled_bytes(trace: ExportTrace, engine_model: nn.Module, in_fp8: bool) -> int:
    """Which rank holds a tensor does not change how much of it is wanted, so here one rank holds all."""
    manifest, derived = trace.manifest, DerivedTensors(engine_model)
    if in_fp8:
        found = held_in_fp8(engine_model, manifest, cast(Loadable, engine_model).load_weights)
        manifest = quantized_manifest(manifest, {spec.name for spec in compress(manifest, found)})
    with derived.recording():
        load = trace_load(engine_model, manifest)
    derived.find(load)
    if obstacle := trace.obstacle or load.obstacle:
        raise NotDirect(obstacle)
    held = {}
    for name, shape, dtype in manifest:
        opaque = (piece.origin for piece in trace.held.get(name, ()) if isinstance(piece.origin, Opaque))
        held[name] = [Piece(next(opaque, None) or Ref(name, (dtype,)), make_move(0, 0, [(prod(shape), 1, 1)]))]
    return find_pulls(0, derived.left_to_copies(load), ShardIndex.of([Holders([0], held)], [""])).received_bytes


def _is_essential(key: str) -> bool:
    return _has_any(key, _ESSENTIAL) and not key.startswith("recompute")


def _has_any(key: str, words: tuple[str, ...]) -> bool:
    return any(word in key for word in words)


def _parameter_count(folder: Path, trusted: bool) -> int:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        # Mamba's layers would download their kernels as they are built.
        no_kernels = mock.patch("transformers.integrations.hub_kernels._kernels_available", False, create=True)
        with torch.device("meta"), no_kernels:
            model = get_hf_auto_model_class(config).from_config(config, trust_remote_code=trusted)
    except Exception as error:
        raise ConfigError(f"transformers cannot build this as a language model: {describe(error)}") from error
    return sum(parameter.numel() for parameter in model.parameters())
