"""What a dispatch mode can tell of one of PyTorch's operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch._ops import OpOverload


@cache
def is_composite(op: OpOverload) -> bool:
    """A dispatch mode must take these apart itself in inference mode, where autograd does not.

    Some of them, such as `contiguous` and `to`, count as views and yet may copy.
    """
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch.DispatchKey.CompositeImplicitAutograd)


def takes_only_a_shape(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_"))


def tensors_in(tree: object) -> list[Tensor]:
    """Of an operation's arguments or results. PyTorch's `tree_leaves` would take a tenth of a trace's time."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return []


def written_arguments(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> list[Tensor]:
    written = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(args[position] if position < len(args) else kwargs.get(argument.name))
    return tensors_in(written)
