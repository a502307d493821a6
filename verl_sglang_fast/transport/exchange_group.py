"""The process group that carries weights between trainer ranks."""

from __future__ import annotations

from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from verl_sglang_fast.transport.device import synchronize

_CHANNELS = 8
"""NCCL keeps 12 MiB for each peer on each channel, for good. With its default of 32 on NVSwitch, that is about 3 GiB.

See https://github.com/NVIDIA/nccl/issues/1685
"""
_NEVER = timedelta(days=7)
"""NCCL's own timeout would end the process. `RankGroup` waits with a shorter one, and raises."""


@cache
def exchange_group(device: torch.device) -> dist.ProcessGroup:
    """The first call is a collective over all ranks. When it returns, the group has all the memory that it will use."""
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options.config.min_ctas, options.config.max_ctas = 1, _CHANNELS
        group = dist.new_group(backend="nccl", timeout=_NEVER, pg_options=options)
    else:
        group = dist.new_group(backend="gloo")
    # NCCL connects two peers, and allocates their buffers, when they first talk.
    outgoing = torch.zeros(dist.get_world_size(), dtype=torch.uint8, device=device)
    dist.all_to_all_single(torch.empty_like(outgoing), outgoing, group=group)
    synchronize(device)
    return group
