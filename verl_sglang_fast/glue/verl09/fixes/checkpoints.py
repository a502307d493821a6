"""Have each of verl's trainers save whole checkpoints, and resume with the weights that it saved."""

from __future__ import annotations

import functools
import json
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from verl_sglang_fast.errors import CheckpointError, name_some
from verl_sglang_fast.glue.megatron.export import without_padding
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.resume import load_one_set_of_weights
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.weight_files import read_headers, write_weights

_UNQUANTIZED = {"BF16", "F16", "F32", "F64", "I64", "BOOL"}
_QUANTIZER = "_quantizer"
"""In the names of ModelOpt's modules, whose state Megatron-Bridge saves in a file of another kind."""

_exported_names: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


@functools.cache
def keep_checkpoints_whole() -> None:
    """For every checkpoint manager of this process, whatever its model's role."""
    seams.SAVE_WEIGHTS.wrap(_save_weights)
    seams.LOAD_CHECKPOINT.wrap(load_one_set_of_weights)
    seams.SAVE_MODEL_CODE.wrap(_save_only_the_models_own_code)


def _save_only_the_models_own_code(verls_save: Function, model: Any, *args: Any, **kwargs: Any) -> None:
    """If config.json names code that transformers' own class has replaced, this would make the rest of a save raise.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/utils/checkpoint/fsdp_checkpoint_manager.py#L407
    """
    if model._auto_class is not None:
        verls_save(model, *args, **kwargs)


def _save_weights(verls_save: Function, manager: Any, folder: str) -> None:
    """Both bridges write a file only once they have every tensor of the published file of that name.

    A trainer has no FP8 scales, and need not have every layer, so they can leave out any of its weights with only a
    warning. See https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/4188
    """
    if manager.peft_cls is not None:  # only the adapter is saved
        verls_save(manager, folder)
        return
    is_first = dist.get_rank() == 0
    if _needs_the_bridges_writer(manager):
        verls_save(manager, folder)
        dist.barrier()  # any rank may have files to write
        if manager not in _exported_names:
            _exported_names[manager] = [name for name, _ in _export(manager) if _QUANTIZER not in name]
        names = _exported_names[manager]
    elif is_first:
        names = write_weights(_export(manager), Path(folder))
    else:
        deque(_export(manager), maxlen=0)  # its gathers need every rank
    if is_first:
        check_saved(Path(folder), names)
    dist.barrier()  # no rank goes on to mark this checkpoint, or to remove an older one, unless it is whole


def check_saved(folder: Path, names: Collection[str]) -> None:
    """It also takes a claim of quantization out of config.json, if no tensor bears it out."""
    headers = read_headers(folder)
    missing = [name for name in names if name not in headers]
    if missing:
        raise CheckpointError(
            f"the checkpoint in {folder} lacks {name_some(missing)}, so it is not marked as complete. "
            "If you have set checkpoint.mbridge_config.distributed_filesystem, remove that."
        )
    path = folder / "config.json"
    fields = json.loads(path.read_bytes())
    if "quantization_config" in fields and all(header.dtype in _UNQUANTIZED for header in headers.values()):
        del fields["quantization_config"]
        path.write_text(json.dumps(fields, indent=2))


def _needs_the_bridges_writer(manager: Any) -> bool:
    if manager.vanilla_bridge:
        settings = getattr(manager.checkpoint_config, "mbridge_config", None) or {}
        return bool(settings.get("distributed_filesystem"))
    return any(_QUANTIZER in name for chunk in manager.model for name, _ in chunk.named_modules())


def _export(manager: Any) -> Weights:
    if manager.vanilla_bridge:
        weights = manager.bridge.export_weights(manager.model)
    else:
        weights = manager.bridge.export_hf_weights(manager.model, show_progress=False)
    return without_padding(weights, manager.hf_config.get_text_config().vocab_size)
