"""Weights that any process can make again from their names."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.manifest import Spec

LORA_RANK = 32


def random_weight(spec: Spec, seed: int, tied: bool, device: torch.device) -> Tensor:
    """The values are exact in bf16, so no cast on the way changes them."""
    name = "model.embed_tokens.weight" if tied and spec.name == "lm_head.weight" else spec.name
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    values = torch.empty(spec.shape, dtype=torch.bfloat16, device=device).normal_(std=0.02, generator=generator)
    return values.to(dtype_named(spec.dtype))
