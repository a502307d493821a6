"""Checksums of tensors, computed where the tensors are."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from verl_sglang_fast.kernels.fingerprint import fingerprint_of_bytes

_CHUNK = 1 << 22


def checksums(tensors: dict[str, Tensor], with_nan: Collection[str] = ()) -> dict[str, bytes]:
    """A digest of each contiguous tensor that depends on every bit and on its position.

    In the tensors named by `with_nan` all NaNs count as equal, since two right casts of one may differ in their bits.
    """
    queued = {}
    for name, tensor in tensors.items():
        flat = tensor.view(-1)
        parts = _with_one_nan(flat) if name in with_nan else [flat.view(torch.uint8)]
        queued[name] = torch.stack([fingerprint_of_bytes(part) for part in parts])
    return {name: sums.cpu().numpy().tobytes() for name, sums in queued.items()}


def _with_one_nan(flat: Tensor) -> Iterator[Tensor]:
    for chunk in flat.split(_CHUNK):
        yield chunk.view(torch.uint8).view(len(chunk), -1).masked_fill(chunk.isnan()[:, None], 0xFF).view(-1)


def differing(left: dict[str, bytes], right: dict[str, bytes]) -> list[str]:
    return [name for name in {**left, **right} if left.get(name) != right.get(name)]
