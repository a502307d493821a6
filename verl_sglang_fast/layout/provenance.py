"""What a buffer holds, described by where each part of it came from."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from verl_sglang_fast.layout.elementwise import Steps
from verl_sglang_fast.layout.moves import Move, join, overlap, subtract


class Ref(Struct, frozen=True, array_like=True, tag=True):
    """Elements of a named tensor, after `steps`."""

    tensor: str
    steps: Steps

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(step for step in self.steps if isinstance(step, str))


class Fill(Struct, frozen=True, array_like=True, tag=True):
    """A constant, after `steps`."""

    value: float
    steps: Steps


class Opaque(Struct, frozen=True, array_like=True, tag=True):
    """The result of something other than moves and `Steps`."""

    reason: str
    keeps_old: bool = False
    """It is computed from what the engine held before the load."""


Origin = Ref | Fill | Opaque


class Piece(NamedTuple):
    """Part of a buffer (the move's "here"), and its place in its origin (the move's "there")."""

    origin: Origin
    move: Move


class Provenance:
    """Disjoint pieces of one buffer. A gap is memory that nobody wrote, or that another rank holds."""

    def __init__(self) -> None:
        # Sorted by first element. A flat parameter buffer has thousands of pieces, and a read touches one.
        self._pieces: list[Piece] = []
        self._widest = 0

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._pieces)

    def read(self, region: Move) -> list[Piece]:
        """The pieces inside `region`, moved to the region's "there"."""
        return [
            Piece(piece.origin, move) for piece in self._pieces[self._near(region)] for move in join(region, piece.move)
        ]

    def touches(self, region: Move) -> bool:
        return any(overlap(region, piece.move) for piece in self._pieces[self._near(region)])

    def erase(self, region: Move) -> None:
        near = self._near(region)
        old = self._pieces[near]
        del self._pieces[near]
        for origin, move in old:
            for part in subtract(move, region):
                self.add(Piece(origin, part))

    def add(self, piece: Piece) -> None:
        """Add a piece that overlaps no other."""
        insort(self._pieces, piece, key=_first)
        self._widest = max(self._widest, piece.move.end - piece.move.here)

    def _near(self, region: Move) -> slice:
        start = bisect_left(self._pieces, region.here - self._widest + 1, key=_first)
        return slice(start, bisect_left(self._pieces, region.end, key=_first))


def _first(piece: Piece) -> int:
    return piece.move.here
