"""Lets stock verl's sync send host tensors to SGLang."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.portable.environment import AUTHKEY


@after_import("sglang.srt.utils.patch_torch", "sglang.srt.patch_torch")
def _pickle_host_tensors(module: Any) -> None:
    """SGLang's pickling edits a field that only GPU tensors have."""
    edit = module._modify_tuple

    def edit_if_present(fields: tuple[object, ...], index: int, change: object) -> tuple[object, ...]:
        return edit(fields, index, change) if index < len(fields) else fields

    module._modify_tuple = edit_if_present


@after_import("torch.multiprocessing")
def _shared_authkey(module: ModuleType) -> None:
    """Host tensors travel as descriptors, between processes with the same key."""
    module.current_process().authkey = os.environ[AUTHKEY].encode()


@after_import("sglang.srt.weight_sync.utils")
def _send_copies(module: Any) -> None:
    """Sending a view would move the trainer's whole buffer to shared memory, which crashes its next offload."""
    prepare = module._preprocess_tensor_for_update_weights
    module._preprocess_tensor_for_update_weights = lambda tensor: prepare(tensor).clone()
