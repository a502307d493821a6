"""The settings of one group of engine replicas, and what they ask of SGLang."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.integrations.verl.config import engine_kwargs, quantised_parameters, serves_adapter, why_stream


@dataclass(frozen=True)
class Setup:
    rollout: Any
    model: Any
    job: DictConfig | None
    """verl's whole config, if these replicas share their GPUs with its trainer."""
    mode: str = "hybrid"
    """The value of verl's RolloutMode."""
    gets_syncs: bool = True
    """Reward models and teachers do not."""
    wakes_at_once: bool = False
    """SGLang cannot wake its weights without its KV cache."""

    @classmethod
    def of(cls, job: DictConfig) -> Setup:
        return cls(job.actor_rollout_ref.rollout, job.actor_rollout_ref.model, job)

    def changed(self, settings: Mapping[str, Any]) -> Setup:
        job = copy.deepcopy(self.job)
        assert job is not None
        for key, value in settings.items():
            OmegaConf.update(job, key, value, force_add=True)
        return replace(self, rollout=job.actor_rollout_ref.rollout, model=job.actor_rollout_ref.model, job=job)

    @property
    def engine_size(self) -> int:
        return int(self.rollout.tensor_model_parallel_size * self.rollout.data_parallel_size)

    @property
    def quantised_parameters(self) -> str | None:
        """The setting, if any, under which the trainer holds its parameters quantised."""
        return None if self.job is None else quantised_parameters(self.job.actor_rollout_ref.actor)

    @property
    def why_stream(self) -> str | None:
        """The reason, if the engine's or the trainer's settings give one, why whole weights cannot take `direct`."""
        if reason := why_stream(self.rollout, self.model):
            return reason
        if setting := self.quantised_parameters:
            return f"with {setting}, the trainer's parameters are quantised"
        return None

    @property
    def why_not_drop(self) -> str | None:
        if not self.gets_syncs:
            return "no sync ever rewrites its weights"
        if serves_adapter(self.model):
            return "LoRA is served as an adapter"
        return "it wakes without a sync" if self.mode == "colocated" else None

    def server_arguments(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Those that verl 0.9.1 will give SGLang and that bear on memory. `fields` are the model's config.json."""
        rollout = self.rollout
        arguments = {
            "dtype": rollout.dtype,
            "tp_size": self.engine_size,
            "dp_size": rollout.data_parallel_size,
            "ep_size": rollout.expert_parallel_size,
            "trust_remote_code": self.model.get("trust_remote_code", False),
            "max_running_requests": rollout.max_num_seqs,
            "disable_cuda_graph": rollout.enforce_eager,
        }
        if rollout.quantization == "fp8":
            from verl.utils.sglang.sglang_fp8_utils import build_sglang_fp8_quant_config

            blocks = {"quantization_config": build_sglang_fp8_quant_config(fields)}
            arguments.update(quantization="fp8", json_model_override_args=json.dumps(blocks))
        return {**arguments, **engine_kwargs(rollout), **self.unquantised(fields)}

    def unquantised(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments that serve a DeepSeek-V3 that was published in FP8 as the trainer holds it, if that is the case.

        Megatron-Bridge widens such weights as it loads them. An FP8 engine would round each sync without its scales.
        """
        given = engine_kwargs(self.rollout)
        published = (fields.get("quantization_config") or {}).get("quant_method"), fields.get("model_type")
        asked = self.rollout.quantization or given.get("quantization")
        if published != ("fp8", "deepseek_v3") or asked or not self.gets_syncs:
            return {}
        overrides = {**json.loads(given.get("json_model_override_args") or "{}"), "quantization_config": None}
        return {"json_model_override_args": json.dumps(overrides), "load_format": "dummy"}
