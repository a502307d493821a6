"""The Triton kernel behind `checksums`, which reads a tensor once and makes no copy of it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def weighted_sums(words: Tensor, weights: Tensor, chunk: int) -> Tensor:
    """One for each chunk of that many words. `weights` has one for each place in a chunk."""
    sums = weights.new_zeros(triton.cdiv(len(words), chunk))
    # Programs that start together take the same place in different chunks, and so share their weights in the cache.
    grid = len(sums), triton.cdiv(min(chunk, len(words)), _BLOCK)
    _sum_kernel[grid](words, weights, sums, len(words) % chunk or chunk, chunk, _BLOCK, num_warps=8)
    return sums


@triton.jit(do_not_specialize=["in_last_chunk"], do_not_specialize_on_alignment=["words"])
def _sum_kernel(
    words: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    in_last_chunk: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = places < tl.where(chunk == tl.num_programs(0) - 1, in_last_chunk, CHUNK)
    values = tl.load(words + chunk.to(tl.int64) * CHUNK + places, inside, other=0).to(tl.int64)
    tl.atomic_add(sums + chunk, tl.sum(values * tl.load(weights + places, inside, other=0)), sem="relaxed")
