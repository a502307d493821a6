"""verl's FSDP trainer, with an export whose tensors have the names and forms of the model's files."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from verl.utils.fsdp_utils import fsdp_version
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.glue.megatron.subclasses import why_not_plain
from verl_sglang_fast.glue.verl09.fixes.custom_code import keeping_loaded_weights
from verl_sglang_fast.glue.verl09.fixes.fsdp_export import PublishedForm
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.sender.trainer import InPlaceStore, Trainer
from verl_sglang_fast.weight_files import read_headers

if TYPE_CHECKING:
    from torch import nn


class FastFsdpEngine(FastEngine, FSDPEngine):
    def get_per_tensor_param(self, *args: object, **kwargs: object) -> tuple[Weights, object | None]:
        if self.sends_adapter_apart and not (args or kwargs):
            return self._base_when_read(), None
        with self._published.in_place_of_verls_conversion():
            weights, peft_config = super().get_per_tensor_param(*args, **kwargs)
        if peft_config is None:
            weights = self._published.convert(weights)
        return weights, peft_config

    def for_syncs(self) -> Trainer | NotDirect:
        if fsdp_version(self.module) != 2 or hasattr(self.module, "peft_config"):
            return NotDirect("direct needs Megatron, or FSDP2 without LoRA")
        reason = why_not_plain([self.module])
        if reason:
            return NotDirect(reason)
        # verl leaves these shards where they are during a sync: on the GPU, or in pinned memory.
        offloads = self.is_param_offload_enabled or getattr(self, "_uses_fsdp2_cpu_offload_policy", False)
        return Trainer([self.module], self.export, InPlaceStore(offloads))

    def _base_when_read(self) -> Weights:
        """verl would gather the whole model on the host before it returns."""
        yield from self.get_per_tensor_param(base_sync_done=False)[0]

    def _build_module(self, *args: object, **kwargs: object) -> nn.Module:
        with keeping_loaded_weights():
            return super()._build_module(*args, **kwargs)

    @functools.cached_property
    def _published(self) -> PublishedForm:
        headers = read_headers(Path(self.model_config.local_path))
        return PublishedForm(self.module, self.model_config.hf_config.model_type, headers)
