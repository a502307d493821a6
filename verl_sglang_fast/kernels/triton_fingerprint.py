"""The Triton kernel behind `fingerprint`."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


def add_mixed(words: Tensor, total: Tensor, step: int, factor: int) -> None:
    _fingerprint_kernel[(triton.cdiv(len(words), _BLOCK),)](words, total, len(words), step, factor, _BLOCK, num_warps=8)


@triton.jit
def _fingerprint_kernel(
    words: tl.tensor, total: tl.tensor, count: tl.tensor, step: tl.tensor, factor: tl.tensor, block: tl.constexpr
) -> None:
    positions = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = positions < count
    mixed = tl.load(words + positions, mask=inside) + positions * step
    mixed ^= (mixed.to(tl.uint64) >> 32).to(tl.int64)
    mixed *= factor
    mixed ^= (mixed.to(tl.uint64) >> 32).to(tl.int64)
    tl.atomic_add(total, tl.sum(tl.where(inside, mixed, 0)), sem="relaxed")
