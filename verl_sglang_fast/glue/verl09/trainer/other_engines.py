"""verl's TorchTitan and Automodel trainers, with checked saves. They use neither of verl's checkpoint managers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

from verl_sglang_fast.errors import CheckpointError
from verl_sglang_fast.glue.verl.checkpoints.distributed import check_shards
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine
from verl_sglang_fast.weight_files import each_header


class FastTorchTitanEngine(FastEngine):
    checkpointer: Any
    module: list[nn.Module]

    def save_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, global_step: int = 0, *args: object, **kwargs: object
    ) -> None:
        # TorchTitan saves only at every 500th step, unless told otherwise. verl marks the others as complete too. See
        # https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/engine/torchtitan/transformer_impl.py#L497
        self.checkpointer.interval = 1
        super().save_checkpoint(local_path, hdfs_path, global_step, *args, **kwargs)
        folder = Path(local_path).with_name(f"step-{global_step}")
        check_shards(folder)
        if dist.get_rank() == 0:
            saved = FileSystemReader(folder).read_metadata().state_dict_metadata
            elements = 0
            for name, entry in saved.items():
                if isinstance(entry, TensorStorageMetadata) and not name.startswith("optimizer."):
                    elements += entry.size.numel()
            _check_count(folder, elements, self.module)


class FastAutomodelEngine(FastEngine):
    module: nn.Module

    def save_checkpoint(self, local_path: str, *args: object, **kwargs: object) -> None:
        super().save_checkpoint(local_path, *args, **kwargs)
        if dist.get_rank() == 0:  # Automodel itself joins all ranks' files, so they share a file system
            folder = Path(local_path, "model")
            _check_count(folder, sum(math.prod(header.shape) for _, header in each_header(folder)), [self.module])


def _check_count(folder: Path, saved: int, modules: Iterable[nn.Module]) -> None:
    """By count, since both rename their tensors as they save."""
    trained = 0
    for module in modules:
        trained += sum(each.numel() for each in module.parameters() if each.requires_grad)
    lacking = trained - saved
    if lacking > 0:
        raise CheckpointError.about(folder, f"lacks {lacking:,} weights")
