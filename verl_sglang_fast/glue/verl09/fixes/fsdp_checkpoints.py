"""Have each of verl's FSDP trainers save whole checkpoints.

The faults are in https://github.com/verl-project/verl/blob/v0.9.1/verl/utils/checkpoint/fsdp_checkpoint_manager.py
"""

from __future__ import annotations

import copy
import functools
import zipfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from verl_sglang_fast.errors import CheckpointError, name_some
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.checkpoints.hugging_face import check_elements
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.fixes.fsdp_writes import written_together
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager


@functools.cache
def keep_fsdp_checkpoints_whole() -> None:
    """For every checkpoint manager of this process, whatever its model's role."""
    seams.SAVE_FSDP_CHECKPOINT.wrap(_save_and_check)


def _save_and_check(
    verls_save: Function, manager: FSDPCheckpointManager, local_path: str | None, *args: object, **kwargs: object
) -> None:
    if local_path is None:
        return
    names = _names_of(manager.model, only_trained=_saves_only_an_adapter(manager))
    elements: dict[str, int] = {}
    registrations = []
    with ExitStack() as stack:
        stack.enter_context(seams.REGISTER_CHECKPOINT.replaced(lambda _, *args: registrations.append(args)))
        stack.enter_context(seams.WHOLE_STATE.wrapped(functools.partial(_whole_state, elements)))
        if seams.SAVE_MODEL_CODE.exists:
            stack.enter_context(seams.SAVE_MODEL_CODE.wrapped(_save_code))
        if _saves_only_an_adapter(manager) and not manager.is_lora_only_state_dict(names):
            logger.info(
                "sglang_fast: despite save_lora_only, the whole model is saved, since more than its adapter trains"
            )
            stack.enter_context(seams.SAVES_LORA_ONLY.replaced(False))
        if manager.should_save_optimizer:
            stack.enter_context(written_together(_own_file(manager, "model"), _own_file(manager, "optim")))
        verls_save(manager, local_path, *args, **kwargs)

    _check_own_files(manager, Path(local_path), names)
    if manager.rank == 0 and manager.should_save_hf_model:
        check_elements(Path(local_path, "huggingface"), elements)
    dist.barrier()
    for arguments in registrations:  # only now, since this removes older checkpoints
        manager.register_checkpoint(*arguments)


def _saves_only_an_adapter(manager: FSDPCheckpointManager) -> bool:
    return bool(getattr(manager, "should_save_lora_only", False) and _has_adapter(manager.model))


def _has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def _names_of(model: nn.Module, only_trained: bool = False) -> list[str]:
    """As a state dict has them, also where FSDP has flattened the parameters. A tied one has only its first name."""
    names = []
    for parameter, its_names in seams.PARAMETER_NAMES.get()(model).items():
        if parameter.requires_grad or not only_trained:
            names += its_names
    return names


def _whole_state(
    elements: dict[str, int], verls_gather: Function, model: nn.Module, **kwargs: object
) -> dict[str, Tensor]:
    """The tensors for `hf_model`. It notes in `elements` the size of each that the files must hold.

    verl would save a model with an adapter under PEFT's names, none of which transformers loads.
    """
    state: dict[str, Tensor] = verls_gather(model, **kwargs)
    names = set(_names_of(model))
    if state and _has_adapter(model):  # only the first rank has any
        merged = _merged(model, state)
        state = merged.state_dict()
        names = set(dict(merged.named_parameters()))
    names -= set(getattr(model, "all_tied_weights_keys", ()))
    for name, tensor in state.items():
        if name in names:
            elements[name] = tensor.numel()
    return state


def _merged(model: Any, state: dict[str, Tensor]) -> nn.Module:
    """A model of its own, on the host, so that a save never writes the trainer's weights."""
    from peft import get_peft_model

    base = model.get_base_model()
    (adapter,) = model.peft_config.values()
    kind: Any = next(each for each in type(base).__mro__ if not issubclass(each, FSDPModule))
    with torch.device("meta"):
        twin = get_peft_model(kind(base.config), copy.deepcopy(adapter))
    for name, tensor in state.items():
        state[name] = tensor.clone()  # on one rank, it may be the parameter itself
    twin.load_state_dict(state, assign=True)
    merged: nn.Module = twin.merge_and_unload()
    return merged


def _save_code(verls_save: Function, model: PreTrainedModel, *args: object, **kwargs: object) -> None:
    """If config.json names code that transformers' own class has replaced, this would make the rest of a save raise."""
    if model._auto_class is not None:
        verls_save(model, *args, **kwargs)


def _own_file(manager: FSDPCheckpointManager, kind: str) -> str:
    return f"{kind}_world_size_{manager.world_size}_rank_{manager.rank}.pt"


def _check_own_files(manager: FSDPCheckpointManager, folder: Path, names: Collection[str]) -> None:
    """Only this rank's, since hosts need not share a file system."""
    kinds = {
        "model": manager.should_save_model,
        "optim": manager.should_save_optimizer,
        "extra_state": manager.should_save_extra,
    }
    for kind, is_saved in kinds.items():
        file = _own_file(manager, kind)
        if is_saved and not zipfile.is_zipfile(folder / file):  # an archive's directory is its end
            raise CheckpointError.about(folder, f"lacks {file}, or its end", "See whether the disk is full.")
    if manager.should_save_model:
        saved = torch.load(folder / _own_file(manager, "model"), map_location="cpu", mmap=True, weights_only=False)
        missing = [name for name in names if name not in saved]
        if missing:
            raise CheckpointError.about(folder, f"lacks {name_some(missing)}")
