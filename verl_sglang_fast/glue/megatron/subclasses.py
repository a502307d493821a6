"""Parameters that are tensor subclasses, such as Transformer Engine's quantized ones.

Such a tensor keeps its bytes in inner tensors, in a form of its own. Its storage looks empty whether or not it is
offloaded, so neither `direct` nor the host copy can read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from verl_sglang_fast.layout.manifest import Weights

_PLAIN = (Tensor, nn.Parameter)


def why_not_plain(models: Iterable[nn.Module]) -> str | None:
    """A collective, since some pipeline stages may have only plain parameters and all must take one path."""
    reasons = [first_subclass(models)] * dist.get_world_size()
    dist.all_gather_object(reasons, reasons[0])
    reason = next(filter(None, reasons), None)
    return reason and f"direct needs plain tensors, and {reason}"


def as_plain_tensors(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """An export may pass a parameter through as it is, and `stream` needs the bytes of its values."""
    for name, tensor in weights:
        if type(tensor) not in (*_PLAIN, DTensor):
            plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            plain.copy_(tensor.detach())  # a subclass may give what this returns its own class
            yield name, plain
        else:
            yield name, tensor


def first_subclass(models: Iterable[nn.Module]) -> str | None:
    for model in models:
        for name, parameter in model.named_parameters():
            kind = type(parameter._local_tensor if isinstance(parameter, DTensor) else parameter)
            if kind not in _PLAIN:
                return f"the trainer's {name} is a {kind.__name__}"
    return None
