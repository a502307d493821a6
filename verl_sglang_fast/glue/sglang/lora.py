"""How SGLang comes to serve a LoRA adapter that our own transport has brought to each of its ranks.

Its request for a new adapter holds the tensors, or handles that only one rank on the sender's host can open. Ours holds
`RECEIVED` in their place.
"""

from __future__ import annotations

import base64
import dataclasses
import pickle
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

from verl_sglang_fast.errors import SyncError, name_some
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.sglang import seams

if TYPE_CHECKING:
    from sglang.srt.lora.layers import FusedMoEWithLoRA
    from sglang.srt.lora.lora_manager import LoRAManager

RECEIVED = base64.b64encode(pickle.dumps(None)).decode()
"""Without our hook it fails. An empty dict would load, and the engine would run the base model."""


def adapter_config(peft_config: Any) -> dict[str, Any]:
    """As JSON's types. verl 0.9.0 gives PEFT's dataclass, and later releases a dict."""
    fields = dict(peft_config) if isinstance(peft_config, Mapping) else dataclasses.asdict(peft_config)
    if "peft_type" not in fields:
        raise SyncError("the trainer's LoRA config has no peft_type, which SGLang needs. Set model.lora.merge=True.")
    for name, value in fields.items():
        if isinstance(value, Enum):
            fields[name] = value.value
    if not isinstance(fields["target_modules"], str):
        fields["target_modules"] = list(fields["target_modules"])
    return fields


def check_is_served(manager: LoRAManager, lora_id: str, names: Iterable[str]) -> None:
    """SGLang passes over tensors for which it has no layer, at most with a warning. `names` are those that it got."""
    get_layer_id = seams.LAYER_OF.get()
    adapter = manager.loras[lora_id]
    kept = len(adapter.embedding_layers) + len(adapter.added_tokens_embeddings)
    outside = [name for name in names if get_layer_id(name) is None]
    unserved = outside if len(outside) > kept else []
    for layer, modules in zip(adapter.layers, manager.lora_modules, strict=False):
        kinds = {name.rpartition(".")[2] for name in modules}
        has_experts = any("MoE" in type(module).__name__ for module in modules.values())
        for name in layer.weights:
            if ".experts." in name:
                if not has_experts:
                    unserved.append(name)
            elif not any(kind in name for kind in kinds):
                unserved.append(name)
    if unserved:
        raise SyncError(f"it has no layer for {name_some(unserved)}")


def show_runner_config(wrap: Function, experts: FusedMoEWithLoRA, *args: object, **kwargs: object) -> None:
    """DeepSeek's models read it from their experts in each pass, and SGLang 0.5.12's wrapper hides it.

    See https://github.com/sgl-project/sglang/pull/26710
    """
    wrap(experts, *args, **kwargs)
    experts.moe_runner_config = experts.base_layer.moe_runner_config


async def skip_wait_for_unload(wait: Function, registry: object, lora_id: str) -> None:
    """SGLang waits until no request has the adapter, and counts for ever those that were aborted in its queue.

    We unload only once a flush has found the engine idle.
    See https://github.com/sgl-project/sglang/blob/v0.5.12/python/sglang/srt/managers/tokenizer_manager.py#L2417
    """
