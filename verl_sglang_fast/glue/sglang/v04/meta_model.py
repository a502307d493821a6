"""Measure one rank of SGLang 0.4's real model class, on meta tensors.

It runs in a trainer rank, which has imported SGLang already and uses none of the state that is replaced here.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention, rotary_embedding
from sglang.srt.managers.schedule_batch import global_server_args_dict
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import get_model_architecture, set_default_torch_dtype
from sglang.srt.server_args import ServerArgs

from verl_sglang_fast.errors import ConfigError, describe
from verl_sglang_fast.glue.sglang.dims import dims_of
from verl_sglang_fast.glue.sglang.v04.arguments import with_our_arguments
from verl_sglang_fast.glue.sglang.v04.patches import mend_deepseek
from verl_sglang_fast.memory.inputs import EngineFootprint
from verl_sglang_fast.trace.state import flat_storages


def measure(folder: str, arguments: dict[str, Any]) -> EngineFootprint:
    """`arguments` are SGLang's."""
    size = arguments["tp_size"]
    try:
        config = ModelConfig(
            folder,
            trust_remote_code=arguments["trust_remote_code"],
            context_length=arguments.get("context_length"),
            model_override_args=arguments.get("json_model_override_args") or "{}",
            dtype=arguments["dtype"],
        )
        get_model_architecture(config)  # it imports every model, which fails under a meta default device
        mend_deepseek()
        with _as_first_rank(with_our_arguments(arguments)), set_default_torch_dtype(config.dtype), torch.device("meta"):
            model = loader._initialize_model(config, LoadConfig())
            if hasattr(model, "post_load_weights"):
                model.post_load_weights()  # as at launch, this makes the derived tensors
    except Exception as error:
        raise ConfigError(f"SGLang cannot build this model on {size} GPUs: {describe(error)}") from error

    if config.attention_arch == AttentionArch.MLA:
        numbers = config.kv_lora_rank + config.qk_rope_head_dim
    else:
        numbers = 2 * config.get_num_kv_heads(size) * config.head_dim
    itemsize = 1 if str(arguments.get("kv_cache_dtype")).startswith("fp8") else config.dtype.itemsize
    return EngineFootprint(
        weights=sum(flat.nbytes for flat in flat_storages(model).values()),
        token_bytes=numbers * itemsize * config.num_hidden_layers,
        plain_cache=True,
        attention_size=size,
        context=config.context_len,
        multimodal=bool(config.is_multimodal),
        dims=dims_of(config),
    )


@contextmanager
def _as_first_rank(arguments: dict[str, Any]) -> Iterator[None]:
    """Only the process groups are stand-ins: building a model asks them for ranks and sends nothing."""

    def group(size: int) -> SimpleNamespace:
        return SimpleNamespace(rank=0, rank_in_group=0, world_size=size, is_first_rank=True, is_last_rank=size == 1)

    size = arguments["tp_size"]
    with (
        mock.patch.multiple(parallel_state, _TP=group(size), _PP=group(1)),
        mock.patch.dict(
            vars(dp_attention),
            _ATTN_TP_GROUP=group(size),
            _ATTN_TP_SIZE=size,
            **dict.fromkeys(("_ATTN_DP_SIZE", "_LOCAL_ATTN_DP_SIZE"), 1),
            **dict.fromkeys(("_ATTN_TP_RANK", "_ATTN_DP_RANK", "_LOCAL_ATTN_DP_RANK"), 0),
        ),
        mock.patch.dict(global_server_args_dict, {**vars(ServerArgs), **arguments}),  # the class has the defaults
        mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True),
    ):
        yield
