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
    digests = {}
    for name, tensor in tensors.items():
        chunks = _chunks(tensor.view(-1), name in with_nan)
        sums = [(chunk * weights[tensor.device][: len(chunk)]).sum() for chunk in chunks]
        digests[name] = hashlib.blake2b(torch.stack(sums).cpu().numpy().tobytes(), digest_size=16).digest()
    return digests


def _chunks(flat: Tensor, with_nan: bool) -> Iterator[Tensor]:
    if with_nan:
        for chunk in flat.split(_CHUNK_WORDS // flat.itemsize):
            yield chunk.view(torch.uint8).view(len(chunk), -1).masked_fill(chunk.isnan()[:, None], 0xFF).view(-1)
        return
    raw = flat.view(torch.uint8)
    words = raw.view(torch.int32) if len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0 else raw
    yield from words.split(_CHUNK_WORDS)


def differing(left: dict[str, bytes], right: dict[str, bytes]) -> list[str]:
    return [name for name in {**left, **right} if left.get(name) != right.get(name)]
