"""verl's training engines, as the sender sees them."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import torch
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import fsdp_version

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.integrations.megatron.parameter_store import ParameterStore
from verl_sglang_fast.integrations.megatron.subclasses import as_plain_tensors, why_not_plain
from verl_sglang_fast.integrations.verl.v09.patches import export_without_reload
from verl_sglang_fast.layout.trace import Weights
from verl_sglang_fast.sender.trainer import Trainer


def trainer_of(engine: Any) -> Trainer | NotDirect:
    """The trainer, or the reason why it cannot be traced."""

    def export() -> Weights:
        weights: Weights = engine.get_per_tensor_param(base_sync_done=True)[0]
        return weights

    megatron = sys.modules.get("verl.workers.engine.megatron.transformer_impl")
    if megatron is not None and isinstance(engine, megatron.MegatronEngine):
        from megatron.core.distributed import DistributedDataParallel

        if not all(isinstance(chunk, DistributedDataParallel) for chunk in engine.module):
            return NotDirect("direct needs Megatron's DDP, and this trainer uses Megatron-FSDP")
        if engine.peft_cls is not None:
            return NotDirect("direct needs a trainer without LoRA")
        if reason := why_not_plain(engine.module):
            _export_after_reload(megatron, engine)
            return NotDirect(reason)
        readable = ParameterStore.of(engine.module, torch.device(get_device_id())).in_place_of_parameters
        export_without_reload(megatron, engine, readable)
        return Trainer(engine.module, export, engine.is_param_offload_enabled, readable)

    module = getattr(engine, "module", None)
    if module is not None and fsdp_version(module) == 2 and not hasattr(module, "peft_config"):
        if reason := why_not_plain([module]):
            return NotDirect(reason)
        # verl leaves these shards where they are during a sync: on the GPU, or in pinned memory.
        offloads = engine.is_param_offload_enabled or getattr(engine, "_uses_fsdp2_cpu_offload_policy", False)
        return Trainer([module], export, offloads)
    return NotDirect(f"direct needs Megatron, or FSDP2 without LoRA, and this is another {type(engine).__name__}")


def _export_after_reload(megatron: Any, engine: Any) -> None:
    """Make one Megatron engine export plain tensors, without padding. verl offloads it again after the sync."""
    export_without_reload(megatron, engine, nullcontext)
    export = engine.get_per_tensor_param

    def get_per_tensor_param(*args: Any, **kwargs: Any) -> tuple[Weights, Any]:
        megatron.load_megatron_model_to_gpu(engine.module, load_grad=False)
        weights, peft_config = export(*args, **kwargs)
        return as_plain_tensors(weights), peft_config

    engine.get_per_tensor_param = get_per_tensor_param
