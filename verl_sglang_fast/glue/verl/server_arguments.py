"""The arguments that verl will give SGLang, as far as they bear on memory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from verl_sglang_fast.glue.verl.spec import JobSpec

_VERLS_BLOCKS = "verls_fp8_blocks"


def server_arguments(job: JobSpec, fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields` are the model's config.json."""
    rollout = job.rollout
    arguments = {
        "dtype": rollout.dtype,
        "tp_size": rollout.engine_size,
        "dp_size": rollout.dp,
        "ep_size": rollout.ep,
        "trust_remote_code": rollout.trust_remote_code,
        "max_running_requests": rollout.max_num_seqs,
        "disable_cuda_graph": rollout.enforce_eager,
    }
    if rollout.quantization == "fp8":
        arguments.update({"quantization": "fp8", _VERLS_BLOCKS: True})
    if rollout.lora == "adapter":
        arguments.update(enable_lora=True, max_lora_rank=rollout.lora_rank, lora_target_modules=rollout.lora_targets)
    return {**arguments, **rollout.sglang_arguments, **rollout.draft_arguments, **our_arguments(job, fields)}


def with_verls_blocks(arguments: Mapping[str, object], fields: Mapping[str, Any]) -> dict[str, object]:
    """Complete `server_arguments` for SGLang. It is a step of its own because it imports verl, which is slow."""
    complete = dict(arguments)
    if complete.pop(_VERLS_BLOCKS, False):
        from verl.utils.sglang.sglang_fp8_utils import build_sglang_fp8_quant_config

        blocks = {"quantization_config": build_sglang_fp8_quant_config(fields)}
        complete.setdefault("json_model_override_args", json.dumps(blocks))
    return complete


def our_arguments(job: JobSpec, fields: Mapping[str, Any]) -> dict[str, object]:
    """Those that we add to verl's, whatever the budget says."""
    arguments = {**unquantized_arguments(job, fields), **untrained_draft_arguments(job)}
    if job.rollout.lora == "adapter" and "max_loras_per_batch" not in job.rollout.sglang_arguments:
        arguments["max_loras_per_batch"] = 1  # verl serves one adapter, and SGLang would make room for eight
    return arguments


def untrained_draft_arguments(job: JobSpec) -> dict[str, object]:
    """No sync writes such a draft model, and it would inherit verl's load of dummy weights."""
    rollout = job.rollout
    if not rollout.has_draft or rollout.trains_draft or rollout.sglang_arguments.get("speculative_draft_load_format"):
        return {}
    return {"speculative_draft_load_format": "auto"}


def unquantized_arguments(job: JobSpec, fields: Mapping[str, Any]) -> dict[str, object]:
    """Those that serve a DeepSeek-V3 that was published in FP8 as the trainer holds it, if that is the case.

    Megatron-Bridge widens such weights as it loads them. An FP8 engine would round each sync without its scales.
    """
    given = job.rollout.sglang_arguments
    published = (fields.get("quantization_config") or {}).get("quant_method"), fields.get("model_type")
    asked = job.rollout.quantization or given.get("quantization")
    if published != ("fp8", "deepseek_v3") or asked or not job.gets_syncs:
        return {}
    overrides = {**json.loads(given.get("json_model_override_args") or "{}"), "quantization_config": None}
    return {"json_model_override_args": json.dumps(overrides), "load_format": "dummy"}
