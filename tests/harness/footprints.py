"""Measures an engine in a process of its own, since that replaces SGLang's global state."""

import json

from verl_sglang_fast.integrations.sglang.meta_model import measure_engine
from verl_sglang_fast.portable.published_models import PUBLISHED

ARCHITECTURES = {"Moonlight-16B": "DeepseekV3ForCausalLM", "Qwen3-30B-A3B": "Qwen3MoeForCausalLM"}


class Footprints:
    def measure(self, folder, name, arguments):
        fields = {**PUBLISHED[name], "num_hidden_layers": 2, "architectures": [ARCHITECTURES[name]]}
        (folder / "config.json").write_text(json.dumps(fields))
        return measure_engine(folder, {**arguments, "device": "cpu"})[1]
