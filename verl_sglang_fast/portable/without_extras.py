"""Megatron and Megatron-Bridge without the packages that only some of their models need."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from verl_sglang_fast.import_hooks import after_import, before_import

if TYPE_CHECKING:
    import torch


@after_import("megatron.core.ssm.gated_delta_net")
def _builds_without_linear_attention_kernels(module: Any) -> None:
    """Only the forward calls them."""
    module.HAVE_FLA = True


@after_import("megatron.core.ssm.mamba_mixer")
def _builds_without_mamba_kernels(module: Any) -> None:
    """Only the forward calls them, but their package also has the class of one norm."""
    if not module.HAVE_MAMBA_SSM:
        from torch import nn

        class ExtendedRMSNorm(nn.RMSNorm):
            def __init__(self, size: int, eps: float, device: torch.device, dtype: torch.dtype, **_: object) -> None:
                super().__init__(size, eps, device=device, dtype=dtype)

        module.HAVE_MAMBA_SSM = True
        module.ExtendedRMSNorm = ExtendedRMSNorm


@before_import("megatron.bridge")
def _without_diffusion_models(package: ModuleType) -> None:
    """It always imports them, and they need diffusers and Transformer Engine's compiled part."""
    parent = package
    for name in ("diffusion", "models"):
        empty = sys.modules[f"{parent.__name__}.{name}"] = ModuleType(f"{parent.__name__}.{name}")
        setattr(parent, name, empty)
        parent = empty
