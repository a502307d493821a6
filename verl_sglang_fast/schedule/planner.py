"""Each rollout rank works out, for itself alone, which rank it takes each of its bytes from.

Each exported tensor has a home rank, by its name's hash, which lists its shards. Bytes that an engine keeps twice are
received once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import NamedTuple

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.dtypes import cast_route, dtype_named
from verl_sglang_fast.layout.elementwise import Steps, split_steps
from verl_sglang_fast.layout.moves import Move, join, overlap
from verl_sglang_fast.layout.provenance import Fill, Opaque, Piece, Ref
from verl_sglang_fast.layout.shard_index import ShardIndex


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


class PostOp(NamedTuple):
    """Steps to take in place, on the elements of tensor number `target` that are the move's "here"."""

    target: int
    move: Move
    steps: Steps


class Need(NamedTuple):
    """Elements of an exported tensor (the move's "there") that must cross into tensor number `target`."""

    target: int
    exported: Ref
    move: Move

    @property
    def dtype(self) -> str:
        """Of the target."""
        return str(self.exported.steps[-1])

    @property
    def itemsize(self) -> int:
        return dtype_named(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.move.numel * self.itemsize


@dataclass
class Pulls:
    """All that one engine rank needs."""

    copies: dict[int, list[Copy]] = field(default_factory=lambda: defaultdict(list))
    """By the trainer rank that sends them."""
    forwarded: dict[int, list[Copy]] = field(default_factory=dict)
    """By the rollout rank that passes them on. Their source is the same target, in its engine rank."""
    local_copies: list[Copy] = field(default_factory=list)
    """Copies whose source is another target, which run last. MLA's `w_kc` and `w_vc` repeat `kv_b_proj`."""
    fills: list[Copy] = field(default_factory=list)
    """Copies whose source is one of `constants`."""
    constants: list[Fill] = field(default_factory=list)
    post_ops: list[PostOp] = field(default_factory=list)
    """Arithmetic on what the copies and the fills wrote. The local copies read its results."""

    @property
    def received_bytes(self) -> int:
        return sum(copy.wire_bytes for copies in (*self.copies.values(), *self.forwarded.values()) for copy in copies)

    @property
    def post_ops_on_copies(self) -> list[PostOp]:
        """Those on fills give the same at every sync."""
        filled = {(fill.target, fill.move.footprint()) for fill in self.fills}
        return [post_op for post_op in self.post_ops if (post_op.target, post_op.move.footprint()) not in filled]


def apart_from_altered(
    copies: dict[int, list[Copy]], post_ops: list[PostOp]
) -> tuple[dict[int, list[Copy]], dict[int, list[Copy]]]:
    """The copies whose values the engine keeps, and those that it rounds or computes on. Each are by trainer rank."""
    computed_on = {(post_op.target, post_op.move) for post_op in post_ops}
    kept: dict[int, list[Copy]] = defaultdict(list)
    altered: dict[int, list[Copy]] = defaultdict(list)
    for rank, some in copies.items():
        for copy in some:
            _, wire, target = copy.dtypes
            rounds = target not in (wire, "float32")
            (altered if rounds or (copy.target, copy.move.footprint()) in computed_on else kept)[rank].append(copy)
    return kept, altered


def find_pulls(rank: int, wanted: dict[str, list[Piece]], index: ShardIndex) -> Pulls:
    """For the engine rank that rollout rank `rank` feeds. `Copy.target` is a position in `wanted`."""
    planner = Planner(wanted)
    planner.pull(rank, planner.needs, index)
    return planner.pulls


class Planner:
    """It starts with what the engine rank can do alone. `pull` then finds trainer ranks for some of the `needs`."""

    def __init__(self, wanted: dict[str, list[Piece]]) -> None:
        self.pulls = Pulls()
        self.needs: list[Need] = []
        self._names = list(wanted)
        needed: dict[Ref, list[tuple[int, Move]]] = defaultdict(list)
        for target, pieces in enumerate(wanted.values()):
            try:
                for piece in pieces:
                    self._add(target, piece, needed)
            except NotDirect as error:
                raise NotDirect(f"{self._names[target]} {error}") from None

    def pull(self, rank: int, needs: Iterable[Need], index: ShardIndex) -> None:
        for need in needs:
            try:
                self._pull(rank, need, index)
            except NotDirect as error:
                raise NotDirect(f"{self._names[need.target]} {error}") from None

    def _add(self, target: int, piece: Piece, needed: dict[Ref, list[tuple[int, Move]]]) -> None:
        exported, wanted = piece
        if isinstance(exported, Opaque):
            raise NotDirect(f"is loaded through {exported.reason}")
        if isinstance(exported, Fill):
            self._fill(target, exported, wanted, exported.steps)
            return
        region = wanted.flipped()
        for earlier_target, earlier in needed[exported]:
            if overlap(region, earlier) == region.numel:
                for move in join(region, earlier):
                    self.pulls.local_copies.append(self._copy(target, earlier_target, move, exported.steps[-1:]))
                return
        self.needs.append(Need(target, exported, wanted))
        needed[exported].append((target, region))

    def _pull(self, rank: int, need: Need, index: ShardIndex) -> None:
        target = need.target
        exported = need.exported
        region = need.move.flipped()
        found = 0
        for holder, source, (origin, held) in index.lookup(rank, exported.tensor, region):
            for move in join(region, held):
                found += move.numel
                if isinstance(origin, Opaque):
                    raise NotDirect(f"needs {exported.tensor}, which is exported through {origin.reason}")
                steps = origin.steps + exported.steps
                if isinstance(origin, Fill):
                    self._fill(target, origin, move, steps)
                else:
                    self.pulls.copies[holder].append(self._copy(target, source, move, steps))
        if found != region.numel:
            raise NotDirect(f"needs {region.numel} elements of {exported.tensor}, and the trainer ranks hold {found}")

    def _fill(self, target: int, fill: Fill, move: Move, steps: Steps) -> None:
        self.pulls.fills.append(self._copy(target, len(self.pulls.constants), move.footprint(), steps))
        self.pulls.constants.append(fill)

    def _copy(self, target: int, source: int, move: Move, steps: Steps) -> Copy:
        """The copy that takes the first of the steps. Any others become a post-op."""
        route, rest = _route(steps)
        if rest:
            self.pulls.post_ops.append(PostOp(target, move.footprint(), rest))
        return Copy(target, source, move, route)


@cache
def _route(steps: Steps) -> tuple[tuple[str, str, str], Steps]:
    split = split_steps(steps)
    if split is None:
        chain = ", ".join(str(step) for step, _ in groupby(steps))
        raise NotDirect(f"goes through arithmetic on values that its data type would round: {chain}")
    casts, rest = split
    route = cast_route(casts)
    if route is None:
        raise NotDirect(f"goes through casts that the copy kernel cannot replay: {' to '.join(casts)}")
    return route, rest
