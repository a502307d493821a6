"""Cut a rank's share of each merge into rectangles, and lay out the parts of the factors that those need."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.blocks import Rectangle, rectangles
from verl_sglang_fast.layout.dtypes import CASTABLE
from verl_sglang_fast.layout.merges import MERGE_DTYPE, Merge, factor_names
from verl_sglang_fast.layout.moves import Move, make_move
from verl_sglang_fast.layout.provenance import Origin, Piece, Ref
from verl_sglang_fast.schedule.rounds import aligned

_FACTOR_ALIGNMENT = 16
"""Elements, so that the kernel can read whole words."""


class MergeTile(NamedTuple):
    """A rectangle of a merge, whose base lies "there" in one of the rank's own tensors."""

    area: Rectangle
    source: str
    dtype: str
    left: int
    right: int
    """Where its rows of the left factor, and its columns of the right one, start in the buffer. Both are contiguous."""


class MergeTiles:
    def __init__(self, merges: Mapping[str, Merge]) -> None:
        self.merges = merges
        self.wanted: list[Piece] = []
        """By the rank's buffer of factors."""
        self.numel = 0
        """Of that buffer."""
        self._starts: dict[Hashable, int] = {}
        self.by_merge = {name: self._cut(name, merge) for name, merge in merges.items()}

    def _cut(self, name: str, merge: Merge) -> list[MergeTile]:
        rows, rank, columns, left, right, _ = merge.product
        left_name, right_name = factor_names(name)
        tiles = []
        for origin, move in merge.base:
            for area in rectangles(move, (rows, columns)):
                of_left = make_move(0, area.row * rank, [(area.rows * rank, 1, 1)])
                of_right = make_move(0, area.column, [(rank, area.columns, columns), (area.columns, 1, 1)])
                starts = self._place(left_name, left, of_left), self._place(right_name, right, of_right)
                tiles.append(MergeTile(area, *_source_of(origin), *starts))
        return tiles

    def _place(self, factor: str, held: list[Piece], part: Move) -> int:
        """Experts may share an adapter. Factors of which this rank holds the same count as one, as the proof tests."""
        key = tuple(held) or factor, part
        if key not in self._starts:
            self._starts[key] = self.numel
            self.wanted.append(Piece(Ref(factor, (MERGE_DTYPE,)), part._replace(here=self.numel)))
            self.numel += aligned(part.numel, _FACTOR_ALIGNMENT)
        return self._starts[key]


def _source_of(origin: Origin) -> tuple[str, str]:
    """Its name and its dtype."""
    if isinstance(origin, Ref) and origin.steps[0] in CASTABLE and set(origin.steps[1:]) <= {MERGE_DTYPE}:
        return origin.tensor, origin.dtypes[0]
    raise NotDirect("the export computes on a weight before it merges LoRA into it")
