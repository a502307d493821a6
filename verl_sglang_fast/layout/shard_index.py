"""Who holds which shard of each exported tensor, and whom a receiver should ask for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.moves import Move
from verl_sglang_fast.layout.provenance import Opaque, Piece, Provenance, Ref

Held = dict[str, list[Piece]]
"""For each exported tensor, the parts that a rank holds, as offsets from the start of its own tensors."""


class Holders(NamedTuple):
    """Ranks that hold the same, such as data-parallel replicas. Listing them once keeps the index small."""

    ranks: list[int]
    held: Held


def source_names(held: Held) -> list[str]:
    """A rank's own tensors that its holdings refer to. `Copy.source` is a position in this list."""
    origins = (piece.origin for pieces in held.values() for piece in pieces)
    return list(dict.fromkeys(origin.tensor for origin in origins if isinstance(origin, Ref)))


class ShardIndex:
    def __init__(self, groups: Sequence[Holders], hosts: Sequence[str]) -> None:
        self._groups = groups
        self._hosts = hosts
        self._source_numbers = [{name: n for n, name in enumerate(source_names(group.held))} for group in groups]
        self._shards: dict[str, dict[Move, dict[int, Piece]]] = defaultdict(lambda: defaultdict(dict))
        for number, group in enumerate(groups):
            for name, pieces in group.held.items():
                for piece in pieces:
                    self._shards[name][piece.move.footprint()][number] = piece
        self._disjoint: set[str] = set()
        self._choices: dict[tuple[int, ...], tuple[int, int]] = {}

    def lookup(self, receiver: int, name: str, region: Move) -> Iterator[tuple[int, int, Piece]]:
        """(rank to ask, number of its source tensor, what it holds) for each shard that may meet `region`."""
        end = region.end
        for shard, pieces in self._disjoint_shards(name).items():
            if shard.here < end and region.here < shard.end:
                key = (receiver, *pieces)
                if key not in self._choices:
                    self._choices[key] = self._choose(receiver, list(pieces))
                rank, group = self._choices[key]
                origin = pieces[group].origin
                yield rank, self._source_numbers[group][origin.tensor] if isinstance(origin, Ref) else -1, pieces[group]

    def _choose(self, receiver: int, groups: list[int]) -> tuple[int, int]:
        """The same GPU, else the same host, else anyone. Consecutive receivers take equals in turn."""
        group_of = {rank: group for group in groups for rank in self._groups[group].ranks}
        if receiver in group_of:
            return receiver, group_of[receiver]
        near = sorted([rank for rank in group_of if self._hosts[rank] == self._hosts[receiver]] or group_of)
        rank = near[receiver % len(near)]
        return rank, group_of[rank]

    def _disjoint_shards(self, name: str) -> dict[Move, dict[int, Piece]]:
        shards = self._shards.get(name, {})
        if len(shards) > 1 and name not in self._disjoint:
            # The planner counts elements to show that it found them all, which overlaps would defeat.
            seen = Provenance()
            for shard in shards:
                if seen.touches(shard):
                    raise NotDirect(f"needs {name}, of which trainer ranks hold overlapping, unequal shards")
                seen.add(Piece(Opaque(name), shard))
            self._disjoint.add(name)
        return shards
