"""Shorten the driver's work between the last response and training, during which all GPUs idle.

See https://github.com/verl-project/verl/blob/v0.9.1/verl/trainer/ppo/v1/replay_buffer.py
"""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torch import Tensor

from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

_SHORTEST_S = 0.01
_REST = 2
"""A poll lists the whole batch, and the queue must still have time to take the responses."""


def poll_often(replay_buffer: ReplayBuffer) -> None:
    """Have a synchronous trainer notice soon that its batch is complete. verl looks every 2 s."""
    if not all(hasattr(replay_buffer, name) for name in ("_sync_metadata_from_transfer_queue", "poll_interval")):
        logger.warning("sglang_fast: %s keeps its own way to wait for a batch", type(replay_buffer).__name__)
        return
    verls_poll = replay_buffer._sync_metadata_from_transfer_queue
    longest = replay_buffer.poll_interval

    def poll() -> None:
        started = time.perf_counter()
        verls_poll()
        replay_buffer.poll_interval = min(longest, max(_SHORTEST_S, _REST * (time.perf_counter() - started)))

    replay_buffer._sync_metadata_from_transfer_queue = poll


def balancing_plain_numbers() -> AbstractContextManager[None]:
    """verl gives its balancer a tensor, and so pays a PyTorch call for each comparison. A list gives the same parts."""
    verls_partition = seams.PARTITION.get()

    def partition(workloads: Tensor | list[int], *args: object, **kwargs: object) -> object:
        return verls_partition(workloads.tolist() if isinstance(workloads, Tensor) else workloads, *args, **kwargs)

    return seams.PARTITION.replaced(partition)
