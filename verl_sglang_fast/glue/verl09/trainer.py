"""verl's training engine, as the sender sees it."""

from __future__ import annotations

import sys
from typing import Any
from unittest import mock

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.learn import Weights
from verl_sglang_fast.sender.sender import Trainer


def trainer_of(engine: Any) -> Trainer | NotDirect:
    """The trainer, or the reason why it cannot be traced."""
    megatron = sys.modules.get("verl.workers.engine.megatron.transformer_impl")
    if megatron is None or not isinstance(engine, megatron.MegatronEngine):
        return NotDirect(f"direct needs verl's Megatron trainer, and this is {type(engine).__name__}")

    def export() -> Weights:
        # verl reloads offloaded parameters first. A dry run does not need them, and at start-up
        # the KV cache has their room.
        with mock.patch.object(megatron, "load_megatron_model_to_gpu", lambda *args, **kwargs: None):
            weights: Weights = engine.get_per_tensor_param(base_sync_done=True)[0]
        return weights

    return Trainer(engine.module, export)
