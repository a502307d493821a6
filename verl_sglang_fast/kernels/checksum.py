"""Checksums of tensors, computed where the tensors are."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

_CHUNK_WORDS = 1 << 22


def checksums(tensors: dict[str, Tensor], with_nan: Collection[str] = ()) -> dict[str, bytes]:
    """A digest of each contiguous tensor that depends on every bit and on its position.

    Each 32-bit word is multiplied by a random odd 64-bit weight for its place in its chunk, so one
    changed word always changes the chunk's sum. The sums are hashed in order.

    In the tensors named by `with_nan` all NaNs count as equal, since two right casts of one may differ in their bits.

    Keep the values as they are: the log shows a hash of them, which users compare across releases.
    """
    generator = torch.Generator().manual_seed(0)
    longest = min(_CHUNK_WORDS, max((tensor.nbytes for tensor in tensors.values()), default=0))
    drawn = torch.randint(-(1 << 63), (1 << 63) - 1, (longest,), generator=generator) | 1
    weights = {device: drawn.to(device) for device in {tensor.device for tensor in tensors.values()}}
    queued = {name: _sums(each.view(-1), weights[each.device], name in with_nan) for name, each in tensors.items()}
    return {
        name: hashlib.blake2b(sums.cpu().numpy().tobytes(), digest_size=16).digest() for name, sums in queued.items()
    }


def _sums(flat: Tensor, weights: Tensor, with_nan: bool) -> Tensor:
    raw = flat.view(torch.uint8)
    words = raw.view(torch.int32) if len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0 else raw
    if words.is_cuda and words.dtype == torch.int32 and len(words) and not with_nan:
        from verl_sglang_fast.kernels.triton_checksum import weighted_sums

        return weighted_sums(words, weights, _CHUNK_WORDS)
    chunks = _with_equal_nans(flat) if with_nan else words.split(_CHUNK_WORDS)
    return torch.stack([(chunk * weights[: len(chunk)]).sum() for chunk in chunks])


def _with_equal_nans(flat: Tensor) -> Iterator[Tensor]:
    for chunk in flat.split(_CHUNK_WORDS // flat.itemsize):
        yield chunk.view(torch.uint8).view(len(chunk), -1).masked_fill(chunk.isnan()[:, None], 0xFF).view(-1)


def differing(left: dict[str, bytes], right: dict[str, bytes]) -> list[str]:
    return [name for name in {**left, **right} if left.get(name) != right.get(name)]
