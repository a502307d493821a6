"""Note how each of SGLang's models begins, and watch its forward passes from the first."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from verl_sglang_fast.receiver.coverage import Start, set_start
from verl_sglang_fast.receiver.passes import PassWatch

if TYPE_CHECKING:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch


def build_and_note_start(
    build: Callable[..., nn.Module], model_config: ModelConfig, load_config: LoadConfig, *args: object, **kwargs: object
) -> nn.Module:
    model = build(model_config, load_config, *args, **kwargs)
    passes = PassWatch(model, _kind_of_pass)
    set_start(model, Start(passes, Path(model_config.model_path), load_config.load_format == "dummy"))
    return model


def randomise_only_parameters(
    randomise: Callable[..., None], model: nn.Module, *args: object, **kwargs: object
) -> None:
    """SGLang's dummy load also randomises buffers, some of which hold constants that no checkpoint has."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    kept = [(buffer, buffer.clone()) for buffer in model.buffers() if id(buffer) in saved]
    randomise(model, *args, **kwargs)
    with torch.no_grad():
        for buffer, values in kept:
            buffer.copy_(values)


def _kind_of_pass(
    input_ids: torch.Tensor | None = None,
    positions: object = None,
    forward_batch: ForwardBatch | None = None,
    *_: object,
    **__: object,
) -> Hashable:
    """A model picks its kernels by these, and each kernel may keep another form of a weight."""
    tokens = 0 if input_ids is None else len(input_ids)
    has_media = any(getattr(forward_batch, "mm_inputs", None) or ())
    return getattr(forward_batch, "forward_mode", None), tokens.bit_length(), has_media
