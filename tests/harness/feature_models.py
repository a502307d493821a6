"""Tiny checkpoints for the features that plain ones cannot show."""

import json

import torch
from safetensors.torch import load_file, save_file

from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, make_checkpoint

FP8_SHAPES = {**REAL_MLA_HEADS, "num_hidden_layers": 2, "q_lora_rank": 128, "moe_intermediate_size": 256}
"""Every shard of two is whole blocks of 128."""


def rewrite(folder, change, **fields):
    weights = change({name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **fields}))
    return folder


def fp8_pair(parent):
    """B's matrices are 16 times A's, so the two differ in FP8 only by their scales."""
    folders = [parent / name for name in "AB"]
    for folder in folders:
        make_checkpoint(folder, "deepseek-v3", **FP8_SHAPES)
    rewrite(folders[1], lambda weights: {n: t * 16 if "_proj" in n else t for n, t in weights.items()})
    return folders


def with_mtp(folder, seed, **changes):
    """A DeepSeek-V3 of two layers, and a third that predicts the token after next."""
    make_checkpoint(folder, "deepseek-v3", seed, **{**changes, "num_hidden_layers": 3})

    def add(weights):
        hidden, random = len(weights["model.norm.weight"]), torch.Generator().manual_seed(seed)
        shapes = {"enorm": [hidden], "hnorm": [hidden], "shared_head.norm": [hidden], "eh_proj": [hidden, 2 * hidden]}
        own = {name: torch.randn(shape, generator=random).bfloat16() / 8 for name, shape in shapes.items()}
        own |= {"embed_tokens": weights["model.embed_tokens.weight"], "shared_head.head": weights["lm_head.weight"]}
        return weights | {f"model.layers.2.{name}.weight": tensor.clone() for name, tensor in own.items()}

    return rewrite(folder, add, num_hidden_layers=2, num_nextn_predict_layers=1)
