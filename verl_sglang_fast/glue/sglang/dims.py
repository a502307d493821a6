"""A model's dimensions, from SGLang's `ModelConfig`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_sglang_fast.memory.estimates import ModelDims

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


def dims_of(config: ModelConfig) -> ModelDims:
    def field(name: str) -> int:
        value = getattr(config.hf_text_config, name, None)
        return value if isinstance(value, int) else 0

    experts = field("num_experts_per_tok")
    dense = field("intermediate_size") or 4 * config.hidden_size
    mlp = (experts + field("n_shared_experts")) * (field("moe_intermediate_size") or dense) if experts else dense
    heads = config.num_attention_heads + config.num_key_value_heads
    return ModelDims(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        attention=heads * (config.head_dim + getattr(config, "v_head_dim", config.head_dim)),
        mlp=mlp,
        experts=experts,
        vocabulary=config.vocab_size,
        expanded=config.num_attention_heads
        * (2 * field("qk_nope_head_dim") + field("qk_rope_head_dim") + field("v_head_dim"))
        if field("kv_lora_rank")
        else 0,
    )
