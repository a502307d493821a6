"""Build a job's trainer and engine on meta tensors: what each rank holds, and what a sync would carry."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import compress
from math import lcm, prod
from pathlib import Path
from typing import cast
from unittest import mock

import torch
from torch import nn
from transformers import AutoConfig
from verl.utils.model import get_hf_auto_model_class

from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.cli.plan.measurements import Arguments, Shape, Stages, Traced
from verl_sglang_fast.cli.plan.model import copy_config
from verl_sglang_fast.cli.plan.question import Question
from verl_sglang_fast.errors import ConfigError, NotDirect, describe
from verl_sglang_fast.glue.sglang.arguments import unknown_arguments
from verl_sglang_fast.glue.sglang.meta_model import measure_engine
from verl_sglang_fast.glue.verl.server_arguments import with_verls_blocks
from verl_sglang_fast.layout.blocks import quantized_manifest
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Opaque, Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.memory.inputs import EngineFootprint, ParameterCounts
from verl_sglang_fast.memory.settings import build_with_most
from verl_sglang_fast.packages import find_package
from verl_sglang_fast.portable.meta_trainer import Layout, meta_trainer
from verl_sglang_fast.receiver.derived import DerivedTensors
from verl_sglang_fast.receiver.fp8 import held_in_fp8
from verl_sglang_fast.receiver.loading import Loadable
from verl_sglang_fast.schedule.planner import find_pulls
from verl_sglang_fast.trace.dry_runs import ExportTrace, trace_export, trace_load

_STAGING = ("pipeline", "num_layers_in")
_ESSENTIAL = (*_STAGING, "num_layers", "moe_layer_freq")
"""Without the overrides that have these words, Megatron's stages would be of another model."""


class StackBuilder:
    """A `Builder`. It replaces SGLang's and Megatron's global state, so it needs a process of its own."""

    def __init__(self, question: Question, folder: Path) -> None:
        """It makes `folder`."""
        self._folder = folder
        self._fields = question.fields
        self._trusted = question.spec.rollout.trust_remote_code
        copy_config(question.source, question.fields, self._trusted, folder)

    def unknown_arguments(self, names: list[str]) -> list[str]:
        return unknown_arguments(dict.fromkeys(names))

    def parameter_count(self) -> int:
        try:
            config = AutoConfig.from_pretrained(self._folder, trust_remote_code=self._trusted)
            # Mamba's layers would download their kernels as they are built.
            no_kernels = mock.patch("transformers.integrations.hub_kernels._kernels_available", False, create=True)
            with torch.device("meta"), no_kernels:
                model = get_hf_auto_model_class(config).from_config(config, trust_remote_code=self._trusted)
        except Exception as error:
            raise ConfigError(f"transformers cannot build this as a language model: {describe(error)}") from error
        return sum(parameter.numel() for parameter in model.parameters())

    def stages(self, shape: Shape) -> Stages:
        report_progress("Building the trainer")
        given = Layout(**shape)

        def first_stage(overrides: dict[str, object]) -> tuple[Layout, ParameterCounts]:
            layout = replace(given, transformer=overrides)
            return layout, self._stage(layout, 0)

        try:
            (layout, first), left_out = build_with_most(first_stage, given.transformer, _is_essential)
            return Stages([first, *(self._stage(layout, number) for number in range(1, given.pp))], left_out)
        except Exception as error:
            first_paragraph = describe(error).partition("\n\n")[0]  # Megatron-Bridge adds a guide for its authors
            cause = " ".join(first_paragraph.split())
            packages = filter(None, map(find_package, ("megatron-core", "megatron-bridge")))
            releases = " and ".join(f"{package.name} {package.version}" for package in packages)
            raise ConfigError(
                f"{releases} cannot build this model in this layout: {cause}\n"
                "Change the setting that this names, or install releases that support the model. "
                "The job would fail too, unless it sets vanilla_mbridge=True, which plan cannot follow."
            ) from error

    def engine(self, arguments: Arguments) -> EngineFootprint:
        return self._build_engine(arguments)[1]

    def trace(self, shape: Shape, arguments: Arguments | None) -> Traced:
        """Layers that are alike carry alike, so it traces one of each kind."""
        report_progress("Tracing the sync")
        layout = Layout(**shape)
        unstaged = {key: value for key, value in layout.transformer.items() if not _has_any(key, _STAGING)}
        layout = replace(layout, pp=1, vpp=None, transformer=unstaged)
        repeats: dict[str, int] = {}
        try:
            with meta_trainer(self._folder, layout, 0, _stage_ranks(layout), self._trusted) as trainer:
                sample = trainer.sample_export(repeats)
                export = trace_export(trainer.models, tuple, lambda _: sample)  # a dry run undoes what its export notes
        except NotDirect as obstacle:
            return Traced(2 * self.parameter_count(), obstacle=str(obstacle))
        exported = sum(repeats[tensor.name] * tensor.nbytes for tensor in export.manifest)
        if arguments is None:
            return Traced(exported)
        engine, _ = self._build_engine(arguments)  # last, since a loader reads the ranks of the engine built last
        try:
            return Traced(exported, _pulled_bytes(export, repeats, engine, arguments.get("quantization") == "fp8"))
        except NotDirect as obstacle:
            return Traced(exported, obstacle=str(obstacle))

    def _stage(self, layout: Layout, number: int) -> ParameterCounts:
        ranks = _stage_ranks(layout)
        with meta_trainer(self._folder, layout, number * ranks, layout.pp * ranks, self._trusted) as trainer:
            return ParameterCounts.of(trainer.models, number)

    def _build_engine(self, arguments: Arguments) -> tuple[nn.Module, EngineFootprint]:
        return measure_engine(self._folder, {**with_verls_blocks(arguments, self._fields), "device": "cpu"})


def _stage_ranks(layout: Layout) -> int:
    """The fewest that hold one stage. More only repeat them."""
    return lcm(layout.tp * layout.cp, layout.ep * layout.etp)


def _pulled_bytes(export: ExportTrace, repeats: dict[str, int], engine: nn.Module, in_fp8: bool) -> int:
    """Who holds a tensor does not change how much of it is wanted. So one rank holds all that repeat equally often."""
    derived = DerivedTensors(engine)
    quantized = set()
    if in_fp8:
        found = held_in_fp8(engine, export.manifest, cast(Loadable, engine).load_weights)
        quantized = {spec.name for spec in compress(export.manifest, found)}
    manifest: list[Spec] = []
    held: dict[int, dict[str, list[Piece]]] = defaultdict(dict)
    for exported in export.manifest:
        for spec in quantized_manifest([exported], quantized):
            manifest.append(spec)
            held[repeats[exported.name]][spec.name] = [_whole(spec, export)]
    with derived.recording():
        load = trace_load(engine, manifest)
    derived.find(load)
    obstacle = export.obstacle or load.obstacle
    if obstacle:
        raise NotDirect(obstacle)
    index = ShardIndex.of([Holders([rank], each) for rank, each in enumerate(held.values())], [""] * len(held))
    pulls = find_pulls(0, derived.left_to_copies(load), index)
    return sum(times * copy.wire_bytes for rank, times in enumerate(held) for copy in pulls.copies.get(rank, ()))


def _whole(spec: Spec, export: ExportTrace) -> Piece:
    opaque = (piece.origin for piece in export.held.get(spec.name, ()) if isinstance(piece.origin, Opaque))
    return Piece(next(opaque, None) or Ref(spec.name, (spec.dtype,)), make_move(0, 0, [(prod(spec.shape), 1, 1)]))


def _is_essential(key: str) -> bool:
    return _has_any(key, _ESSENTIAL)


def _has_any(key: str, words: tuple[str, ...]) -> bool:
    return any(word in key for word in words)
