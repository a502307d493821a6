"""Finish the parameter all-gather that Megatron's `overlap_param_gather` leaves to the next forward pass.

After an optimizer step, each data-parallel rank has new values in its own shard only. verl exports, offloads and
saves the parameters before any forward pass, so the other shards would be a step old.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.distributed import DistributedDataParallel


def finish_param_gather(chunks: Iterable[Any]) -> None:
    """A collective. Call it only after an optimizer step, while the parameters are on the GPU.

    Megatron takes a finished gather to hold until the next backward pass, whatever steps come in between.
    """
    for chunk in chunks:
        if not isinstance(chunk, DistributedDataParallel) or not chunk.ddp_config.overlap_param_gather:
            continue
        for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
            # Never twice: with MXFP8, a gather zeroes the buffer that it has read.
            if group.param_gather_handle is not None or not group.param_gather_dispatched:
                group.start_param_sync(force_sync=True)


def gather_when_training_ends(engine: Any) -> None:
    """Make one of verl 0.9's Megatron engines leave its outermost `train_mode` with whole parameters.

    The gathers between mini-batches still overlap with their forward passes.
    """
    verls_mode, verls_step = engine.train_mode, engine.optimizer_step
    depth, stepped = 0, False

    def optimizer_step(*args: Any, **kwargs: Any) -> Any:
        nonlocal stepped
        stepped = True
        return verls_step(*args, **kwargs)

    @contextmanager
    def train_mode(**kwargs: Any) -> Iterator[Any]:
        nonlocal depth, stepped
        with verls_mode(**kwargs) as entered:
            depth += 1
            try:
                yield entered
            finally:
                depth -= 1
            if depth == 0 and stepped:
                stepped = False
                finish_param_gather(engine.module)

    engine.train_mode, engine.optimizer_step = train_mode, optimizer_step
