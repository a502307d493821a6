"""Keep the weights and the KV cache in separate memory pools, under any release of torch-memory-saver.

The saver unmaps and backs up whole segments, by the tag that each was first allocated under. Before 0.0.10 all tags
share one PyTorch pool, so a tensor can land in the free end of another tag's segment. A draft model's weight would
then sleep with the KV cache, and our own sleep could not tell the unmapped cache from the weights' neighbours.
See https://github.com/fzyzcjy/torch_memory_saver/pull/20#issuecomment-3047099047
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from verl_sglang_fast.glue.seam import Function

if TYPE_CHECKING:
    from torch_memory_saver.entrypoint import _TorchMemorySaverImpl


def use_a_pool_for_each_tag(
    initialize: Function, saver: _TorchMemorySaverImpl, *args: object, **kwargs: object
) -> None:
    """A release that has such pools is left as it is."""
    initialize(saver, *args, **kwargs)
    if hasattr(saver, "_primary_mem_pool"):
        _split_pool(saver)


def _split_pool(saver: _TorchMemorySaverImpl) -> None:
    shared_region = saver.region
    pools: dict[tuple[str, bool], torch.cuda.MemPool] = defaultdict(
        lambda: torch.cuda.MemPool(allocator=saver._hook_util.get_allocator())
    )

    @contextmanager
    def region(tag: str, enable_cpu_backup: bool) -> Iterator[None]:
        saver._primary_mem_pool = pools[tag, enable_cpu_backup]
        with shared_region(tag=tag, enable_cpu_backup=enable_cpu_backup):
            yield

    saver.region = region
