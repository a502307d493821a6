"""Each receiver works out, for itself alone, which rank it takes each of its bytes from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.contents import Contents, Fill, Opaque, Piece, Ref
from verl_sglang_fast.layout.dtypes import cast_route, dtype_named
from verl_sglang_fast.layout.moves import Move, join, make_move


class Copy(NamedTuple):
    """A move from tensor number `source` ("there") into tensor number `target` ("here")."""

    target: int
    source: int
    move: Move
    dtypes: tuple[str, str, str]
    """Of the source, on the wire, and of the target."""

    @property
    def wire_itemsize(self) -> int:
        return dtype_named(self.dtypes[1]).itemsize

    @property
    def wire_bytes(self) -> int:
        return self.move.numel * self.wire_itemsize


class Holdings(NamedTuple):
    """What one trainer rank tells all others."""

    host: str
    held: dict[str, list[Piece]]


@dataclass
class Pulls:
    """All that one engine rank needs."""

    copies: dict[int, list[Copy]] = field(default_factory=lambda: defaultdict(list))
    """By the trainer rank that sends them."""
    fills: list[Copy] = field(default_factory=list)
    """Copies whose source is one of `constants`."""
    constants: list[Fill] = field(default_factory=list)


def source_names(held: dict[str, list[Piece]]) -> list[str]:
    """A rank's own tensors that its holdings refer to. `Copy.source` is a position in this list."""
    origins = (piece.origin for pieces in held.values() for piece in pieces)
    return list(dict.fromkeys(origin.tensor for origin in origins if isinstance(origin, Ref)))


class Directory:
    """Who holds which shard of each exported tensor."""

    def __init__(self, ranks: Sequence[Holdings]) -> None:
        self.hosts = [holdings.host for holdings in ranks]
        self.source_numbers = [
            {name: number for number, name in enumerate(source_names(holdings.held))} for holdings in ranks
        ]
        self._shards: dict[str, dict[Move, dict[int, Piece]]] = defaultdict(lambda: defaultdict(dict))
        for rank, holdings in enumerate(ranks):
            for name, pieces in holdings.held.items():
                for piece in pieces:
                    # Without its "there", the same shard compares equal on all ranks that hold it.
                    region = make_move(piece.move.here, 0, ((n, a, 0) for n, a, _ in piece.move.dims))
                    self._shards[name][region][rank] = piece
        self._disjoint: set[str] = set()

    def shards(self, name: str) -> dict[Move, dict[int, Piece]]:
        """The disjoint shards of a tensor, each with the ranks that hold it."""
        shards = self._shards.get(name, {})
        if len(shards) > 1 and name not in self._disjoint:
            # The planner counts elements to show that it found them all, which overlaps would defeat.
            seen = Contents()
            for region in shards:
                if seen.touches(region):
                    raise NotDirect(f"trainer ranks hold overlapping, unequal shards of {name}")
                seen.add(Piece(Opaque(name), region))
            self._disjoint.add(name)
        return shards


def plan_pulls(rank: int, wanted: dict[str, list[Piece]], directory: Directory) -> Pulls:
    """Plan for the engine rank that shares a GPU with trainer rank `rank`. `Copy.target` is a position in `wanted`."""
    planner = _Planner(rank, directory)
    for target, (name, pieces) in enumerate(wanted.items()):
        for piece in pieces:
            try:
                planner.add(target, piece)
            except NotDirect as error:
                raise NotDirect(f"{name} {error}") from None
    return planner.pulls


class _Planner:
    def __init__(self, rank: int, directory: Directory) -> None:
        self.pulls = Pulls()
        self._rank = rank
        self._directory = directory
        self._load = [0] * len(directory.hosts)

    def add(self, target: int, piece: Piece) -> None:
        exported, wanted = piece
        if isinstance(exported, Opaque):
            raise NotDirect(f"is loaded through {exported.reason}")
        if isinstance(exported, Fill):
            self._fill(target, exported, wanted, exported.dtypes)
            return
        region, found = wanted.flipped(), 0
        for shard, holders in self._directory.shards(exported.tensor).items():
            if shard.end <= region.here or region.end <= shard.here:
                continue
            holder = self._choose(list(holders))
            origin, held = holders[holder]
            for move in join(region, held):
                found += move.numel
                if isinstance(origin, Opaque):
                    raise NotDirect(f"needs {exported.tensor}, which is exported through {origin.reason}")
                chain = origin.dtypes + exported.dtypes
                if isinstance(origin, Fill):
                    self._fill(target, origin, move, chain)
                    continue
                copy = Copy(target, self._directory.source_numbers[holder][origin.tensor], move, _route(chain))
                self.pulls.copies[holder].append(copy)
                self._load[holder] += copy.wire_bytes
        if found != wanted.numel:
            raise NotDirect(f"needs {wanted.numel} elements of {exported.tensor}, and the trainer ranks hold {found}")

    def _choose(self, holders: list[int]) -> int:
        """The same GPU, else the same host, else anyone; among equals, the one asked for least so far."""
        if self._rank in holders:
            return self._rank
        hosts = self._directory.hosts
        near = [holder for holder in holders if hosts[holder] == hosts[self._rank]] or holders
        turn = self._rank % len(near)  # so that receivers do not all start with the same holder
        return min(near[turn:] + near[:turn], key=self._load.__getitem__)

    def _fill(self, target: int, fill: Fill, move: Move, chain: tuple[str, ...]) -> None:
        everywhere = make_move(move.here, 0, ((n, a, 0) for n, a, _ in move.dims))
        self.pulls.fills.append(Copy(target, len(self.pulls.constants), everywhere, _route(chain)))
        self.pulls.constants.append(fill)


def _route(chain: tuple[str, ...]) -> tuple[str, str, str]:
    route = cast_route(chain)
    if route is None:
        raise NotDirect(f"goes through casts that the copy kernel cannot replay: {' to '.join(chain)}")
    return route
