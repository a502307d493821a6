"""What SGLang needs before and after it builds a model in FP8 that no checkpoint describes."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from torch import Tensor, nn

from verl_sglang_fast.glue.sglang import seams
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
    from sglang.srt.layers.quantization.fp8 import Fp8Config


def restore_cache_scales(model: nn.Module) -> None:
    """A dummy load of an FP8 model makes these random, no sync writes them, and Triton's attention divides by them."""
    for layer in model.modules():
        for name in ("k_scale", "v_scale"):
            scale = getattr(layer, name, None)
            meant = getattr(layer, f"{name}_float", None)
            if isinstance(scale, Tensor) and meant is not None:
                scale.data.fill_(meant)


def leave_ragged_layers_unquantized(
    sglangs_choice: Callable[..., QuantizeMethodBase | None], config: Fp8Config, layer: nn.Module, prefix: str
) -> QuantizeMethodBase | None:
    """SGLang raises on a fused layer whose parts are not whole blocks, in any layout. Linear attention has some.

    A published FP8 checkpoint lists such layers, and verl's config lists none.
    """
    parts = getattr(layer, "output_sizes", ())
    if config.weight_block_size and len(parts) > 1 and any(rows % config.weight_block_size[0] for rows in parts):
        _say_once(re.sub(r"\.\d+\.", ".*.", prefix), tuple(parts))
        return seams.UNQUANTIZED_LINEAR.get()()
    return sglangs_choice(config, layer, prefix)


@cache
def _say_once(layers: str, parts: tuple[int, ...]) -> None:
    logger.info("sglang_fast: %s stays unquantized, since its parts of %s rows are not whole FP8 blocks", layers, parts)
