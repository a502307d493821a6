"""Have verl 0.5's Megatron trainers save whole checkpoints, and resume from them.

The faults are in https://github.com/verl-project/verl/blob/v0.5.0/verl/utils/checkpoint/megatron_checkpoint_manager.py
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist
from megatron.core import parallel_state

from verl_sglang_fast.glue.seam import Function, replaced
from verl_sglang_fast.glue.verl.checkpoints.distributed import check_shards, keys_of
from verl_sglang_fast.glue.verl.checkpoints.hugging_face import check_names, write_export
from verl_sglang_fast.glue.verl.checkpoints.resume import load_one_set_of_weights
from verl_sglang_fast.glue.verl05 import seams
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager


def keep_checkpoints_whole(export_actor: Callable[[], Weights]) -> None:
    """For the actor, and for the critic, which shares its process."""
    seams.SAVE_CHECKPOINT.wrap(functools.partial(_save_and_check, export_actor))
    seams.LOAD_CHECKPOINT.wrap(_load)


def _save_and_check(
    export_actor: Callable[[], Weights],
    verls_save: Function,
    manager: MegatronCheckpointManager,
    local_path: str,
    hdfs_path: str | None = None,
    global_step: int = 0,
    max_ckpt_to_keep: int | None = None,
) -> None:
    """With mbridge, verl would save no optimizer. It would also remove the last checkpoint before it writes one."""
    if manager.checkpoint_config.async_save:
        logger.info("sglang_fast: async_save is turned off, since verl 0.5 never starts such a save")
        manager.checkpoint_config.async_save = False
    hugging_face = Path(local_path, "huggingface")
    writes_export = not manager.is_value_model and (manager.use_hf_checkpoint or manager.should_save_hf_model)
    names = write_export(export_actor(), hugging_face) if writes_export else []

    with ExitStack() as stack:
        stack.enter_context(replaced(manager, "use_dist_checkpointing", True))
        if writes_export:
            contents = []
            for kind in manager.checkpoint_save_contents:
                contents.append("model" if kind == "hf_model" else kind)
            stack.enter_context(replaced(manager, "checkpoint_save_contents", contents))
        verls_save(manager, local_path, hdfs_path, global_step, max_ckpt_to_keep and max(max_ckpt_to_keep, 2))

    if dist.get_rank() == 0:
        check_names(hugging_face, names)
    check_shards(Path(local_path, "dist_ckpt"), _model_keys(manager) if manager.should_save_model else ())
    if max_ckpt_to_keep == 1:
        manager.remove_previous_save_local_path(manager.previous_saved_paths[:-1])
        del manager.previous_saved_paths[:-1]


def _model_keys(manager: MegatronCheckpointManager) -> set[str]:
    keys: set[str] = set()
    for stage, chunk in enumerate(manager.model):
        if len(manager.model) > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(stage)
        keys |= keys_of(getattr(chunk, "module", chunk).sharded_state_dict())
    return keys


def _load(
    verls_load: Function, manager: MegatronCheckpointManager, local_path: str, *args: object, **kwargs: object
) -> None:
    """verl cannot open what it has saved through mbridge, since it looks for a distributed checkpoint first."""
    hugging_face = Path(local_path, "huggingface")
    has_shards = Path(local_path, "dist_ckpt/.metadata").exists()
    if has_shards or not manager.use_hf_checkpoint or not any(hugging_face.glob("*.safetensors")):
        load_one_set_of_weights(verls_load, manager, local_path, *args, **kwargs)
        return
    logger.warning("sglang_fast: %s holds only weights, so the optimizer starts anew", local_path)
    manager.bridge.load_weights(manager.model, str(hugging_face))
    manager.optimizer.reload_model_params()
