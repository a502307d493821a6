"""Check a receiver's pulls against the two traces that they were made from, with no weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from verl_sglang_fast.layout.moves import Move
from verl_sglang_fast.layout.provenance import Opaque, Piece, Provenance, Ref
from verl_sglang_fast.layout.shard_index import Held, source_names
from verl_sglang_fast.schedule.planner import Copy, Pulls


class PullsChecker:
    """For the engine ranks that want the same, in different replicas. What they share is checked once."""

    def __init__(self, wanted: dict[str, list[Piece]], sizes: list[int], held_by_rank: Sequence[Held]) -> None:
        """`sizes` has the elements of each target."""
        self._names = list(wanted)
        self._sizes = sizes
        self._targets = [_contents(pieces) for pieces in wanted.values()]
        self._held_by_rank = held_by_rank
        self._sources = cache(self._sources_of)
        self._right: set[tuple[int | None, Copy]] = set()
        self._tilings: set[frozenset[tuple[int, Move]]] = set()

    def faults(self, pulls: Pulls) -> list[str]:
        """Targets with a byte that is not written exactly once, or that comes from the wrong place."""
        sourced: list[tuple[int | None, Copy]] = [(rank, c) for rank, copies in pulls.copies.items() for c in copies]
        sourced += [(None, local_copy) for local_copy in pulls.local_copies]
        wrong = set()
        for item in sourced:
            if item not in self._right:
                if self._agrees(*item):
                    self._right.add(item)
                else:
                    wrong.add(item[1].target)
        written = [(copy.target, copy.move) for _, copy in sourced] + [(c.target, c.move) for c in pulls.fills]
        tiling = frozenset((target, move.footprint()) for target, move in written)
        if len(tiling) < len(written) or tiling not in self._tilings:
            wrong |= self._badly_tiled(written)
            if not wrong:
                self._tilings.add(tiling)
        return [self._names[target] for target in sorted(wrong)]

    def _agrees(self, rank: int | None, copy: Copy) -> bool:
        """Both ends of the copy must be the same elements of the same exported tensor."""
        source = self._targets[copy.source] if rank is None else self._sources(rank)[copy.source]
        matched = 0
        for wanted, source_to_exported in self._targets[copy.target].read(copy.move):
            for held, (here, there, dims) in source.read(source_to_exported):
                same_tensor = isinstance(wanted, Ref) and isinstance(held, Ref) and wanted.tensor == held.tensor
                if same_tensor and here == there and all(a == b for _, a, b in dims):
                    matched += Move(here, there, dims).numel
        return matched == copy.move.numel

    def _sources_of(self, rank: int) -> list[Provenance]:
        held = self._held_by_rank[rank]
        by_source = defaultdict(list)
        for exported, pieces in held.items():
            for origin, move in pieces:
                if isinstance(origin, Ref):
                    by_source[origin.tensor].append(Piece(Ref(exported, ()), move.flipped()))
        return [_contents(by_source[name]) for name in source_names(held)]

    def _badly_tiled(self, written: list[tuple[int, Move]]) -> set[int]:
        seen = [Provenance() for _ in self._sizes]
        counts = [0] * len(self._sizes)
        wrong = set()
        for target, move in written:
            if seen[target].touches(move) or move.end > self._sizes[target]:
                wrong.add(target)
            seen[target].add(Piece(Opaque(""), move))
            counts[target] += move.numel
        return wrong | {target for target, size in enumerate(self._sizes) if counts[target] != size}


def _contents(pieces: list[Piece]) -> Provenance:
    contents = Provenance()
    for piece in pieces:
        contents.add(piece)
    return contents
