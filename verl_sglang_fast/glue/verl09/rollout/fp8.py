"""verl's quantizer, for an engine that holds its weights in blocks of FP8.

verl chooses what to quantize from a list of names, which misses MLA and stacked experts. We ask the engine.
See https://github.com/verl-project/verl/pull/4415
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from verl.utils.device import get_device_id

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.spec import RolloutSpec
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.layout.blocks import BLOCK, scale_name
from verl_sglang_fast.layout.dtypes import dtype_name
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.weight_files import read_headers


@dataclass(frozen=True)
class VerlsQuantizer:
    dtype: torch.dtype
    model_folder: Path

    def quantize(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        # The kernel cannot read an offloaded parameter that the export passed on as it lay.
        codes, scales = seams.FP8_KERNEL.get()(matrix.to(get_device_id(), self.dtype), [BLOCK, BLOCK])
        return codes, scales.reshape(scales.shape[:2])

    def expected_export(self) -> list[Spec]:
        """The checkpoint's tensors, as a trainer holds them."""
        shapes = {name: header.shape for name, header in read_headers(self.model_folder).items()}
        if not shapes:
            raise ConfigError(
                f"This job's FP8 rollout needs the names of the model's tensors, and {self.model_folder} has no "
                "safetensors files. Set actor_rollout_ref.model.path to a folder with the weights."
            )
        scales = set(map(scale_name, shapes))
        return [Spec(name, shape, dtype_name(self.dtype)) for name, shape in shapes.items() if name not in scales]


def quantizer_for(rollout: RolloutSpec, model_folder: str) -> VerlsQuantizer | None:
    return VerlsQuantizer(getattr(torch, rollout.dtype), Path(model_folder)) if rollout.quantization == "fp8" else None
