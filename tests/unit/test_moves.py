"""The algebra of moves, against brute force."""

import itertools

import torch
from harness.strategies import moves, pairs
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.layout.dtypes import CASTABLE, cast_route, dtype_named
from verl_sglang_fast.layout.moves import join, make_move, overlap, row_major, subtract, take
from verl_sglang_fast.layout.provenance import Opaque, Piece, Provenance
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.schedule.rounds import batches_for, count_rounds, cut, fetches, scatters


@given(moves(), moves())
def test_join_pairs_each_shared_element_once(left, right):
    there = dict(pairs(right))
    expected = sorted((mine, there[here]) for here, mine in pairs(left) if here in there)
    assert sorted(pairs(*join(left, right))) == expected
    assert overlap(left, right) == len(expected)


@given(moves(), moves())
def test_subtract_leaves_the_rest(move, hole):
    gone = dict(pairs(hole))
    assert sorted(pairs(*subtract(move, hole))) == sorted(pair for pair in pairs(move) if pair[0] not in gone)


@given(moves(), st.data())
def test_take_is_a_slice_in_order(move, data):
    start = data.draw(st.integers(0, move.numel - 1))
    stop = data.draw(st.integers(start + 1, move.numel))
    assert pairs(*take(move, start, stop)) == pairs(move)[start:stop]


def test_real_shards_meet_in_a_few_moves():
    whole = make_move(0, 0, [(7168 * 2048, 1, 1)])
    columns = make_move(256, 0, [(7168, 2048, 128), (128, 1, 1)])
    rows = make_move(1792 * 2048, 0, [(1792 * 2048, 1, 1)])
    assert len(join(whole, columns)) == 1
    assert len(join(rows, columns)) == 1
    assert len(subtract(columns, rows)) <= 4


def test_a_band_of_columns_leaves_a_few_moves_however_many_rows_it_has():
    whole = make_move(0, 0, [(4096 * 3072, 1, 1)])
    for band in ([(4096, 3072, 2880), (2880, 1, 1)], [(4096, 3072, 1536), (1536, 2, 1)]):
        assert len(subtract(whole, make_move(0, 0, band))) <= 2


@given(st.lists(moves(), min_size=1, max_size=5))
def test_the_later_write_wins(writes):
    contents, expected = Provenance(), {}
    for number, move in enumerate(writes):
        contents.erase(move)
        contents.add(Piece(Opaque(str(number)), move))
        expected |= {here: (str(number), there) for here, there in pairs(move)}
    read = contents.read(make_move(0, 0, [(240, 1, 1)]))
    found = [(here, (origin.reason, there)) for origin, move in read for here, there in pairs(move)]
    assert sorted(found) == sorted(expected.items())


def test_a_shortened_cast_route_gives_the_same_values():
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0)) * torch.logspace(-8, 4, 4096)

    def through(chain):
        result = values
        for name in chain:
            result = result.to(dtype_named(name))
        return result

    for length in range(1, 6):
        for chain in itertools.product(CASTABLE, repeat=length):
            route = cast_route(chain)
            assert route is not None or length > 3
            assert route is None or torch.equal(through(route), through(chain)), chain
    assert cast_route(("bfloat16", "float8_e4m3fn")) is None
    assert cast_route(("float32", "bfloat16", "bfloat16")) == ("float32", "bfloat16", "bfloat16")


@st.composite
def requests(draw):
    """What up to three ranks ask of one sender. They draw on a few regions, so they share some."""
    regions = draw(st.lists(st.tuples(moves(), st.sampled_from(CASTABLE)), min_size=1, max_size=4))
    asked = {}
    for rank in range(draw(st.integers(1, 3))):
        asked[rank] = []
        for target, source in enumerate(draw(st.lists(st.integers(0, len(regions) - 1), max_size=4))):
            region, dtype = regions[source]
            dims = draw(st.permutations(region.dims))  # each receiver lays it out in its own way
            strides = row_major(tuple(n for n, _, _ in dims))
            move = make_move(rank, region.here, ((n, at, a) for (n, a, _), at in zip(dims, strides, strict=True)))
            asked[rank].append(Copy(target, source, move, (dtype,) * 3))
    return asked


@given(requests(), st.integers(16 * 12, 2000), st.booleans())
def test_rounds_fit_the_bucket_deliver_every_element_and_read_it_once(asked, bucket, whole_tensors):
    streams = batches_for(asked, whole_tensors)
    fanned_out = [stream.nbytes for stream in streams for _ in stream.uses]
    count = count_rounds(sum(fanned_out), len(fanned_out), bucket)
    read, delivered, sent = [], [], [0] * count
    for stream in streams:
        for number, share in enumerate(cut(stream, count)):
            sent[number] += share.nbytes * len(stream.uses)
            staged = {}
            for copy in fetches(stream.regions, share):
                staged |= {at * copy.wire_itemsize: (copy.source, there) for at, there in pairs(copy.move)}
            assert max(staged, default=-1) < share.nbytes
            read += staged.values()
            for rank, uses in stream.uses.items():
                for copy in scatters(uses, share):
                    size = copy.wire_itemsize
                    delivered += [(rank, copy.target, here, *staged[at * size]) for here, at in pairs(copy.move)]
    wanted = [
        (rank, copy.target, here, copy.source, there)
        for rank, copies in asked.items()
        for copy in copies
        for here, there in pairs(copy.move)
    ]
    assert sorted(delivered) == sorted(wanted)
    assert len(read) == len(set(read))
    assert max(sent, default=0) <= bucket
