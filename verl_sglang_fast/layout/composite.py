"""Operations that PyTorch defines by other operations."""

from __future__ import annotations

from functools import cache

import torch
from torch._ops import OpOverload


@cache
def is_composite(op: OpOverload) -> bool:
    """A dispatch mode must take these apart itself in inference mode, where autograd does not.

    Some of them, such as `contiguous` and `to`, count as views and yet may copy.
    """
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch.DispatchKey.CompositeImplicitAutograd)
