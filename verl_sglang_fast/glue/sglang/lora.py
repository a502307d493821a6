"""A LoRA adapter in a form that any number of SGLang's ranks can read, on any host.

SGLang 0.5.12 takes one payload and unpickles it in every rank. A CUDA IPC handle counts on exactly one reader, on its
own host, so the payload holds the tensors' values instead. SGLang keeps adapters in host memory in any case.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import torch

from verl_sglang_fast.errors import SyncError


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


def pickle_by_value(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """It unpickles to a dict of host tensors, and names only what SGLang's unpickler allows."""
    payload = io.BytesIO()
    _TensorPickler(payload, protocol=5).dump(dict(tensors))
    return payload.getvalue()


class _TensorPickler(pickle.Pickler):
    """PyTorch's own way goes through a function that Megatron replaces with one of its own, which SGLang refuses."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.reshape, (_Flat(value), tuple(value.shape))
        return NotImplemented


class _Flat:
    """Unpickles as a tensor's values in one dimension."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        data = bytearray(self._tensor.nbytes)
        read = partial(torch.frombuffer, dtype=self._tensor.dtype)
        read(data).view(self._tensor.shape).copy_(self._tensor.detach())
        return read, (data,)
