"""Finish the parameter all-gather that Megatron's `overlap_param_gather` leaves to the next forward pass.

After an optimizer step, each data-parallel rank has new values in its own shard only. verl exports, offloads and
saves the parameters before any forward pass, so the other shards would be a step old.
NeMo RL met the same fault: https://github.com/NVIDIA-NeMo/RL/pull/4086
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from megatron.core.distributed import DistributedDataParallel

if TYPE_CHECKING:
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup


def finish_param_gather(chunks: Iterable[object]) -> None:
    """A collective. Call it only after an optimizer step, while the parameters are on the GPU.

    Megatron takes a finished gather to hold until the next backward pass, whatever steps come in between.
    """
    for group in _pending_groups(chunks):  # never twice: with MXFP8, a gather zeroes the buffer that it has read
        group.start_param_sync(force_sync=True)


def _pending_groups(chunks: Iterable[object]) -> Iterator[_ParamAndGradBucketGroup]:
    for chunk in chunks:
        if not isinstance(chunk, DistributedDataParallel) or not chunk.ddp_config.overlap_param_gather:
            continue
        for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
            if group.param_gather_handle is not None or not group.param_gather_dispatched:
                yield group
