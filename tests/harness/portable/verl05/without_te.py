"""megatron-core 0.12's Transformer Engine layer spec, where Transformer Engine is not installed."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from verl_sglang_fast.import_hooks import after_import


@after_import("megatron.core")
def _stand_in_layers(_: Any) -> None:
    from megatron.core.models.gpt import gpt_layer_specs, moe_module_specs
    from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import transformer_block

    te_layers = import_module("verl_sglang_fast.portable.te_layers")
    te_layers._GroupedLinear.marks_weights_as_sharded = True  # as release 2.2 does; verl 0.5's export needs it
    layers = {name: layer for name, layer in vars(te_layers).items() if name.startswith("TE")}
    for specs in (gpt_layer_specs, moe_module_specs):
        vars(specs).update(layers, TEColumnParallelLinear=ColumnParallelLinear, TERowParallelLinear=RowParallelLinear)
        specs.is_te_min_version = lambda version: True
    transformer_block.LayerNormImpl = te_layers.TENorm


@after_import("megatron.core.optimizer.distrib_optimizer")
def _no_fp8_parameters(module: Any) -> None:
    """At each step it would raise for want of Transformer Engine, though it has nothing to quantize."""
    module.quantize_param_shard = lambda *args: None
