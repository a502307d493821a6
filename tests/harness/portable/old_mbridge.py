"""mbridge 0.15 with the pinned megatron-core and transformers, which are newer than it."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast.import_hooks import after_import


@after_import("mbridge.core.llm_bridge")
def _names_that_megatron_dropped(_: Any) -> None:
    from megatron.core.transformer import MLATransformerConfig
    from megatron.core.transformer.enums import ModelType

    ModelType.encoder_and_decoder = getattr(ModelType, "encoder_and_decoder", None)
    initialize = MLATransformerConfig.__init__

    def accept_old_name(config: Any, *args: Any, **kwargs: Any) -> None:
        if length := kwargs.pop("max_position_embeddings", None):
            kwargs["original_max_position_embeddings"] = length
        initialize(config, *args, **kwargs)

    MLATransformerConfig.__init__ = accept_old_name


@after_import("mbridge.core.bridge")
def _rope_theta_where_it_was(module: Any) -> None:
    initialize = module.Bridge.__init__

    def with_rope_theta(bridge: Any, hf_config: Any, *args: Any, **kwargs: Any) -> None:
        hf_config.rope_theta = hf_config.rope_parameters["rope_theta"]
        initialize(bridge, hf_config, *args, **kwargs)

    module.Bridge.__init__ = with_rope_theta


@after_import("mbridge.models.ext.deepseek_v3.dequant_fp8_safetensor_io")
def _read_files_on_any_device(module: Any) -> None:
    open_file = module.safe_open

    def safe_open(path: str, framework: str, device: str) -> Any:
        return open_file(path, framework=framework, device=device if module.torch.cuda.is_available() else "cpu")

    module.safe_open = safe_open
