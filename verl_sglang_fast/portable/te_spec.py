"""Gives megatron-core, from 0.18 on, the stand-ins for Transformer Engine's layers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, SequentialMLP, TEGroupedMLP

from verl_sglang_fast.portable.te_layers import (
    TEColumnParallelGroupedLinear,
    TEColumnParallelLinear,
    TEDotProductAttention,
    TELayerNormColumnParallelLinear,
    TELinear,
    TENorm,
    TERowParallelGroupedLinear,
    TERowParallelLinear,
)

if TYPE_CHECKING:
    from torch import nn


class SpecProvider(LocalSpecProvider):
    def linear(self) -> type:
        return TELinear

    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return TELayerNormColumnParallelLinear

    def layer_norm(self, *args: object, **kwargs: object) -> type:
        return TENorm

    def core_attention(self) -> type:
        return TEDotProductAttention

    def grouped_mlp_modules(self, grouped: bool) -> partial[nn.Module]:
        if not grouped:
            each = MLPSubmodules(linear_fc1=TEColumnParallelLinear, linear_fc2=TERowParallelLinear)
            return partial(SequentialMLP, submodules=each)
        layers = GroupedMLPSubmodules(linear_fc1=TEColumnParallelGroupedLinear, linear_fc2=TERowParallelGroupedLinear)
        return partial(TEGroupedMLP, submodules=layers)
