"""The strided move: the one record that both traces and the planner share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

Dim = tuple[int, int, int]
"""(count, stride here, stride there)"""
Dims = tuple[Dim, ...]


class Move(NamedTuple):
    """Pairs element `here + sum(i * a)` of one buffer with element `there + sum(i * b)` of another.

    The sums run over `dims`, with `0 <= i < n` for each `(n, a, b)`. Dims are ordered by falling
    `a`, and no element of the first buffer appears twice. Build one with `make_move`.
    """

    here: int
    there: int
    dims: Dims

    @property
    def numel(self) -> int:
        return prod(dim[0] for dim in self.dims)

    @property
    def end(self) -> int:
        """One past the last element touched in the first buffer."""
        return self.here + _extent(self.dims)

    def flipped(self) -> Move:
        return make_move(self.there, self.here, ((n, b, a) for n, a, b in self.dims))

    def footprint(self) -> Move:
        """The elements of the first buffer alone, equal for all moves that touch them in the same order."""
        return make_move(self.here, 0, ((n, a, 0) for n, a, _ in self.dims))

    def narrowed(self, axis: int, start: int, count: int) -> Move:
        _, a, b = self.dims[axis]
        dims = (*self.dims[:axis], (count, a, b), *self.dims[axis + 1 :])
        return make_move(self.here + start * a, self.there + start * b, dims)


def make_move(here: int, there: int, dims: Iterable[Dim]) -> Move:
    """A move in normal form: no dim of one element, and neighbours merged where both sides allow."""
    merged: list[Dim] = []
    for n, a, b in sorted(dims, key=lambda dim: -dim[1]):
        if n == 1:
            continue
        if merged and merged[-1][1] == n * a and merged[-1][2] == n * b:
            n *= merged.pop()[0]
        merged.append((n, a, b))
    return Move(here, there, tuple(merged))


@lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def join(left: Move, right: Move) -> list[Move]:
    """Eliminate the buffer that two moves both call "here".

    The results pair `left`'s other buffer (as here) with `right`'s (as there), for each shared element once.
    """
    return [make_move(*shared) for shared in _intersect(left, right)]


def overlap(left: Move, right: Move) -> int:
    """How many elements of their first buffer two moves share."""
    return sum(shared.numel for shared in _intersect(left, right))


def subtract(move: Move, hole: Move) -> list[Move]:
    """The parts of `move` that lie outside `hole` in their first buffer."""
    shared = overlap(move, hole)
    if shared == 0:
        return [move]
    if shared == move.numel:
        return []
    if not _is_nested(hole):
        parts = [move]
        for index in range(hole.dims[0][0]):
            parts = [rest for part in parts for rest in subtract(part, _row(hole, index))]
        return parts
    return [part for gap in _gaps(hole, move.here, move.end) for part in join(gap, move)]


def take(move: Move, start: int, stop: int) -> Iterator[Move]:
    """Elements `start` to `stop` of a move, counted with the last dim fastest, as moves in that order."""
    if start == 0 and stop == move.numel:
        yield move
        return
    row = move.numel // move.dims[0][0]
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        if whole_rows:
            yield move.narrowed(0, index, whole_rows)
            start += whole_rows * row
        else:
            count = min(row - inside, stop - start)
            yield from take(move.narrowed(0, index, 1), inside, inside + count)
            start += count


def _extent(dims: Dims) -> int:
    extent = 1
    for n, a, _ in dims:
        extent += (n - 1) * a
    return extent


def _is_nested(move: Move) -> bool:
    """Whether each step of each dim starts after the last one has ended."""
    return all(a >= _extent(move.dims[axis + 1 :]) for axis, (_, a, _) in enumerate(move.dims))


def _gaps(hole: Move, start: int, stop: int) -> Iterator[Move]:
    """All from `start` to `stop` that a nested move leaves out, each element paired with itself: one move for a dim."""
    for first, count in ((start, hole.here - start), (hole.end, stop - hole.end)):
        if count > 0:
            yield make_move(first, first, [(count, 1, 1)])
    for axis, (n, a, _) in enumerate(hole.dims):
        inner = _extent(hole.dims[axis + 1 :])
        if a > inner:
            outer = [(count, stride, stride) for count, stride, _ in hole.dims[:axis]]
            yield make_move(hole.here + inner, hole.here + inner, [*outer, (n - 1, a, a), (a - inner, 1, 1)])


def _row(move: Move, index: int) -> Move:
    """One step of the outermost dim, which may lie outside the move."""
    _, a, b = move.dims[0]
    return Move(move.here + index * a, move.there + index * b, move.dims[1:])


def _intersect(left: Move, right: Move) -> Iterator[Move]:
    """`join`, before the results are put in normal form."""
    left_end = left.end
    right_end = right.end
    if left_end <= right.here or right_end <= left.here:
        return
    if len(right.dims) == 1 and right.dims[0][1] == 1 and right.here <= left.here and left_end <= right_end:
        step = right.dims[0][2]  # `left` lies within one run, as in most of a trace's joins
        there = right.there + (left.here - right.here) * step
        yield Move(left.there, there, tuple((n, b, a * step) for n, a, b in left.dims))
        return
    period = left.dims[0][1] if left.dims else 0
    other = right.dims[0][1] if right.dims else 0
    if period == other == 0:
        yield Move(left.there, right.there, ())
    elif period == other:
        yield from _intersect_equal_periods(left, right)
    elif period < other:
        for here, there, dims in _intersect(right, left):
            yield Move(there, here, tuple((n, b, a) for n, a, b in dims))
    elif _extent(right.dims) <= period:
        yield from _intersect_equal_periods(left, right._replace(dims=((1, period, 0), *right.dims)))
    elif period % other == 0 and right.dims[0][0] >= period // other:
        # Regroup the rows of `right` so that each group is one period of `left`.
        (count, _, step) = right.dims[0]
        inner = right.dims[1:]
        group = period // other
        groups, rest = divmod(count, group)
        grouped = ((groups, period, group * step), (group, other, step), *inner)
        yield from _intersect_equal_periods(left, right._replace(dims=grouped))
        if rest:
            yield from _intersect(left, right.narrowed(0, count - rest, rest))
    else:
        for index in range(left.dims[0][0]):
            yield from _intersect(_row(left, index), right)


def _intersect_equal_periods(left: Move, right: Move) -> Iterator[Move]:
    """Row `i + shift` of `left` meets row `i` of `right` in the same way for every `i`."""
    (left_rows, period, left_step) = left.dims[0]
    (right_rows, _, right_step) = right.dims[0]
    left_row = _row(left, 0)
    right_row = _row(right, 0)
    lowest = (right.here - left_row.end) // period + 1
    highest = (right_row.end - 1 - left.here) // period
    for shift in range(lowest, highest + 1):
        first = max(0, -shift)
        last = min(right_rows, left_rows - shift)
        if first < last:
            for here, there, dims in _intersect(_row(left, first + shift), _row(right, first)):
                yield Move(here, there, ((last - first, left_step, right_step), *dims))
