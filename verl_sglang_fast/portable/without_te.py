"""Megatron's Transformer Engine layer spec and Megatron-Bridge, where Transformer Engine is not installed.

Megatron's own fallback spec names and shards its parameters differently from the one that users train with.
"""

from __future__ import annotations

import builtins
import importlib.util
import sys
from types import ModuleType
from typing import Any

from verl_sglang_fast.import_hooks import after_import, before_import


@after_import("megatron.core")
def _stand_in_layers(_: Any) -> None:
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import multi_latent_attention, transformer_block

    from verl_sglang_fast.portable import te_layers, te_spec

    gpt_layer_specs.TESpecProvider = te_spec.SpecProvider
    gpt_layer_specs.TENorm = transformer_block.LayerNormImpl = te_layers.TENorm
    multi_latent_attention.TELinear = te_layers.TELinear


_ASK_FOR_TE = ("deepseek.deepseek_v2", "deepseek.deepseek_v3", "glm.glm45", "glm.glm47_flash")


@after_import(*(f"megatron.bridge.models.{name}_bridge" for name in _ASK_FOR_TE))
def _use_the_te_spec(module: Any) -> None:
    module.HAVE_TE = True


class _Placeholder(ModuleType):
    """Has every submodule and every class, none of which does anything."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else _Placeholder(name)


@before_import(
    "megatron.bridge.models.gpt_full_te_layer_autocast_spec",
    "megatron.bridge.peft.lora",
    "megatron.bridge.peft.lora_layers",
)
def _importable_without_te(module: Any) -> None:
    """Only these modules see the placeholder. Megatron itself must go on finding no Transformer Engine."""

    def import_or_pretend(name: str, *args: Any, **kwargs: Any) -> Any:
        absent = name.partition(".")[0] == "transformer_engine"
        return _Placeholder(name) if absent else builtins.__import__(name, *args, **kwargs)

    module.__builtins__ = vars(builtins) | {"__import__": import_or_pretend}


@before_import("megatron.bridge")
def _importable_without_diffusers(package: Any) -> None:
    if importlib.util.find_spec("diffusers") is None:
        parent = package
        for name in ("diffusion", "models"):
            empty = sys.modules[f"{parent.__name__}.{name}"] = ModuleType(f"{parent.__name__}.{name}")
            setattr(parent, name, empty)
            parent = empty
