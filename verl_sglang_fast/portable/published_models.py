"""The published shapes of three models, in bf16 and without multi-token prediction."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast.portable.tiny_models import ARCHITECTURES, REAL_MLA_HEADS

PUBLISHED: dict[str, dict[str, Any]] = {
    "DeepSeek-V3": {
        **ARCHITECTURES["deepseek-v3"],
        **REAL_MLA_HEADS,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
    },
    "Moonlight-16B": {
        **ARCHITECTURES["moonlight"],
        **REAL_MLA_HEADS,
        "vocab_size": 163840,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
    },
    "Qwen3-30B-A3B": {
        **ARCHITECTURES["qwen3-moe"],
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
}
