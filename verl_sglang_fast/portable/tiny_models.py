"""Small random checkpoints of real architectures, made offline."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import transformers
from safetensors import safe_open
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_SHARED: dict[str, object] = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK_V3: dict[str, object] = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    # All different, since a mix-up of two equal sizes raises no error.
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    # The published config.json has these and SGLang reads them, though transformers does not.
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "aux_loss_alpha": 0.001,
    "seq_aux": True,
}
REAL_MLA_HEADS: dict[str, int] = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
"""For a model that generates on a GPU, where SGLang's kernels are written for these sizes."""
_QWEN3: dict[str, object] = {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 32}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "deepseek-v3": _DEEPSEEK_V3,
    "moonlight": {**_DEEPSEEK_V3, "q_lora_rank": None, "n_group": 1, "n_shared_experts": 2},
    "qwen3": _QWEN3,
    "qwen3-moe": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
}

# verl picks a prompt builder by model type, and each looks up its own family's special tokens.
_SPECIAL_TOKENS = [
    *("<pad>", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    *("<｜User｜>", "<｜Assistant｜>", "<｜tool▁outputs▁end｜>"),
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>"),
]
_CHAT_TEMPLATE = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}{% if add_generation_prompt %}> {% endif %}"


def tiny_config(architecture: str, **changes: object) -> dict[str, Any]:
    return {**_SHARED, **ARCHITECTURES[architecture], **changes}


def make_checkpoint(folder: Path, architecture: str, seed: int = 0, **changes: object) -> None:
    """Write a Hugging Face folder, with a tokenizer of single bytes."""
    config = AutoConfig.for_model(**tiny_config(architecture, **changes))
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _without_hub_kernels():
        torch.manual_seed(seed)
        model = _random_model(config)
        # Norms and biases start as constants, which would hide a swap of two of them.
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor.copy_((tensor + torch.randn_like(tensor) / 10).bfloat16())  # Megatron loads them as bf16
        # A random model samples the pad token too, and its row of zeros would blow up the gradient.
        model.get_input_embeddings().weight[config.pad_token_id].normal_(std=config.initializer_range)
    model.save_pretrained(folder)
    _byte_tokenizer(config.vocab_size).save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as weights:  # mbridge needs an index even for one file
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights.keys(), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Transformers would download kernels as it builds a Mamba layer, whatever USE_HUB_KERNELS says."""
    from transformers.integrations import hub_kernels

    with mock.patch.object(hub_kernels, "_kernels_available", False, create=True):
        yield


def _random_model(config: PreTrainedConfig) -> PreTrainedModel:
    if not transformers.__version__.startswith("4."):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if getattr(config, "q_lora_rank", 0) is not None:
        return AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)
    # The transformers of verl 0.5's time cannot build MLA with one query projection, as Moonlight has it.
    config.q_lora_rank = 1
    model = _random_model(config)
    model.config.q_lora_rank = None
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj = torch.nn.Linear(
            config.hidden_size, attention.q_b_proj.out_features, False, dtype=torch.bfloat16
        )
        del attention.q_a_proj, attention.q_a_layernorm, attention.q_b_proj
    return model


def _byte_tokenizer(size: int) -> PreTrainedTokenizerFast:
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [str(number) for number in range(10, 10 + size - len(tokens))]  # no merge ever makes these
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    pad, bos, eos, *others = _SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        additional_special_tokens=others,
        chat_template=_CHAT_TEMPLATE,
    )
