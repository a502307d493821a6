"""LoRA as an export merges it into a weight: `base + scale * (left @ right)`, all in float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Held

MERGE_DTYPE = "float32"


class Product(NamedTuple):
    """Of two *factors*, which are an adapter's B and A. Each has the pieces that this rank holds."""

    rows: int
    rank: int
    columns: int
    left: list[Piece]
    right: list[Piece]
    scale: float = 1.0


class Merge(NamedTuple):
    """The trace takes its result for a contiguous source, of which a rank holds what it holds of the base."""

    base: list[Piece]
    product: Product


def refers_to(piece: Piece, merges: Mapping[str, Merge]) -> bool:
    return isinstance(piece.origin, Ref) and piece.origin.tensor in merges


def factor_names(merge: str) -> tuple[str, str]:
    return f"{merge} left", f"{merge} right"


def factors_of(merges: Mapping[str, Merge]) -> Held:
    """As if they were exported."""
    held: Held = {}
    for name, (_, product) in merges.items():
        held.update(zip(factor_names(name), (product.left, product.right), strict=True))
    return {name: pieces for name, pieces in held.items() if pieces}


def operands_of(held: Held, merges: Mapping[str, Merge]) -> Held:
    """`held`, with what each merge reads in place of its result."""
    if not merges:
        return held
    plain = {name: [piece for piece in pieces if not refers_to(piece, merges)] for name, pieces in held.items()}
    return plain | {name: merge.base for name, merge in merges.items()} | factors_of(merges)
