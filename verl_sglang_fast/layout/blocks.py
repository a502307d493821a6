"""FP8 in blocks: each 128 x 128 elements of a matrix are one-byte codes that share one scale."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.moves import Move, join, make_move

BLOCK = 128
CODE_DTYPE = "float8_e4m3fn"
SCALE_DTYPE = "float32"

_ROW, _MATRIX = 1 << 32, 1 << 64
"""Strides that no tensor fills, so that one number holds an element's matrix, row and column."""


class Rectangle(NamedTuple):
    """Part of one matrix of a tensor, and where its elements lie in some other buffer."""

    matrix: int
    """Stacked experts are several matrices in one tensor."""
    row: int
    column: int
    rows: int
    columns: int
    there: int
    row_stride: int
    column_stride: int

    @property
    def ranges(self) -> tuple[range, range]:
        return range(self.row, self.row + self.rows), range(self.column, self.column + self.columns)

    def within(self, other: Rectangle) -> Rectangle | None:
        """The part of it that the other has too, if any."""
        rows = range(max(self.row, other.row), min(self.row + self.rows, other.row + other.rows))
        columns = range(max(self.column, other.column), min(self.column + self.columns, other.column + other.columns))
        return self.part(rows, columns) if rows and columns else None

    def part(self, rows: range, columns: range) -> Rectangle:
        there = self.there + (rows.start - self.row) * self.row_stride
        there += (columns.start - self.column) * self.column_stride
        return self._replace(row=rows.start, column=columns.start, rows=len(rows), columns=len(columns), there=there)


def scale_name(name: str) -> str:
    """In checkpoints and in the engine alike."""
    return f"{name}_scale_inv"


def count_blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], count_blocks(shape[-2]), count_blocks(shape[-1]))


def quantized_manifest(manifest: Iterable[Spec], quantized: Collection[str]) -> list[Spec]:
    """What the engine's loader gets in place of the export."""
    sent = []
    for spec in manifest:
        if spec.name in quantized:
            sent.append(spec._replace(dtype=CODE_DTYPE))
            sent.append(Spec(scale_name(spec.name), scale_shape(spec.shape), SCALE_DTYPE))
        else:
            sent.append(spec)
    return sent


def rectangles(move: Move, shape: tuple[int, ...]) -> Iterator[Rectangle]:
    """Cut up a move whose "here" is a contiguous tensor of that shape."""
    *stacked, height, width = shape
    grid = make_move(0, 0, [(prod(stacked), height * width, _MATRIX), (height, width, _ROW), (width, 1, 1)])
    for here, there, dims in join(grid, move):
        steps = {a: (n, b) for n, a, b in dims}
        (rows, row_stride) = steps.pop(_ROW, (1, 0))
        (columns, column_stride) = steps.pop(1, (1, 0))
        for offsets in product(*([(i * a, i * b) for i in range(n)] for a, (n, b) in steps.items())):
            matrix, inside = divmod(here + sum(a for a, _ in offsets), _MATRIX)
            row, column = divmod(inside, _ROW)
            start = there + sum(b for _, b in offsets)
            yield Rectangle(matrix, row, column, rows, columns, start, row_stride, column_stride)
