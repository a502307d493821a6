"""How replicas share the work, and what one rank's planning costs in a large cluster."""

from collections import Counter

import pytest
from harness.strategies import moves, pairs
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.cli.bench import lone_rank
from verl_sglang_fast.layout.blocks import scale_name
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Shard
from verl_sglang_fast.schedule.forwarding import Outline, forwarded_copies, forwarding_groups, share_out
from verl_sglang_fast.schedule.planner import Need
from verl_sglang_fast.schedule.topology import Topology


def need(target, name, here, count, dtype="bfloat16"):
    return Need(target, Ref(name, (dtype,)), make_move(here, 0, [(count, 1, 1)]))


def elements(needs):
    return sorted((each.target, each.exported.tensor, *pair) for each in needs for pair in pairs(each.move))


@given(st.lists(st.tuples(moves(), st.sampled_from(["bfloat16", "float32"])), max_size=6), st.integers(1, 5))
def test_each_element_is_in_one_share_and_is_forwarded_to_its_own_place(drawn, count):
    needs = [Need(number, Ref(f"w{number}", (dtype,)), move) for number, (move, dtype) in enumerate(drawn)]
    shares = share_out(needs, count, ())
    assert elements(each for share in shares for each in share) == elements(needs)
    for share in shares:
        copied = [(copy.target, copy.source, *pair) for copy in forwarded_copies(share) for pair in pairs(copy.move)]
        assert sorted(copied) == sorted((target, target, here, here) for target, _, here, _ in elements(share))


@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=20), st.integers(2, 16))
def test_shares_are_even(sizes, count):
    shares = share_out([need(number, "w", 0, size) for number, size in enumerate(sizes)], count, ())
    assert max(sum(each.nbytes for each in share) for share in shares) <= 2 * sum(sizes) / count + 257


def test_experts_that_lie_end_to_end_are_forwarded_in_one_copy():
    (copy,) = forwarded_copies([need(0, f"expert{number}", 100 * number, 100) for number in range(64)])
    assert copy.move == make_move(0, 0, [(6400, 1, 1)])


def test_codes_and_their_scales_stay_whole_in_one_share():
    names = [f"w{number}" for number in range(8)]
    needs = [need(0, name, 4096 * number, 4096, "float8_e4m3fn") for number, name in enumerate(names)]
    needs += [need(1, scale_name(name), number, 1, "float32") for number, name in enumerate(names)]
    for share in share_out(needs, 3, names):
        held = [each.exported.tensor for each in share]
        assert 4 <= len(held) <= 6 and set(share) <= set(needs)
        assert held[len(held) // 2 :] == list(map(scale_name, held[: len(held) // 2]))


@pytest.mark.parametrize(
    ("trainer_ranks", "rollout_ranks", "apart", "sizes"),
    [(256, 256, False, {1: 256}), (256, 128, True, {1: 128}), (32, 256, True, {16: 256}), (8, 560, True, {35: 560})],
)
def test_replicas_forward_only_where_the_trainers_links_would_be_the_limit(trainer_ranks, rollout_ranks, apart, sizes):
    ranks = range(trainer_ranks * apart + rollout_ranks)
    topology = Topology(["host"] * len(ranks), range(trainer_ranks), ranks[-rollout_ranks:])
    outlines = [Outline(b"%d" % rank, 200, b"%d" % (rank % 16), 80 << 30, 320 << 20) for rank in ranks]
    groups = forwarding_groups(topology, outlines)
    assert Counter(map(len, groups.values())) == sizes
    assert all(rank in group and len({peer % 16 for peer in group}) == 1 for rank, group in groups.items())


def test_what_a_rank_hears_while_planning_does_not_grow_with_a_sharded_trainer():
    """Under FSDP2 each rank holds rows of every tensor, and an engine that splits by columns needs some of each."""
    rows, columns, names = 1024, 64, [f"w{number}" for number in range(1200)]
    half = make_move(0, 0, [(rows, columns // 2, columns), (columns // 2, 1, 1)])
    wanted = [{name: [Piece(Ref(name, ("bfloat16",)), half._replace(there=at))] for name in names} for at in (0, 32)]

    def heard(ranks):
        each = rows * columns // ranks
        pieces = [Piece(Ref("own", ("bfloat16",)), make_move(n * each, 0, [(each, 1, 1)])) for n in range(ranks)]
        shards = [Shard(rank, 0, piece) for rank, piece in enumerate(pieces)]
        cluster = lone_rank.Cluster(
            [[rank] for rank in range(ranks)], [len(names)] * ranks, lambda _: shards, names, wanted
        )
        script = lone_rank.write_script(cluster, 0, dict.fromkeys(names, pieces[:1]), 16 << 20)
        assert lone_rank.play(script)
        return sum(len(message) for reply in script.replies for message in (reply.messages or {}).values())

    assert heard(512) < heard(64)
