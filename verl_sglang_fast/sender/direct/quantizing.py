"""The trainer's side of FP8 on `direct`: the readers of codes and of scales, and the maxima of split blocks.

Codes and scales are made in the kernel that copies them. One all-reduce finds the maxima of blocks that span ranks.
"""

from __future__ import annotations

from bisect import bisect_right
from itertools import compress
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from verl_sglang_fast.kernels import quantize_table as wide
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.quantizer import BlockNotes, QuantizingCopier
from verl_sglang_fast.kernels.table import COUNTS, DTYPES, SOURCE, Table
from verl_sglang_fast.layout.blocks import Rectangle, rectangles, scale_shape
from verl_sglang_fast.layout.moves import Move, make_move
from verl_sglang_fast.layout.shard_index import source_names
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.schedule.tiles import Tile, Tiles
from verl_sglang_fast.sender.direct.sources import Location
from verl_sglang_fast.transport.rank_group import RankGroup

Integers = NDArray[np.int64]


class CodeReader:
    """A `Reader` of the tiles' codes, and of the tensors that are not quantized."""

    quantizes = reads_trainer = True

    def __init__(self, tiles: Tiles, tensors: list[str], device: torch.device) -> None:
        """`tensors` names the trainer's, in the order of their pointers."""
        self.tiles = tiles
        self.notes = BlockNotes(tiles.scales, device)
        self._numbers = {name: number for number, name in enumerate(tensors)}
        self._names = source_names(tiles.held)

    def shareable_tensor(self, copy: Copy) -> int | None:
        name = self._names[copy.source]
        return self.tensor_of(self.tiles.by_name[name]) if name in self.tiles.by_name else self._numbers[name]

    def tensor_of(self, tile: Tile) -> int | None:
        """None for split blocks, since an engine lacks their maxima."""
        return None if tile.split else self._numbers[tile.source]

    def translate(self, table: Table) -> Table:
        copies = []
        quantizing = []
        for row in table.tolist():
            source, source_offset, target, target_offset = row[:COUNTS]
            tile = self.tiles.by_name.get(self._names[source])
            if tile is None:
                copies.append(wide.copy_row([self._numbers[self._names[source]], *row[1:]]))
                continue
            counts, source_strides, target_strides = (row[at : at + 3] for at in range(COUNTS, DTYPES, 3))
            move = make_move(source_offset, target_offset, zip(counts, source_strides, target_strides, strict=True))
            mode = wide.QUANTIZE_SPLIT if tile.split else wide.QUANTIZE
            for written in rectangles(move, (tile.area.rows, tile.area.columns)):
                quantizing.append(wide.make_row(mode, tile, self._numbers[tile.source], target, written))
        return wide.from_rows(copies + quantizing)

    def measuring(self, tiles: list[Tile]) -> Table:
        rows = []
        for tile in tiles:
            whole = Rectangle(0, 0, 0, tile.area.rows, tile.area.columns, 0, 0, 1)
            rows.append(wide.make_row(wide.MEASURE, tile, self._numbers[tile.source], 0, whole))
        return wide.from_rows(rows)

    def copier(self, table: Table, device: torch.device) -> QuantizingCopier:
        return QuantizingCopier(table, device, self.notes)

    def locate(self, sources: Location) -> Location:
        return sources


class ScaleReader:
    """A `Reader` of the scales that making the codes has left behind. Whoever made a block's codes has its scale."""

    quantizes = True
    reads_trainer = False

    def __init__(self, codes: CodeReader) -> None:
        self._codes = codes
        self._tiles = list(codes.tiles.by_name.values())
        self._starts = [tile.first_scale for tile in self._tiles]

    def shareable_tensor(self, copy: Copy) -> int | None:
        return self._codes.tensor_of(self._tiles[bisect_right(self._starts, copy.move.there) - 1])

    def translate(self, table: Table) -> Table:
        table = table.copy()
        table[:, SOURCE] = 0
        return table

    def copier(self, table: Table, device: torch.device) -> Copier:
        return Copier(table, device)

    def locate(self, sources: Location) -> Location:
        return sources._replace(pointers=self._codes.notes.scale_pointers)


class SplitBlocks:
    """The blocks that lie in several tiles, on any rank. Making this and `find_maxima` are collectives."""

    def __init__(self, group: RankGroup, codes: CodeReader, device: torch.device) -> None:
        self._group = group
        self._maxima = codes.notes.maxima.view(torch.int32)  # as integers, magnitudes keep their order, and NaNs win
        tiles = [tile for tile in codes.tiles.by_name.values() if tile.split]
        quantized = codes.tiles.quantized
        self._measure = codes.copier(codes.measuring(tiles), device)

        # Number the blocks of each tensor that has a split one anywhere, and then those that are split.
        names = {tile.exported.name for tile in tiles}
        first_block = {}
        count = 0
        for spec in compress(
            quantized, group.any_rank(np.array([spec.name in names for spec in quantized], dtype=bool))
        ):
            first_block[spec.name] = count
            count += prod(scale_shape(spec.shape))
        blocks = [np.zeros(0, dtype=np.int64)]
        notes = [np.zeros(0, dtype=np.int64)]
        for tile in tiles:
            in_tensor, in_notes = _elements(tile.scale_move)
            blocks.append(first_block[tile.exported.name] + in_tensor)
            notes.append(in_notes)
        mine = np.concatenate(blocks)
        is_split = np.zeros(count, dtype=bool)
        is_split[mine] = True
        (everyones,) = group.any_rank(is_split).nonzero()
        self._count = len(everyones)
        self._slots = torch.from_numpy(np.searchsorted(everyones, mine)).to(device)
        self._notes = torch.from_numpy(np.concatenate(notes)).to(device)

    def find_maxima(self, pointers: PointerTable) -> None:
        if not self._count:
            return
        self._measure.run(pointers, pointers)
        slots = self._maxima.new_zeros(self._count).scatter_reduce_(0, self._slots, self._maxima[self._notes], "amax")
        self._maxima[self._notes] = self._group.all_reduce_maxima(slots)[self._slots]


def _elements(move: Move) -> tuple[Integers, Integers]:
    """The offsets of all that a move pairs, here and there."""
    here = np.array([move.here])
    there = np.array([move.there])
    for count, a, b in move.dims:
        here = np.add.outer(here, np.arange(count) * a).ravel()
        there = np.add.outer(there, np.arange(count) * b).ravel()
    return here, there
