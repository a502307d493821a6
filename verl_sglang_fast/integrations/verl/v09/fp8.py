"""Quantise the export for an engine that holds its weights in blocks of FP8."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from verl.utils.device import get_device_id
from verl.utils.kernel.fp8_kernel import scaled_fp8_blockwise
from verl.utils.sglang.sglang_fp8_utils import SGLangFP8QuantizerHelper, _matches_ignored_layer

from verl_sglang_fast.layout.trace import Weights

_MLA = tuple(f".{name}.weight" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"))
"""SGLang holds these in FP8 and verl's rule passes over them, which leaves new weights with old scales.

See https://github.com/verl-project/verl/pull/4415
"""


class Quantiser:
    """verl's kernel and verl's choice of tensors. The engine's dry run refuses a choice that does not match it."""

    def __init__(self, config: dict[str, Any], dtype: torch.dtype) -> None:
        self._verls = SGLangFP8QuantizerHelper(config)
        self._block = config["weight_block_size"]
        self._dtype = dtype

    def __call__(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if not self._takes(name, tensor):
                yield name, tensor
                continue
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            # The kernel cannot read an offloaded parameter that the export passed on as it lay.
            narrow, scale = scaled_fp8_blockwise(whole.to(get_device_id(), self._dtype), self._block)
            yield name, narrow
            yield f"{name}_scale_inv", scale.reshape(scale.shape[:2])

    def _takes(self, name: str, tensor: Tensor) -> bool:
        if tensor.dim() != 2 or tensor.itemsize == 1:
            return False
        if name.endswith(_MLA):
            return not any(_matches_ignored_layer(name, layer) for layer in self._verls.ignored_layers)
        return bool(self._verls.should_quantize_param(name))
