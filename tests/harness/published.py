"""Small models in folders that have the quirks of the published DeepSeek-V3 and Moonlight."""

import base64
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from verl_sglang_fast.portable.published_models import PUBLISHED
from verl_sglang_fast.portable.tiny_models import ARCHITECTURES, make_checkpoint

CODE = Path(__file__).with_name("remote_code")
AUTO_MAP = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
QUIRKS = {
    "DeepSeek-V3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "auto_map": AUTO_MAP,
        "quantization_config": FP8,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {**YARN, "beta_fast": 32, "beta_slow": 1},
    },
    "Moonlight-16B": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "auto_map": AUTO_MAP,
        "max_position_embeddings": 8192,
        "rope_theta": 50000.0,
    },
    "Qwen3-30B-A3B": {"architectures": ["Qwen3MoeForCausalLM"], "max_position_embeddings": 40960, "rope_theta": 1e6},
}
SPECIAL = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "[PAD]", "[UNK]"]
TEMPLATE = (
    "{% for turn in messages %}<|im_{{ turn.role }}|><|im_middle|>{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|><|im_middle|>{% endif %}"
)


def config_only(folder, name, **changes):
    """The real shapes. Any code that the config names is absent, so running it would fail."""
    folder.mkdir(parents=True, exist_ok=True)
    fields = {**PUBLISHED[name], **QUIRKS[name], "torch_dtype": "bfloat16", "tie_word_embeddings": False, **changes}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def deepseek_v3(folder, **changes):
    """In FP8 with its scales, and with an MTP layer."""
    weights, fields = _start(folder, "deepseek-v3", "DeepSeek-V3", changes)
    last = f"model.layers.{fields['num_hidden_layers'] - 1}."
    extra = f"model.layers.{fields['num_hidden_layers']}."
    weights |= {name.replace(last, extra): tensor.clone() for name, tensor in weights.items() if name.startswith(last)}
    for name in [name for name in weights if "_proj" in name]:
        rows, columns = weights[name].shape
        scales = 2.0 ** torch.randint(-9, -6, (-(-rows // 128), -(-columns // 128)))
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / spread).to(torch.float8_e4m3fn), scales
    _finish(folder, weights, fields)


def moonlight(folder, **changes):
    """With a tokenizer that is code, and with RoPE's frequencies among its weights."""
    weights, fields = _start(folder, "moonlight", "Moonlight-16B", changes)
    for layer in range(fields["num_hidden_layers"]):
        weights[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = torch.rand(fields["qk_rope_head_dim"] // 2)
    for stale in (*folder.glob("tokenizer*"), *folder.glob("chat_template*"), folder / "generation_config.json"):
        stale.unlink()
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [b"%d" % number for number in range(10, 10 + fields["vocab_size"] - 256 - len(SPECIAL))]
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(tokens))
    )
    tokenizer = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": t, "special": True} for n, t in enumerate(SPECIAL, len(tokens))},
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad", "unk")},
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    fields.pop("pad_token_id")
    _finish(folder, weights, {**fields, "bos_token_id": len(tokens), "eos_token_id": len(tokens) + 2})


def _start(folder, architecture, name, changes):
    make_checkpoint(folder, architecture, **changes)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    fields = json.loads((folder / "config.json").read_text())
    newer = ("rope_parameters", "dtype", "head_dim", "qk_head_dim", "rope_interleave", "transformers_version")
    fields = {**ARCHITECTURES[architecture], **{key: value for key, value in fields.items() if key not in newer}}
    return weights, {**fields, **QUIRKS[name], "torch_dtype": "bfloat16"}


def _finish(folder, weights, fields):
    files = {name: f"model-{number % 3 + 1:05}-of-00003.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(fields))
    for code in CODE.glob("*.py"):
        shutil.copy(code, folder)
