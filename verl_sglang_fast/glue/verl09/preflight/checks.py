"""Everything that can be found wrong with a job before Ray starts, all at once."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.sglang import seams as sglang
from verl_sglang_fast.glue.verl.config import option_faults, parse_job, size_faults
from verl_sglang_fast.glue.verl.division import indivisible
from verl_sglang_fast.glue.verl.fp8_layout import WHOLE_SHARED_EXPERTS, cut_blocks
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.path import continuing_ruled_out, ruled_out, why_no_adapter_apart
from verl_sglang_fast.glue.verl.spec import ROLES, JobSpec
from verl_sglang_fast.glue.verl.stack import V09, check_stack, features_of
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine, Edit, keep_a_typed_fraction, needed_edits
from verl_sglang_fast.glue.verl09.preflight.nodes import check_nodes_when_ray_starts
from verl_sglang_fast.glue.verl09.trainer.offload_mode import choose_offload
from verl_sglang_fast.glue.verl09.variables import SECTION
from verl_sglang_fast.log import logger
from verl_sglang_fast.model_folder import read_config_if_here
from verl_sglang_fast.packages import ROCM_REFUSAL, torch_is_for_rocm

_REARRANGING = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "aiter")
"""See https://github.com/sgl-project/sglang/issues/27787"""
_CACHE_STORES = ("hicache_storage_backend", "enable_lmcache")
_IGNORED_LAYERS = "SGLANG_FP8_IGNORED_LAYERS"


def check_config(config: DictConfig, line: CommandLine | None = None, quiet_about_stack: bool = False) -> None:
    """Runs on the driver, where the model's folder need not be."""
    launching = line is None and HydraConfig.initialized()
    if launching:
        line = CommandLine(HydraConfig.get().job.config_name, list(HydraConfig.get().overrides.task))
    line = line or CommandLine()
    keep_a_typed_fraction(config, line)
    spec = parse_job(config)
    warnings = check_stack(V09, features_of(spec))
    if quiet_about_stack:
        warnings.clear()
    fields = read_config_if_here(Path(spec.rollout.model_path).expanduser())
    for warning in (*warnings, *review(config, spec, needed_edits(config, spec, line), fields)):
        logger.warning("sglang_fast: %s", warning)
    if launching and spec.trainer:
        check_nodes_when_ray_starts(spec.trainer.nodes)


def review(config: DictConfig, spec: JobSpec, edits: list[Edit], fields: Mapping[str, Any]) -> list[str]:
    """Raise if the job cannot run. Otherwise return what it will ignore. `fields` are the model's config.json."""
    faults = [*option_faults(config.actor_rollout_ref.rollout), *_faults(spec, fields)]
    bad_sizes = list(size_faults(config))
    undivided = bad_sizes or indivisible(spec, fields)
    cut = None if undivided else cut_blocks(spec, fields, sizing_variables(config))
    if cut and not _leaves_layers_unquantized(config, fields):
        faults.append(cut)
    fatal = faults or undivided or any(edit.fatal for edit in edits)
    meant = {key: value for edit in edits for key, value in edit.meant.items()}
    if meant and spec.origin and not bad_sizes:  # not a second message for the same cause
        undivided = undivided and indivisible(spec.origin.changed(meant), fields)
    found = [*(edit.message for edit in edits), *faults, *undivided]
    if config.algorithm.adv_estimator == "grpo" and spec.rollout.samples == 1:
        found.append(f"GRPO has no baseline with one sample a prompt. Write {ROLLOUT}.n=4 or more.")
    if fatal:
        raise ConfigError.listing(found)
    if cut:
        found.append(f"{cut} This does not apply if those layers are among the ignored ones.")
    offload = choose_offload(spec)
    if offload.reason:
        found.append(f"This job runs with offload={offload.mode}, because {offload.reason}.")
    return found


def sizing_variables(config: DictConfig) -> dict[str, str]:
    """The variables that change the engine's size, as Ray's workers will have them."""
    variables = {}
    for name in (_IGNORED_LAYERS, WHOLE_SHARED_EXPERTS):
        for_workers = OmegaConf.select(config, f"{SECTION}.{name}")
        value = for_workers or os.environ.get(name)
        if value:
            variables[name] = str(value)
    return variables


def _leaves_layers_unquantized(config: DictConfig, fields: Mapping[str, Any]) -> bool:
    published = fields.get("quantization_config") or {}
    listed = published.get("ignored_layers") or published.get("modules_to_not_convert")
    return bool(listed) or _IGNORED_LAYERS in sizing_variables(config)


def _faults(spec: JobSpec, fields: Mapping[str, Any]) -> Iterator[str]:
    rollout = spec.rollout
    engine = spec.rollout.sglang_arguments
    # With nodes for the rollout, there may be no replica beside the trainer, and then its kind does not matter.
    yield from ruled_out(replace(spec, trainer=None) if rollout.own_nodes else spec)
    yield from continuing_ruled_out(spec)
    if torch_is_for_rocm():
        yield ROCM_REFUSAL
    if rollout.quantization not in (None, "fp8"):
        yield f"{ROLLOUT}.quantization is {rollout.quantization!r}. With SGLang, verl takes only fp8 or null."
    if engine.get("enable_eplb"):
        yield (
            "SGLang's expert rebalancing moves experts while it runs, after which no sync puts them right. "
            f"Remove {ROLLOUT}.engine_kwargs.sglang.enable_eplb."
        )
    if engine.get("quantization") and not rollout.quantization and fields and "quantization_config" not in fields:
        yield (
            f"With {ROLLOUT}.engine_kwargs.sglang.quantization, SGLang quantizes its weights once, after the first "
            f"load, so any sync would leave it wrong. Set {ROLLOUT}.quantization=fp8 instead."
        )
    for name in _CACHE_STORES:
        if engine.get(name):
            yield (
                f"With {ROLLOUT}.engine_kwargs.sglang.{name}, prefixes outlive a sync in a store that SGLang does not "
                "flush, so requests would reuse those of older weights. Remove it."
            )
    no_adapter = why_no_adapter_apart(spec)
    if no_adapter:
        yield (
            f"Engines on GPUs of their own would run the base model for the whole job, because {no_adapter}. "
            "Set actor_rollout_ref.model.lora.merge=True."
        )
    models = spec.trainer.models if spec.trainer else {}
    for model in models.values():
        if model.uses_mbridge and model.quantized_by:
            yield (
                f"mbridge leaves the parameters that {model.quantized_by} quantizes unloaded. "
                f"Set {ROLES[model.role]}.megatron.vanilla_mbridge=False."
            )
            break  # the other models follow the actor's settings
    back_end = engine.get("moe_runner_backend")
    if back_end in _REARRANGING and (back_end == "aiter" or sglang.UPDATE_SESSIONS.exists):
        yield (
            f"The MoE back end {back_end} rearranges its weights after loading, which we cannot show to be exact in "
            f"this job. Set {ROLLOUT}.engine_kwargs.sglang.moe_runner_backend=triton."
        )
    if rollout.pp != 1:  # verl's own check knows only its own names
        yield f"verl cannot run SGLang as a pipeline. Set {ROLLOUT}.pipeline_model_parallel_size=1."
