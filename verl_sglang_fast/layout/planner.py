"""Each receiver works out, for itself alone, which rank it takes each of its bytes from."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.contents import Fill, Opaque, Piece, Ref
from verl_sglang_fast.layout.directory import Directory
from verl_sglang_fast.layout.dtypes import cast_route, dtype_named
from verl_sglang_fast.layout.moves import Move, join, overlap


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


@dataclass
class Pulls:
    """All that one engine rank needs."""

    copies: dict[int, list[Copy]] = field(default_factory=lambda: defaultdict(list))
    """By the trainer rank that sends them."""
    echoes: list[Copy] = field(default_factory=list)
    """Copies whose source is another target, which run last. MLA's `w_kc` and `w_vc` repeat `kv_b_proj`."""
    fills: list[Copy] = field(default_factory=list)
    """Copies whose source is one of `constants`."""
    constants: list[Fill] = field(default_factory=list)

    @property
    def received_bytes(self) -> int:
        return sum(copy.wire_bytes for copies in self.copies.values() for copy in copies)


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
        self._pulled: dict[Ref, list[tuple[int, Move]]] = defaultdict(list)

    def add(self, target: int, piece: Piece) -> None:
        exported, wanted = piece
        if isinstance(exported, Opaque):
            raise NotDirect(f"is loaded through {exported.reason}")
        if isinstance(exported, Fill):
            self._fill(target, exported, wanted, exported.dtypes)
            return
        region = wanted.flipped()
        for earlier_target, earlier in self._pulled[exported]:
            if overlap(region, earlier) == region.numel:
                same = _route(exported.dtypes[-1:])
                self.pulls.echoes += [Copy(target, earlier_target, move, same) for move in join(region, earlier)]
                return
        self._pull(target, exported, region)
        self._pulled[exported].append((target, region))

    def _pull(self, target: int, exported: Ref, region: Move) -> None:
        found = 0
        for holder, source, (origin, held) in self._directory.lookup(self._rank, exported.tensor, region):
            for move in join(region, held):
                found += move.numel
                if isinstance(origin, Opaque):
                    raise NotDirect(f"needs {exported.tensor}, which is exported through {origin.reason}")
                chain = origin.dtypes + exported.dtypes
                if isinstance(origin, Fill):
                    self._fill(target, origin, move, chain)
                else:
                    self.pulls.copies[holder].append(Copy(target, source, move, _route(chain)))
        if found != region.numel:
            raise NotDirect(f"needs {region.numel} elements of {exported.tensor}, and the trainer ranks hold {found}")

    def _fill(self, target: int, fill: Fill, move: Move, chain: tuple[str, ...]) -> None:
        self.pulls.fills.append(Copy(target, len(self.pulls.constants), move.footprint(), _route(chain)))
        self.pulls.constants.append(fill)


def _route(chain: tuple[str, ...]) -> tuple[str, str, str]:
    route = cast_route(chain)
    if route is None:
        raise NotDirect(f"goes through casts that the copy kernel cannot replay: {' to '.join(chain)}")
    return route
