"""Find the tensors of a Megatron model and of its optimizer that we offload."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.parallel_state import get_global_memory_buffer
from torch import Tensor, nn

from verl_sglang_fast.glue.megatron.optimizers import chained
from verl_sglang_fast.glue.megatron.streamed_optimizer import StreamedOptimizer
from verl_sglang_fast.glue.megatron.subclasses import first_subclass
from verl_sglang_fast.offload.mirror import Mirror
from verl_sglang_fast.offload.packed import PackedTensors
from verl_sglang_fast.offload.rule import ModelFacts, OptimizerFacts
from verl_sglang_fast.offload.store import ModelTensors, OptimizerState
from verl_sglang_fast.transport.async_copies import AsyncCopies

if TYPE_CHECKING:
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer
    from megatron.core.optimizer import MegatronOptimizer

_STATE_KEYS = ("exp_avg", "exp_avg_sq", "master_param")


class _DdpMirror(Mirror):
    """It keeps its host copy and sizes where verl's own functions look for them, since some are called directly."""

    def __init__(self, buffer: _ParamAndGradBuffer, copies: AsyncCopies) -> None:
        self._flat = buffer.param_data
        super().__init__(self._flat.untyped_storage(), self._flat.nbytes, copies)
        buffer.param_data_size = self._flat.numel()
        buffer.grad_data_size = buffer.grad_data.numel()

    @property
    def host(self) -> Tensor | None:
        return getattr(self._flat, "cpu_data", None)

    @host.setter
    def host(self, tensor: Tensor | None) -> None:
        self._flat.cpu_data = None if tensor is None else tensor.view(self._flat.dtype)


def model_facts(chunks: Sequence[nn.Module], trains: bool) -> ModelFacts:
    buffers = _buffers(chunks)
    distributed = all(buffer.param_data is not None for buffer in buffers)
    flats = []
    if distributed:
        for buffer in buffers:
            flats += [buffer.param_data, buffer.grad_data]
    return ModelFacts(
        subclass=first_subclass(chunks),
        in_megatrons_ddp=not trains or all(isinstance(chunk, DistributedDataParallel) for chunk in chunks),
        has_distributed_optimizer=distributed,
        registers_buffers=any(getattr(buffer, "nccl_ub", False) for buffer in buffers),
        shares_buffers=any(flat.untyped_storage().nbytes() != flat.nbytes for flat in flats),
    )


def optimizer_facts(optimizer: MegatronOptimizer, may_stream: bool) -> OptimizerFacts:
    optimizers = chained(optimizer)
    configs = [each.config for each in optimizers]
    distributed = all(isinstance(each, DistributedOptimizer) for each in optimizers)
    return OptimizerFacts(
        runs_on_cpu=not may_stream and any(config.optimizer_cpu_offload for config in configs),
        is_distributed_adam=distributed and all(config.optimizer == "adam" for config in configs),
        has_fp8_moments=any(torch.uint8 in (config.exp_avg_dtype, config.exp_avg_sq_dtype) for config in configs),
    )


def tensors_of(chunks: Sequence[nn.Module], optimizer: MegatronOptimizer, device: torch.device) -> ModelTensors:
    """Of a model that is on the device. `optimizer` is None if it is not ours to offload."""
    copies = AsyncCopies(device)
    buffers = _buffers(chunks)

    def outside_buffers() -> Iterator[Tensor]:
        for chunk in chunks:
            for parameter in chunk.parameters():
                if not (buffers and parameter.requires_grad):
                    yield parameter

    trained: list[Mirror] = [_DdpMirror(buffer, copies) for buffer in buffers]
    frozen = PackedTensors(outside_buffers, device, copies)
    parameters: list[Tensor] = []
    for chunk in chunks:
        parameters.extend(chunk.parameters())
    gradients = [buffer.grad_data for buffer in buffers]
    state = None if optimizer is None else _state_of(optimizer, device, copies)
    return ModelTensors(
        trained=trained,
        frozen=frozen,
        parameters=parameters,
        gradients=gradients,
        optimizer=state,
        free_workspaces=functools.partial(_free_quantized_weights, chunks),
    )


def _state_of(optimizer: MegatronOptimizer, device: torch.device, copies: AsyncCopies) -> OptimizerState:
    optimizers = [each for each in chained(optimizer) if each.optimizer is not None]  # a rank may train nothing
    streamed = [each.optimizer for each in optimizers if isinstance(each.optimizer, StreamedOptimizer)]
    resident = [each for each in optimizers if each.optimizer not in streamed]

    def masters() -> Iterator[Tensor]:
        for each in optimizers:
            for group in each.shard_fp32_from_float16_groups:
                yield from (master for master in group if master is not None)

    def moments() -> Iterator[Tensor]:
        for adam in streamed:
            yield from adam.resident_state()
        for each in resident:
            for shard in _shards(each):
                state = each.optimizer.state.get(shard, {})
                yield from (state[key] for key in _STATE_KEYS if key in state)

    def future_sizes() -> Iterator[int]:
        for adam in streamed:
            yield from adam.resident_sizes()
        for each in resident:
            for shard in _shards(each):
                yield from (shard.numel() * itemsize for itemsize in _state_itemsizes(each, shard))

    def reserve(leaves: bool) -> None:
        if leaves:
            packed_moments.reserve(future_sizes())
        for adam in streamed:
            adam.reserve()

    packed_moments = PackedTensors(moments, device, copies)
    return OptimizerState([PackedTensors(masters, device, copies), packed_moments], reserve, _free_training_workspaces)


def _state_itemsizes(optimizer: MegatronOptimizer, shard: Tensor) -> list[int]:
    """If this is wrong, the first offload pins its memory again."""
    config = optimizer.config
    itemsizes = [config.exp_avg_dtype.itemsize, config.exp_avg_sq_dtype.itemsize]
    if getattr(optimizer.optimizer, "master_weights", False):
        remainders = config.store_param_remainders and shard.dtype == torch.bfloat16
        itemsizes.append(2 if remainders else config.main_params_dtype.itemsize)
    return itemsizes


def _buffers(chunks: Sequence[nn.Module]) -> list[_ParamAndGradBuffer]:
    buffers = []
    for chunk in chunks:
        if isinstance(chunk, DistributedDataParallel):
            buffers += [*chunk.buffers, *chunk.expert_parallel_buffers]
    return buffers


def _shards(optimizer: MegatronOptimizer) -> Iterator[Tensor]:
    for group in optimizer.optimizer.param_groups:
        yield from group["params"]


def _free_quantized_weights(chunks: Sequence[nn.Module]) -> None:
    """Transformer Engine caches them when it computes in FP8."""
    for chunk in chunks:
        for layer in chunk.modules():
            vars(layer).get("_fp8_workspaces", {}).clear()


def _free_training_workspaces() -> None:
    get_global_memory_buffer().buffer.clear()
    getattr(sys.modules.get("transformer_engine.pytorch.module.base"), "_dummy_wgrads", {}).clear()
