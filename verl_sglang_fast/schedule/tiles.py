"""Describe a rank's share of the quantized tensors as sources of their own, so that the planner sees only byte moves.

Neither kind of source is ever whole in memory on its way. The codes of a tile are made as they are copied, and that
leaves their scales in one small buffer.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise, product
from typing import NamedTuple

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.blocks import (
    BLOCK,
    CODE_DTYPE,
    SCALE_DTYPE,
    Rectangle,
    count_blocks,
    rectangles,
    scale_name,
    scale_shape,
)
from verl_sglang_fast.layout.dtypes import CASTABLE, cast_route
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.moves import Move, make_move
from verl_sglang_fast.layout.provenance import Opaque, Origin, Piece, Ref
from verl_sglang_fast.layout.shard_index import Held
from verl_sglang_fast.schedule.planner import Copy

SCALES = "<scales>"
"""The source that has one scale for each block of each tile."""
_MOST_PATCHES = 1 << 19


class Tile(NamedTuple):
    """A rectangle of an exported tensor, in one of the rank's own tensors. Its codes are a contiguous matrix.

    Along each axis it is whole blocks, or lies within one block. So its blocks count from its own first element.
    """

    exported: Spec
    area: Rectangle
    source: str
    dtypes: tuple[str, str, str]
    """That of the source, and two to which a value is cast before it is quantized."""
    split: bool
    """Its blocks have other elements in other tiles, which may be on other ranks."""
    first_scale: int
    """In `SCALES`."""

    @property
    def blocks(self) -> tuple[int, int]:
        return count_blocks(self.area.rows), count_blocks(self.area.columns)

    @property
    def scale_move(self) -> Move:
        """From the exported tensor's scales to `SCALES`."""
        *_, height, width = scale_shape(self.exported.shape)
        area = self.area
        (down, across) = self.blocks
        first = (area.matrix * height + area.row // BLOCK) * width + area.column // BLOCK
        return make_move(first, self.first_scale, [(down, width, across), (across, 1, 1)])

    @property
    def code_move(self) -> Move:
        """From the exported tensor's codes to this tile's."""
        *_, height, width = self.exported.shape
        area = self.area
        first = (area.matrix * height + area.row) * width + area.column
        return make_move(first, 0, [(area.rows, width, area.columns), (area.columns, 1, 1)])


@dataclass
class Tiles:
    quantized: list[Spec]
    """The same on all ranks."""
    held: Held = field(default_factory=dict)
    """The rank's share of the quantized export."""
    by_name: dict[str, Tile] = field(default_factory=dict)
    """By the name under which `held` refers to its codes."""
    scales: int = 0
    """The length of `SCALES`."""

    def add(self, exported: Spec, area: Rectangle, source: str, dtypes: tuple[str, str, str]) -> None:
        if len(self.by_name) == _MOST_PATCHES:
            raise NotDirect(f"the export interleaves {exported.name} too finely to be quantized in a copy")
        *_, height, width = exported.shape
        whole = _is_whole(area.row, area.rows, height) and _is_whole(area.column, area.columns, width)
        name = f"<codes {len(self.by_name)}>"
        tile = Tile(exported, area, source, dtypes, not whole, self.scales)
        self.by_name[name] = tile
        self.scales += tile.blocks[0] * tile.blocks[1]
        self.held.setdefault(exported.name, []).append(Piece(Ref(name, (CODE_DTYPE,)), tile.code_move))
        if area.row % BLOCK == area.column % BLOCK == 0:  # a scale comes from whoever has its block's first element
            scales = Piece(Ref(SCALES, (SCALE_DTYPE,)), tile.scale_move)
            self.held.setdefault(scale_name(exported.name), []).append(scales)


def find_tiles(held: Held, manifest: list[Spec], quantized: Collection[str], dtype: str) -> Tiles:
    """`dtype` is the one to which an exported tensor is cast before it is quantized."""
    specs = {spec.name: spec for spec in manifest if spec.name in quantized}
    tiles = Tiles(list(specs.values()))
    for name, pieces in held.items():
        if name not in quantized:
            tiles.held[name] = pieces
            continue
        *_, height, width = specs[name].shape
        for origin, move in pieces:
            source, dtypes = _source_of(name, origin, dtype)
            areas = list(islice(rectangles(move, specs[name].shape), _MOST_PATCHES + 1))
            if width > 1 and sum(area.columns == 1 for area in areas) > BLOCK:  # each would take a block's work
                raise NotDirect(f"the export interleaves the columns of {name}, which a copy cannot quantize")
            for area in areas:
                for rows, columns in product(
                    _bands(area.row, area.rows, height), _bands(area.column, area.columns, width)
                ):
                    tiles.add(specs[name], area.part(rows, columns), source, dtypes)
    return tiles


def apart_from_scales(
    pulls: dict[int, list[Copy]], wanted: dict[str, list[Piece]], quantized: list[Spec]
) -> tuple[dict[int, list[Copy]], dict[int, list[Copy]]]:
    """The other copies and those of scales, each by trainer rank. A scale exists only once its codes are made."""
    names = {scale_name(spec.name) for spec in quantized}
    is_scale = [
        any(isinstance(origin, Ref) and origin.tensor in names for origin, _ in each) for each in wanted.values()
    ]
    others: dict[int, list[Copy]] = {}
    scales: dict[int, list[Copy]] = {}
    for trainer_rank, copies in pulls.items():
        for copy in copies:
            (scales if is_scale[copy.target] else others).setdefault(trainer_rank, []).append(copy)
    return others, scales


def _source_of(name: str, origin: Origin, dtype: str) -> tuple[str, tuple[str, str, str]]:
    if isinstance(origin, Ref) and origin.dtypes == origin.steps:
        route = cast_route((*origin.dtypes, dtype))
        if route and route[0] in CASTABLE:
            return origin.tensor, route
    through = origin.reason if isinstance(origin, Opaque) else "constants or arithmetic"
    raise NotDirect(f"{name} is exported through {through}, and so cannot be quantized in a copy")


def _bands(start: int, count: int, size: int) -> Iterator[range]:
    """Along one axis: the rest of a block, whole blocks, and the start of a block."""
    stop = start + count
    first = min(stop, count_blocks(start) * BLOCK)
    last = stop if stop == size else max(first, stop // BLOCK * BLOCK)
    return filter(None, (range(*ends) for ends in pairwise((start, first, last, stop))))


def _is_whole(start: int, count: int, size: int) -> bool:
    return start % BLOCK == 0 and (count % BLOCK == 0 or start + count == size)
