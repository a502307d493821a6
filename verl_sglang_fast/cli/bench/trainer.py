"""A real Megatron model on one rank, with its parameters laid out as verl's are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.peft.lora import LoRA
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from transformers import AutoConfig
from verl.utils.megatron_utils import load_megatron_model_to_gpu, offload_megatron_model_to_cpu

from verl_sglang_fast.cli.bench.random_weights import LORA_RANK, random_weight
from verl_sglang_fast.glue.megatron.offload import tensors_of
from verl_sglang_fast.glue.megatron.parameter_store import HostCopyStore
from verl_sglang_fast.glue.megatron.query_norm import leave_out_query_norm
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.memory.job import PARAMETERS
from verl_sglang_fast.offload.store import ModelStore
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport.device import release_cached_memory

_LINEAR_LAYERS = ["*.linear_qkv", "*.linear_*proj", "*.linear_fc1", "*.linear_fc2"]


class MegatronModel:
    def __init__(self, folder: Path, device: torch.device, merges_lora: bool = False) -> None:
        self._merges_lora = merges_lora
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        leave_out_query_norm()
        config = AutoConfig.from_pretrained(folder)
        self.tied = bool(config.tie_word_embeddings)
        self._bridge = AutoBridge.from_hf_config(config)
        provider = self._bridge.to_megatron_provider(load_weights=False)
        provider.apply_overrides_and_finalize(
            dtype=torch.bfloat16, overrides={**MEGATRON_WITHOUT_FUSIONS, "perform_initialization": False}
        )
        self.models = provider.provide_distributed_model(wrap_with_ddp=False)
        if merges_lora:
            self.models = LoRA(_LINEAR_LAYERS, dim=LORA_RANK, alpha=2 * LORA_RANK)(self.models)
        self.flat = _flatten(list(self.models[0].parameters()), device)
        self._chunks = [_as_ddp(self.models[0], self.flat)]
        self.store = ModelStore(tensors_of(self._chunks, None, device), device)
        # verl, too, works these out once and keeps them.
        self._tasks = self._bridge._model_bridge.build_conversion_tasks(self._bridge.hf_pretrained, self.models)
        self.manifest = [Spec.of(name, tensor) for name, tensor in self.export()]
        self._load_random_weights(device)
        release_cached_memory(device)

    def export(self, as_stock: bool = False) -> Weights:
        """Stock verl looks for LoRA adapters at each export. We do not when there are none."""
        merges = as_stock or self._merges_lora
        weights: Weights = self._bridge.export_hf_weights(
            self.models, conversion_tasks=self._tasks, show_progress=False, merge_adapter_weights=merges
        )
        return weights

    def offload(self, as_stock: bool) -> None:
        """Either way, it copies nothing if the buffer is already on the host."""
        if as_stock:
            offload_megatron_model_to_cpu(self._chunks)
        else:
            self.store.offload_model()

    def reload(self) -> None:
        """verl's own."""
        load_megatron_model_to_gpu(self._chunks, load_grad=False)

    @contextmanager
    def offloaded(self) -> Iterator[Trainer]:
        """By our offload. Its host copy is gone afterwards, so that verl pins its own."""
        self.store.offload_model()
        yield Trainer(self.models, self.export, HostCopyStore(self._chunks, lambda: True, self.flat.device))
        self.store.keep([PARAMETERS])

    @torch.no_grad()
    def _load_random_weights(self, device: torch.device) -> None:
        specs = {spec.name: spec for spec in self.manifest}

        def make(names: Any) -> Any:
            if isinstance(names, dict):
                return {role: make(name) for role, name in names.items()}
            return random_weight(specs[names], 0, self.tied, device)

        for task in self._tasks:
            task.param_weight.copy_(task.mapping.hf_to_megatron(make(task.mapping.hf_param), task.megatron_module))
        for name, parameter in self.models[0].named_parameters():
            if ".adapter." in name:
                parameter.copy_(random_weight(Spec.of(name, parameter), 0, False, device))


def _flatten(parameters: list[torch.nn.Parameter], device: torch.device) -> torch.Tensor:
    """Make the parameters views of one buffer, as Megatron's DDP does. DDP's gradients would not fit the card."""
    shapes = [parameter.shape for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.new_empty(0)
    release_cached_memory(device)
    sizes = [shape.numel() for shape in shapes]
    flat = torch.zeros(sum(sizes), dtype=torch.bfloat16, device=device)
    for parameter, part, shape in zip(parameters, flat.split(sizes), shapes, strict=True):
        parameter.data = part.view(shape)
    return flat


def _as_ddp(model: torch.nn.Module, flat: torch.Tensor) -> Any:
    """As much of Megatron's DDP as offloading reads."""
    chunk = DistributedDataParallel.__new__(DistributedDataParallel)
    torch.nn.Module.__init__(chunk)
    chunk.module = model
    chunk.buffers = [SimpleNamespace(param_data=flat, grad_data=flat.new_empty(0))]
    chunk.expert_parallel_buffers = []
    return chunk
