"""Check one of Megatron's distributed checkpoints by its metadata and its files' sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader

from verl_sglang_fast.errors import CheckpointError, name_some


class _Contents(NamedTuple):
    keys: set[str]
    file_bytes: dict[str, int]


def keys_of(sharded_state: Mapping[str, object], only_trained: bool = False) -> set[str]:
    """Under which a checkpoint has this rank's tensors. They must be on the device, since some are split here."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    keys: set[str] = set()
    for value in nested_values(sharded_state):
        if isinstance(value, ShardedTensor | ShardedTensorFactory) and (value.data.requires_grad or not only_trained):
            parts = value.build() if isinstance(value, ShardedTensorFactory) else value
            keys.update(part.key for part in nested_values([parts]))
    return keys


def check_shards(folder: Path, keys: Collection[str] = ()) -> None:
    """A collective. Each rank looks only at the files that it wrote, since hosts need not share a file system."""
    found = [_read_metadata(folder) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    (contents,) = found
    if contents is None:
        raise CheckpointError.about(folder, "has no .metadata")
    missing = sorted(set(keys) - contents.keys)
    if missing:
        raise CheckpointError.about(folder, f"lacks {name_some(missing)}")
    for name, nbytes in contents.file_bytes.items():
        path = folder / name
        if name.startswith(f"__{dist.get_rank()}_") and not (path.exists() and path.stat().st_size >= nbytes):
            raise CheckpointError.about(folder, f"lacks {name}, or its end", "See whether the disk is full.")
    dist.barrier()  # no rank goes on to mark this checkpoint, or to remove an older one, unless it is whole


def _read_metadata(folder: Path) -> _Contents | None:
    if not (folder / ".metadata").exists():
        return None
    metadata = FileSystemReader(folder).read_metadata()
    file_bytes: dict[str, int] = {}
    for place in metadata.storage_data.values():
        file_bytes[place.relative_path] = max(place.offset + place.length, file_bytes.get(place.relative_path, 0))
    return _Contents(set(metadata.state_dict_metadata), file_bytes)
