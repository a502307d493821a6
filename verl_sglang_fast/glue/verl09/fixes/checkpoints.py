"""Have each of verl's Megatron trainers save whole checkpoints, and resume with the weights that it saved."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch.distributed as dist

from verl_sglang_fast.glue.megatron.export import without_padding
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.checkpoints.distributed import check_shards, keys_of
from verl_sglang_fast.glue.verl.checkpoints.hugging_face import check_elements, check_names, write_export
from verl_sglang_fast.glue.verl.checkpoints.resume import load_one_set_of_weights
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.layout.manifest import Weights

if TYPE_CHECKING:
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

_QUANTIZER = "_quantizer"
"""In the names of ModelOpt's modules, whose state Megatron-Bridge saves in a file of another kind."""

_exported_names: WeakKeyDictionary[MegatronCheckpointManager, list[str]] = WeakKeyDictionary()


@functools.cache
def keep_megatron_checkpoints_whole() -> None:
    """For every checkpoint manager of this process, whatever its model's role."""
    seams.SAVE_CHECKPOINT.wrap(_save_and_check)
    seams.LOAD_CHECKPOINT.wrap(load_one_set_of_weights)


def _save_and_check(
    verls_save: Function, manager: MegatronCheckpointManager, local_path: str, *args: object, **kwargs: object
) -> None:
    """verl marks a checkpoint, and removes older ones, in a callback. With `async_save` that runs after this call."""
    shards = _expected_shards(manager, Path(local_path))

    def dispatch(
        verls_dispatch: Function,
        manager: MegatronCheckpointManager,
        requests: list[object],
        finalize: Callable[[], None],
    ) -> None:
        def check_and_finalize() -> None:
            for folder, keys in shards.items():
                check_shards(folder, keys)
            finalize()

        verls_dispatch(manager, requests, check_and_finalize)

    with seams.DISPATCH_FINALIZE.wrapped(dispatch), seams.SAVE_WEIGHTS.wrapped(_save_weights):
        verls_save(manager, local_path, *args, **kwargs)


def _expected_shards(manager: MegatronCheckpointManager, checkpoint: Path) -> dict[Path, set[str]]:
    """The distributed checkpoints that this save must write, each with the keys of this rank's weights."""
    if manager.use_megatron_fsdp:  # it writes all contents into one
        return {checkpoint / "model/dist_ckpt": set()}
    shards = {}
    if manager.should_save_dist_ckpt_model or (manager.should_save_hf_model and manager.peft_cls is not None):
        state = manager._build_model_sharded_state_dict(manager._build_sharded_state_dict_metadata())
        shards[checkpoint / "model/dist_ckpt"] = keys_of(state, only_trained=manager.peft_cls is not None)
    if manager.should_save_optimizer:
        shards[checkpoint / "optimizer/dist_ckpt"] = set()
    if manager.should_save_extra:
        shards[checkpoint / "extra/dist_ckpt"] = set()
    return shards


def _save_weights(verls_save: Function, manager: MegatronCheckpointManager, folder: str) -> None:
    """Both bridges write a file only once they have every tensor of the published file of that name.

    A trainer has no FP8 scales, and need not have every layer, so they can leave out any of its weights with only a
    warning. See https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/4188
    """
    is_first = dist.get_rank() == 0
    if manager.peft_cls is not None:
        verls_save(manager, folder)
        adapter = manager.bridge.export_adapter_weights(manager.model, cpu=False, show_progress=False)
        elements = {name: tensor.numel() for name, tensor in adapter}
        if is_first:
            check_elements(Path(folder, "adapter"), elements)
    elif _needs_the_bridges_writer(manager):
        verls_save(manager, folder)
        dist.barrier()  # any rank may have files to write
        if manager not in _exported_names:
            _exported_names[manager] = [name for name, _ in _export(manager) if _QUANTIZER not in name]
        if is_first:
            remedy = "If you have set checkpoint.mbridge_config.distributed_filesystem, remove that."
            check_names(Path(folder), _exported_names[manager], remedy)
    else:
        names = write_export(_export(manager), Path(folder))
        if is_first:
            check_names(Path(folder), names)
    dist.barrier()  # no rank goes on to mark this checkpoint, or to remove an older one, unless it is whole


def _needs_the_bridges_writer(manager: MegatronCheckpointManager) -> bool:
    if manager.vanilla_bridge:
        settings = getattr(manager.checkpoint_config, "mbridge_config", None) or {}
        return bool(settings.get("distributed_filesystem"))
    return any(_QUANTIZER in name for chunk in manager.model for name, _ in chunk.named_modules())


def _export(manager: MegatronCheckpointManager) -> Weights:
    if manager.vanilla_bridge:
        weights = manager.bridge.export_weights(manager.model)
    else:
        weights = manager.bridge.export_hf_weights(manager.model, show_progress=False)
    return without_padding(weights, manager.hf_config.get_text_config().vocab_size)
