"""Whom a receiver asks for what, and the check that full-size plans are held to."""

import pytest

from verl_sglang_fast.cli.bench.pulls_check import PullsChecker
from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.schedule.planner import find_pulls


def run(name, here, there, count):
    return Piece(Ref(name, ("bfloat16",)), make_move(here, there, [(count, 1, 1)]))


def holding(start, stop):
    return {"w": [run("shard", start, 0, stop - start)]}


WANTED = {"whole": [run("w", 0, 0, 100)], "derived": [run("w", 0, 40, 20)]}
HALVES = [holding(0, 50), holding(50, 100)]


def halves():
    return ShardIndex.of([Holders([rank], held) for rank, held in enumerate(HALVES)], ["a", "a"])


def test_the_same_gpu_then_the_same_host_then_all_holders_evenly():
    index = ShardIndex.of([Holders([0, 2], holding(0, 100))], ["a", "a", "b", "b", "c", "c"])
    assert [list(find_pulls(rank, WANTED, index).copies) for rank in range(6)] == [[0], [0], [2], [2], [0], [2]]


def test_bytes_that_a_rank_keeps_twice_are_received_once():
    pulls = find_pulls(0, WANTED, halves())
    assert pulls.received_bytes == 200
    assert [(local_copy.target, local_copy.source, local_copy.move) for local_copy in pulls.local_copies] == [
        (1, 0, WANTED["derived"][0].move)
    ]


@pytest.mark.parametrize(
    ("shards", "reason"),
    [
        ([(0, 50), (60, 100)], "whole needs 100 elements of w, and the trainer ranks hold 90"),
        ([(0, 50), (40, 90)], "overlap"),
    ],
)
def test_shards_that_do_not_add_up_are_refused(shards, reason):
    groups = [Holders([rank], holding(*shard)) for rank, shard in enumerate(shards)]
    with pytest.raises(NotDirect, match=reason):
        find_pulls(0, WANTED, ShardIndex.of(groups, ["a", "a"]))


def swap_senders(pulls):
    pulls.copies[0], pulls.copies[1] = pulls.copies[1], pulls.copies[0]


def shift_local_copy(pulls):
    pulls.local_copies[0] = pulls.local_copies[0]._replace(move=pulls.local_copies[0].move._replace(there=41))


@pytest.mark.parametrize(
    ("damage", "faults"),
    [
        (swap_senders, ["whole"]),
        (shift_local_copy, ["derived"]),
        (lambda pulls: pulls.copies[1].clear(), ["whole"]),
        (lambda pulls: pulls.copies[1].append(pulls.copies[1][0]), ["whole"]),
    ],
)
def test_the_checker_finds_a_wrong_a_missing_and_a_doubled_copy(damage, faults):
    checker, pulls = PullsChecker(WANTED, [100, 20], HALVES), find_pulls(0, WANTED, halves())
    assert checker.faults(pulls) == []
    damage(pulls)
    assert checker.faults(pulls) == faults
