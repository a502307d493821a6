"""Have Megatron-Bridge save whole checkpoints of a DeepSeek-V3 that was published in FP8 or with MTP."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast.integrations.megatron import seams


def save_what_is_trained(bridge: Any, hf_config: Any) -> None:
    """Megatron-Bridge writes a file only once it has every tensor of the published file of that name.

    The trainer has no FP8 scales and, unless asked, no MTP layer, so it would write almost nothing, with only a
    warning. See https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/4188
    """
    if hf_config.model_type != "deepseek_v3":
        return
    vars(hf_config).pop("quantization_config", None)  # this config is saved beside the widened weights
    if not seams.EXPECTED_KEYS.exists:
        return
    layers = hf_config.num_hidden_layers + (getattr(hf_config, "num_nextn_predict_layers", 0) or 0)
    source = bridge.hf_pretrained.state.source
    published_files = source._ignore_source_key_prefixes

    def is_trained(name: str) -> bool:
        if name.startswith("model.layers.") and int(name.split(".")[2]) >= layers:
            return False
        return not name.endswith("_scale_inv")

    def trained_files(*args: Any) -> dict[str, str]:
        return {name: file for name, file in published_files(*args).items() if is_trained(name)}

    source._ignore_source_key_prefixes = trained_files
