"""What the Triton kernels share that read and write rectangles."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def strides_at(columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last two of a table's three."""
    return tl.load(columns + 1), tl.load(columns + 2)


@triton.jit
def addresses_of(
    start: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    TYPE: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """`down` and `across` are strides, in bytes."""
    lines = start + i.to(tl.int64) * down
    if IN_WORDS:
        addresses = tl.multiple_of(lines.to(tl.pointer_type(TYPE)), 16)[:, None] + j[None, :]
    else:
        addresses = (lines[:, None] + j.to(tl.int64)[None, :] * across).to(tl.pointer_type(TYPE))
    return addresses


@triton.jit
def in_words(number: tl.tensor, IN_WORDS: tl.constexpr) -> tl.tensor:
    if IN_WORDS:
        number = number // 16 * 16  # it is a multiple already, which the compiler must see to use whole words
    return number
