"""Random strided views, and the brute-force meaning of a move."""

import itertools

import torch
from hypothesis import strategies as st

from verl_sglang_fast.layout.moves import make_move, row_major

SHAPES_OF_240 = [(240,), (12, 20), (20, 12), (4, 6, 10), (3, 5, 16), (2, 3, 4, 10), (2, 2, 3, 4, 5)]


@st.composite
def views(draw, flat):
    """A sliced, stepped and permuted view of a tensor of 240 elements."""
    view = flat.view(draw(st.sampled_from(SHAPES_OF_240)))
    for axis, size in enumerate(view.shape):
        if draw(st.booleans()):
            start = draw(st.integers(0, size - 1))
            cut = slice(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 3)))
            view = view[(slice(None),) * axis + (cut,)]
    return view.permute(draw(st.permutations(range(view.dim()))))


@st.composite
def moves(draw):
    """From a view of one buffer to a packed second buffer."""
    view = draw(views(torch.empty(240)))
    dims = zip(view.shape, view.stride(), row_major(view.shape), strict=True)
    return make_move(view.storage_offset(), draw(st.integers(0, 50)), dims)


def pairs(*moves):
    """Every (here, there) of some moves, in order."""
    return [
        (
            here + sum(i * a for i, (_, a, _) in zip(index, dims, strict=True)),
            there + sum(i * b for i, (_, _, b) in zip(index, dims, strict=True)),
        )
        for here, there, dims in moves
        for index in itertools.product(*(range(n) for n, _, _ in dims))
    ]
