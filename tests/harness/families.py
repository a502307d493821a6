"""A tiny checkpoint, and unlike layouts, for each text architecture of both Megatron-Bridge and SGLang."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessor

from harness.cluster import Serve, Train
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, make_checkpoint

TRAIN, SERVE = Train(tp=2, pp=2, kind="family_ranks.Megatron"), Serve(tp=4, kind="family_ranks.Engine")
DENSE, MOE = (replace(TRAIN, etp=2), SERVE), (replace(TRAIN, ep=2), replace(SERVE, ep=2))


@dataclass
class Family:
    base: str
    """The tiny model to start from."""
    layouts: tuple
    changes: dict = field(default_factory=dict)
    """With a `model_type`, transformers builds that relative, since it lacks the family itself."""
    published: dict = field(default_factory=dict)
    """Fields of config.json that transformers does not write."""
    convert: Callable = dict
    """From the relative's tensors to the family's."""
    tower: bool = False
    """SGLang serves the family only with its vision tower."""


WITHOUT_MODEL_CODE = ("kimi_k2", "mimo_v2_flash", "nemotron-nas", "sarvam_mla", "sarvam_moe", "step3p5")
"""FSDP needs the code in their published folders, which these folders lack."""
NOT_UNDER_FSDP = (*WITHOUT_MODEL_CODE, "falcon_h1", "nemotron_h")
"""See docs/models.md."""


def make_family(folder, name, seed, wide=False):
    """`wide` gives it the sizes that FP8 and a GPU's kernels need."""
    family = in_whole_blocks(FAMILIES[name]) if wide else FAMILIES[name]
    make_checkpoint(folder, family.base, seed, **{"model_type": name, **family.changes})
    torch.manual_seed(seed)
    if family.tower:
        add_tower(folder, name)
    weights = {name: tensor.clone() for name, tensor in family.convert(load_file(folder / "model.safetensors")).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": name} | family.published))
    return folder


def in_whole_blocks(family):
    """Wide enough that each of two ranks holds whole blocks of FP8."""

    def widened(fields):
        found = dict(fields)
        for name, value in fields.items():
            if isinstance(value, dict) and name != "rope_scaling":
                found[name] = widened(value)
            elif name.endswith("head_dim"):
                found[name] = 128
            elif name.endswith("intermediate_size") or name.startswith("share_expert_dim"):
                found[name] = 256
        return found

    base = REAL_MLA_HEADS | {"q_lora_rank": 128} if family.base in ("deepseek-v3", "moonlight") else {"head_dim": 128}
    if family.base == "moonlight":
        del base["q_lora_rank"]
    if family.base != "qwen3":
        base["moe_intermediate_size"] = 256
    if "head_dim" in base:
        base["hidden_size"] = 512  # some families take a head's width from this
        base["intermediate_size"] = 1024  # and some bridges cannot tell how a square matrix lies
    return replace(family, changes=base | widened(family.changes), published=widened(family.published))


def add_tower(folder, model_type):
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 4, "out_hidden_size": 128}
    text = json.loads((folder / "config.json").read_text())
    if text["hidden_size"] > 128:
        tower |= {"hidden_size": 256, "intermediate_size": 256, "out_hidden_size": text["hidden_size"]}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config={**tower, "deepstack_visual_indexes": []})
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.config.text_config.full_attention_interval = 2  # transformers drops it, and SGLang needs it
    for parameter in model.parameters():
        # Megatron keeps some norms less 1, which is exact only near 1.
        parameter.data.copy_(noise(*parameter.shape) / 10 + (parameter.dim() == 1))
    model.save_pretrained(folder, save_original_format=False)  # with experts stacked, as published
    Qwen2VLImageProcessor().save_pretrained(folder)


def named(architecture, **fields):
    """Both libraries pick their code by these two fields, and neither imports the module."""
    return {"architectures": [architecture], "auto_map": {"AutoModelForCausalLM": f"absent.{architecture}"}, **fields}


def renamed(weights, renames):
    for old, new in renames.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return weights


def noise(*shape):
    return torch.randn(shape).bfloat16()


def as_bailing(weights):
    for query in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[query.replace("q_proj", "query_key_value")] = torch.cat(parts)
    renames = {"self_attn": "attention", "o_proj": "dense", "q_norm": "query_layernorm", "k_norm": "key_layernorm"}
    return renamed(weights, {**renames, "embed_tokens": "word_embeddings", "e_score_correction": "expert"})


def turned_over(weights):
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in weights.items()}


def as_mimo_v2(weights):
    for name in [name for name in weights if ".o_proj." in name]:
        if ".1." in name or ".3." in name:
            weights[name.replace("o_proj.weight", "attention_sink_bias")] = noise(4)
    return {name: tensor for name, tensor in weights.items() if "shared_experts" not in name}


def as_step3p5(weights):
    for first in [name for name in weights if ".experts.0." in name]:
        experts = [weights.pop(first.replace(".experts.0.", f".experts.{number}.")) for number in range(8)]
        weights[first.replace("mlp.experts.0", "moe")] = torch.stack(experts)
    for name in [name for name in weights if ".q_proj." in name]:
        weights[name.replace("q_proj", "g_proj")] = noise(4, weights[name].shape[1])
    renames = {"mlp.gate.e_score_correction": "moe.router", "mlp.gate.": "moe.gate."}
    return renamed(weights, {**renames, "mlp.shared_experts": "share_expert"})


TIED = {"tie_word_embeddings": True}
GEMMA = {**TIED, "query_pre_attn_scalar": 32}
GEMMA4_WINDOWS = {"swa_num_key_value_heads": 2, **dict.fromkeys(("swa_head_dim", "swa_v_head_dim", "v_head_dim"), 128)}
"""SGLang works these out only for a model with its towers."""
NEMOTRON_H_ENGINE = {"attention_backend": "torch_native", "json_model_override_args": '{"mamba_n_groups": 4}'}
"""It refuses Triton's attention, and reads the number of groups under another name than transformers writes."""
GLM = {
    "model_type": "glm4_moe",
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "use_qk_norm": True,
}
LING = {
    "rope_theta": 1e4,
    "num_experts": 8,
    "num_shared_experts": 1,
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "use_qkv_bias": False,
    "use_bias": False,
    "embedding_dropout": 0.0,
}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "full_attention_interval": 2,
}
LINEAR_MOE = {**LINEAR, "shared_expert_intermediate_size": 96}
MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    }
}
ALTERNATING = ["full_attention", "sliding_attention"] * 2

FAMILIES = {
    "bailing_moe_v2": Family("qwen3", MOE, GLM, named("BailingMoeV2ForCausalLM", **LING), as_bailing),
    "deepseek_v2": Family(
        "deepseek-v3", MOE, {"topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": False}
    ),
    "deepseek_v3": Family("deepseek-v3", MOE),
    "ernie4_5_moe": Family("qwen3", MOE, {"moe_intermediate_size": 64, "moe_k": 2, "moe_num_experts": 8}),
    "falcon_h1": Family(
        "qwen3",
        DENSE,
        {
            "mamba_d_ssm": 256,
            "mamba_n_heads": 16,
            "mamba_n_groups": 4,
            "mamba_d_state": 32,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
        },
    ),
    "gemma": Family("qwen3", DENSE, TIED),
    "gemma2": Family("qwen3", DENSE, GEMMA, {"hidden_act": "gelu_pytorch_tanh"}),
    "gemma3_text": Family("qwen3", DENSE, {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4_text": Family(
        "qwen3",
        (MOE[0], replace(MOE[1], extra={"json_model_override_args": json.dumps(GEMMA4_WINDOWS)})),
        {
            **TIED,
            "head_dim": 128,
            "global_head_dim": 128,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "layer_types": ALTERNATING[::-1],
        },
    ),
    "glm4_moe": Family("qwen3", MOE, {**GLM, "attention_bias": True}),
    "glm4_moe_lite": Family("deepseek-v3", MOE),
    "glm_moe_dsa": Family(
        "deepseek-v3", MOE, {"index_n_heads": 4, "index_topk": 64, "mlp_layer_types": ["dense", *["sparse"] * 3]}
    ),
    "gpt_oss": Family(
        "qwen3",
        (MOE[0], replace(SERVE, extra={"attention_backend": "triton"})),  # its bf16 loader fails under EP
        {"num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 7.0},
    ),
    "kimi_k2": Family("deepseek-v3", MOE, {"model_type": "deepseek_v3", "n_group": 1}, named("DeepseekV3ForCausalLM")),
    "llama": Family("qwen3", DENSE),
    "mimo": Family("qwen3", DENSE, {"model_type": "qwen2"}, named("MiMoForCausalLM", model_type="qwen2")),
    "mimo_v2_flash": Family(
        "qwen3",
        MOE,
        {**GLM, "use_qk_norm": False},
        named(
            "MiMoV2FlashForCausalLM",
            hybrid_layer_pattern=[0, 1, 0, 1],
            moe_layer_freq=[0, 1, 1, 1],
            n_shared_experts=0,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            layernorm_epsilon=1e-5,
            attention_value_scale=0.707,
            add_swa_attention_sink_bias=True,
            sliding_window_size=128,
            rope_theta=5e6,
            swa_rope_theta=1e4,
            v_head_dim=32,
            swa_head_dim=32,
            swa_v_head_dim=32,
            swa_num_attention_heads=4,
            swa_num_key_value_heads=2,
        ),
        as_mimo_v2,
    ),
    "minimax_m2": Family(
        "qwen3",
        MOE,
        {
            "num_experts_per_tok": 2,
            "num_local_experts": 8,
            "rotary_dim": 16,
            "use_routing_bias": True,
            "scoring_func": "sigmoid",
            "use_qk_norm": True,
        },
    ),
    "mistral": Family("qwen3", DENSE),
    "mixtral": Family(
        "qwen3",
        (replace(MOE[0], extra={"vanilla_mbridge": True}), MOE[1]),
        {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "nemotron-nas": Family(
        "qwen3",
        (replace(DENSE[0], transformer={"pipeline_dtype": torch.bfloat16}), SERVE),  # its bridge sets none
        {"model_type": "llama"},
        named(
            "DeciLMForCausalLM",
            block_configs=[
                {
                    "attention": {"n_heads_in_group": 2, "no_op": False, "replace_with_linear": False},
                    "ffn": {"ffn_mult": 3.0, "no_op": False, "replace_with_linear": False},
                }
            ]
            * 4,
        ),
    ),
    "nemotron_h": Family(
        "qwen3",
        (MOE[0], replace(MOE[1], extra=NEMOTRON_H_ENGINE)),
        {
            "moe_intermediate_size": 64,
            "moe_shared_expert_intermediate_size": 96,
            "hybrid_override_pattern": "M*E-",
            "mamba_num_heads": 16,
            "mamba_head_dim": 16,
            "n_groups": 4,
            "ssm_state_size": 32,
        },
        {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "mtp_layers_block_type": [], "mamba_n_groups": 4},
        lambda weights: renamed(weights, {"embedding.": "embeddings."}),
    ),
    "olmoe": Family("qwen3-moe", MOE, {"num_key_value_heads": 4}),
    "qwen2": Family("qwen3", DENSE),
    "qwen3": Family("qwen3", DENSE),
    "qwen3_5": Family("qwen3", DENSE, {**LINEAR, "model_type": "qwen3_5_text"}, tower=True),
    "qwen3_5_moe": Family("qwen3-moe", MOE, {**LINEAR_MOE, "model_type": "qwen3_5_moe_text"}, tower=True),
    "qwen3_moe": Family("qwen3-moe", MOE),
    "qwen3_next": Family("qwen3-moe", MOE, LINEAR_MOE, {"full_attention_interval": 2}),
    "qwen3_vl": Family("qwen3", DENSE, {**MROPE, "model_type": "qwen3"}, tower=True),
    "qwen3_vl_moe": Family(
        "qwen3-moe",
        MOE,
        {**MROPE, "model_type": "qwen3_moe", "moe_intermediate_size": 96},
        convert=turned_over,
        tower=True,
    ),
    "sarvam_mla": Family(
        "moonlight", MOE, {"model_type": "deepseek_v3", "n_shared_experts": 1}, named("SarvamMLAForCausalLM", **LING)
    ),
    "sarvam_moe": Family("qwen3", MOE, GLM, named("SarvamMoEForCausalLM", **LING), as_bailing),
    "step3p5": Family(
        "qwen3",
        MOE,
        GLM,
        named(
            "Step3p5ForCausalLM",
            num_attention_groups=2,
            moe_num_experts=8,
            moe_top_k=2,
            moe_layers_enum="1,2,3",
            share_expert_dim=64,
            share_expert_dims=64,
            layer_types=ALTERNATING,
            sliding_window=128,
            rope_theta=[1e4] * 4,
            rope_parameters=None,
            partial_rotary_factors=[0.5, 1.0] * 2,
            attention_other_setting={
                "attention_type": "sliding_attention",
                "num_attention_heads": 4,
                "num_attention_groups": 2,
                "head_dim": 32,
                "true_head_dim": 32,
            },
            use_head_wise_attn_gate=True,
            attention_output_gate=True,
            use_moe_router_bias=True,
            moe_router_activation="sigmoid",
            moe_router_scaling_factor=3.0,
            need_fp32_gate=True,
            swiglu_limits=[0.0] * 4,
            swiglu_limits_shared=[0.0] * 4,
            yarn_only_types=["full_attention"],
        ),
        as_step3p5,
    ),
}
