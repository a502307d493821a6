"""Who holds which shard of each exported tensor, and whom a rollout rank should ask for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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


class Shard(NamedTuple):
    """One piece of an exported tensor."""

    holders: int
    """The number of the set of ranks that hold it."""
    source: int
    """The number of its tensor in those ranks, or -1."""
    piece: Piece


def source_names(held: Held) -> list[str]:
    """A rank's own tensors that its holdings refer to. `Copy.source` is a position in this list."""
    origins = (piece.origin for pieces in held.values() for piece in pieces)
    return list(dict.fromkeys(origin.tensor for origin in origins if isinstance(origin, Ref)))


def shards_of(holders: int, held: Held) -> Iterator[tuple[str, Shard]]:
    numbers = {name: number for number, name in enumerate(source_names(held))}
    for name, pieces in held.items():
        for piece in pieces:
            yield name, Shard(holders, numbers[piece.origin.tensor] if isinstance(piece.origin, Ref) else -1, piece)


class _Place(NamedTuple):
    """Some elements of an exported tensor, and all who hold just those."""

    start: int
    end: int
    shards: dict[int, Shard]


class ShardIndex:
    def __init__(self, shards: Mapping[str, list[Shard]], holders: Sequence[list[int]], hosts: Sequence[str]) -> None:
        """`shards` need only have the tensors that will be looked up. `holders` has the ranks of each set."""
        self._shards = shards
        self._holders = holders
        self._hosts = hosts
        self._places: dict[str, list[_Place]] = {}
        self._choices: dict[tuple[int, ...], tuple[int, int]] = {}

    @classmethod
    def of(cls, groups: Sequence[Holders], hosts: Sequence[str]) -> ShardIndex:
        """For a caller that knows all holdings."""
        shards = defaultdict(list)
        for number, group in enumerate(groups):
            for name, shard in shards_of(number, group.held):
                shards[name].append(shard)
        return cls(shards, [group.ranks for group in groups], hosts)

    def lookup(self, rollout_rank: int, name: str, region: Move) -> Iterator[tuple[int, int, Piece]]:
        """(rank to ask, number of its source tensor, what it holds) for each shard that may meet `region`."""
        if name not in self._places:
            self._places[name] = _disjoint_places(name, self._shards.get(name, []))
        region_end = region.end
        for start, end, shards in self._places[name]:
            if start < region_end and region.here < end:
                key = (rollout_rank, *shards)
                if key not in self._choices:
                    self._choices[key] = self._choose(rollout_rank, list(shards))
                rank, group = self._choices[key]
                yield rank, shards[group].source, shards[group].piece

    def _choose(self, rollout_rank: int, groups: list[int]) -> tuple[int, int]:
        """The same GPU, else the same host, else anyone. Consecutive rollout ranks take equals in turn."""
        group_of = {rank: group for group in groups for rank in self._holders[group]}
        if rollout_rank in group_of:
            return rollout_rank, group_of[rollout_rank]
        near = sorted([rank for rank in group_of if self._hosts[rank] == self._hosts[rollout_rank]] or group_of)
        rank = near[rollout_rank % len(near)]
        return rank, group_of[rank]


def _disjoint_places(name: str, shards: list[Shard]) -> list[_Place]:
    places: dict[Move, dict[int, Shard]] = defaultdict(dict)
    for shard in shards:
        places[shard.piece.move.footprint()][shard.holders] = shard
    if len(places) > 1:
        # The planner counts elements to show that it found them all, which overlaps would defeat.
        seen = Provenance()
        for place in places:
            if seen.touches(place):
                raise NotDirect(f"needs {name}, of which trainer ranks hold overlapping, unequal shards")
            seen.add(Piece(Opaque(name), place))
    return [_Place(place.here, place.end, alike) for place, alike in places.items()]
