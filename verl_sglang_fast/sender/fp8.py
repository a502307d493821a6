"""FP8 on `stream`: quantize whole tensors with verl's quantizer. The proof holds `direct` to the same bits."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl_sglang_fast.layout.blocks import scale_name, scale_shape
from verl_sglang_fast.layout.manifest import Spec, Weights


class Quantizer(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """To which it casts a matrix first."""

    def quantize(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Its codes, and the scales of its blocks."""

    def expected_export(self) -> list[Spec]:
        """For an export that cannot be traced. The engine must say what to quantize before the first sync."""


def quantize_export(
    weights: Weights, quantizer: Quantizer, quantized: Collection[str], manifest: list[Spec]
) -> Iterator[tuple[str, Tensor]]:
    """It adds each tensor to `manifest`, as it was exported."""
    for name, tensor in weights:
        manifest.append(Spec.of(name, tensor))
        if name in quantized:
            codes, scales = _quantize(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, quantizer)
            del tensor
            yield name, codes
            yield scale_name(name), scales
            del codes
        else:
            yield name, tensor
            del tensor  # or it would stay in memory while the next one is made


def _quantize(tensor: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    if tensor.dim() == 2:
        return quantizer.quantize(tensor)
    codes, scales = zip(*map(quantizer.quantize, tensor.flatten(0, -3)), strict=True)
    return torch.stack(codes).view(tensor.shape), torch.stack(scales).view(scale_shape(tuple(tensor.shape)))
