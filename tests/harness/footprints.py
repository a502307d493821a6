"""Measures an engine in a process of its own, since that replaces SGLang's global state."""

import json

from verl_sglang_fast.cli.bench.model_config import write_config
from verl_sglang_fast.glue.sglang.meta_model import measure_engine
from verl_sglang_fast.portable.published_models import PUBLISHED

ARCHITECTURES = {"Moonlight-16B": "DeepseekV3ForCausalLM", "Qwen3-30B-A3B": "Qwen3MoeForCausalLM"}


HYBRID = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "num_hidden_layers": 4,
    "num_experts": 16,
    "full_attention_interval": 4,
    "dtype": "bfloat16",
}
"""Three recurrent layers and one of attention, with the widths of Qwen3-Next-80B."""
WINDOWED = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_hidden_layers": 4,
    "num_local_experts": 4,
    "swiglu_limit": 7.0,
}
OTHERS = {"hybrid": HYBRID, "windowed": WINDOWED}


class Footprints:
    def measure_other(self, folder, name, arguments):
        write_config(name, OTHERS[name], folder)
        return measure_engine(folder, {**arguments, "device": "cpu"})[1]

    def measure(self, folder, name, arguments):
        fields = {**PUBLISHED[name], "num_hidden_layers": 2, "architectures": [ARCHITECTURES[name]]}
        (folder / "config.json").write_text(json.dumps(fields))
        return measure_engine(folder, {**arguments, "device": "cpu"})[1]
