"""Megatron's Transformer Engine layer spec and Megatron-Bridge, where Transformer Engine is absent or hidden.

Megatron's own fallback spec names and shards its parameters differently from the one that users train with.
"""

from __future__ import annotations

import builtins
from types import ModuleType
from typing import Any

from verl_sglang_fast.import_hooks import after_import, before_import


@after_import("megatron.core")
def _stand_in_layers(_: object) -> None:
    from megatron.core.extensions import transformer_engine, transformer_engine_spec_provider
    from megatron.core.models.gpt import experimental_attention_variant_module_specs, gpt_layer_specs, moe_module_specs
    from megatron.core.models.gpt.heterogeneous import heterogeneous_layer_specs
    from megatron.core.models.vision import vit_layer_specs
    from megatron.core.transformer import multi_latent_attention, transformer_block

    from verl_sglang_fast.portable import te_layers, te_spec

    # Some models take their layers from these, and not from a spec provider.
    for module in (transformer_engine, heterogeneous_layer_specs, vit_layer_specs):
        vars(module).update({name: layer for name, layer in vars(te_layers).items() if name.startswith("TE")})
    for specs in (experimental_attention_variant_module_specs, gpt_layer_specs, moe_module_specs):
        specs.TESpecProvider = te_spec.SpecProvider
    transformer_engine_spec_provider.TESpecProvider = te_spec.SpecProvider  # from 0.19, MLA asks for it here
    gpt_layer_specs.TENorm = transformer_block.LayerNormImpl = te_layers.TENorm
    multi_latent_attention.TELinear = te_layers.TELinear


_ASK_FOR_TE = (
    "bailing.bailing_moe2_bridge",
    "deepseek.deepseek_v2_bridge",
    "deepseek.deepseek_v3_bridge",
    "glm.glm45_bridge",
    "glm.glm47_flash_bridge",
)


@after_import(*(f"megatron.bridge.models.{name}" for name in _ASK_FOR_TE))
def _use_the_te_spec(module: Any) -> None:
    module.HAVE_TE = True


@after_import("megatron.bridge.peft.utils")
def _adapters_for_the_stand_ins(module: Any) -> None:
    """Those that are subclasses of Megatron's own layers must not count as Transformer Engine's."""
    module.TECL = (module.TEColumnParallelGroupedLinear,)
    module.TERL = (module.TERowParallelGroupedLinear,)


class _Placeholder(ModuleType):
    """Has every submodule and every class, none of which does anything."""

    def __getattr__(self, name: str) -> type | _Placeholder:
        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else _Placeholder(name)


@before_import(
    "megatron.bridge.models.gpt_full_te_layer_autocast_spec",
    "megatron.bridge.models.sarvam.sarvam_provider",
    "megatron.bridge.peft.lora",
    "megatron.bridge.peft.lora_layers",
)
def _importable_without_te(module: Any) -> None:
    """Only these modules see the placeholder. Megatron itself must go on finding no Transformer Engine."""

    def import_or_pretend(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        absent = name.partition(".")[0] == "transformer_engine"
        return _Placeholder(name) if absent else builtins.__import__(name, *args, **kwargs)

    module.__builtins__ = vars(builtins) | {"__import__": import_or_pretend}
