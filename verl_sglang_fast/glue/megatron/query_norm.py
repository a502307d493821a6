"""Have Megatron build MLA without a query LoRA as such models were published."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from verl_sglang_fast.glue.megatron import seams
from verl_sglang_fast.glue.seam import Function

if TYPE_CHECKING:
    from megatron.core.transformer.mla_qk_norm_config import QKNormConfigResolver


@functools.cache
def leave_out_query_norm() -> None:
    """From 0.19, megatron-core puts a norm before the queries of Moonlight and DeepSeek-V2-Lite.

    Neither their files nor SGLang has one, so the trainer would run another model than the engine.
    See https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/5261
    """

    @seams.CHOOSE_MLA_LAYERS.wrap
    def keep_the_specs_projection(megatrons_choice: Function, resolver: QKNormConfigResolver) -> dict[str, object]:
        layers = megatrons_choice(resolver)
        if resolver.config.q_lora_rank is None and resolver.submodules.linear_q_proj is not None:
            layers["linear_q_proj"] = resolver.submodules.linear_q_proj
        return layers
