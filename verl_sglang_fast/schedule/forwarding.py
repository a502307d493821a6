"""Let replicas share the work: each takes a part of its weights from the trainer, and the rest from the others.

The trainer's links then carry each byte once for a group of replicas, and each rank plans only its own part.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from math import isqrt
from typing import NamedTuple

from verl_sglang_fast.layout.blocks import scale_name
from verl_sglang_fast.layout.moves import make_move, take
from verl_sglang_fast.schedule.planner import Copy, Need
from verl_sglang_fast.schedule.topology import Topology

_MOST_PIECES = 150_000
"""Of shards, or of table rows. A rank plans that many in about ten seconds."""
_SHARDS_PER_RANK = 100_000
_USUAL_GROUP = 16
_MOST_FORWARDED_ROWS = 500_000
"""Each peer adds a row to each round's table."""
_CUT_ELEMENTS = 128
"""Shares end at a multiple of this, so that the copy kernel can still move whole words."""


class Outline(NamedTuple):
    """What one rank tells all others before they plan. Equal digests mean equal contents."""

    held: bytes
    shards: int
    wanted: bytes
    wanted_bytes: int
    round_bytes: int


def forwarding_groups(topology: Topology, outlines: Sequence[Outline]) -> dict[int, list[int]]:
    """For each rollout rank, those with which it shares the work, itself included. They all want the same."""
    alike = defaultdict(list)
    for rank in topology.rollout_ranks:
        alike[outlines[rank].wanted].append(rank)
    size = _group_size(topology, outlines)
    groups = {}
    for ranks in alike.values():
        count = max(1, len(ranks) // size)
        for number in range(count):
            group = ranks[number * len(ranks) // count : (number + 1) * len(ranks) // count]
            groups.update(dict.fromkeys(group, group))
    return groups


def _group_size(topology: Topology, outlines: Sequence[Outline]) -> int:
    """1 unless the trainer's links or the cost of planning call for more, since forwarding is a second pass."""
    holdings = {outlines[rank].held: outlines[rank].shards for rank in topology.trainer_ranks}
    shards = sum(holdings.values())
    rounds = 1 + max(each.wanted_bytes for each in outlines) // min(each.round_bytes for each in outlines)
    # In groups of this size, a trainer rank that has an even share sends half of what a rollout rank gets.
    for_links = -(-2 * len(topology.rollout_ranks) // len(topology.trainer_ranks)) if topology.apart else 1
    if for_links == 1 and max(shards, rounds * len(holdings)) <= _MOST_PIECES:
        return 1
    wished = max(for_links, isqrt(len(holdings)), shards // _SHARDS_PER_RANK)
    return max(_USUAL_GROUP, min(wished, _MOST_FORWARDED_ROWS // rounds))


def share_out(needs: list[Need], count: int, quantized: Collection[str]) -> list[list[Need]]:
    """Cut the needs, in their order, into shares of about equal bytes.

    A quantized tensor stays whole, in one share with its scales: a trainer rank finds those only as it makes the codes.
    """
    if count == 1:
        return [needs]
    codes_of = {name: codes for codes in quantized for name in (codes, scale_name(codes))}
    together = Counter[str]()
    for need in needs:
        if need.exported.tensor in codes_of:
            together[codes_of[need.exported.tensor]] += need.nbytes
    each = sum(need.nbytes for need in needs) // count + 1
    shares: list[list[Need]] = [[] for _ in range(count)]
    owners: dict[str, int] = {}
    position = 0
    for need in needs:
        codes = codes_of.get(need.exported.tensor)
        if codes is not None:
            if codes not in owners:
                owners[codes] = (position + together[codes] // 2) // each
                position += together[codes]
            shares[owners[codes]].append(need)
            continue
        start = 0
        numel = need.move.numel
        itemsize = need.itemsize
        while start < numel:
            owner = position // each
            fitting = -(-((owner + 1) * each - position) // (itemsize * _CUT_ELEMENTS)) * _CUT_ELEMENTS
            stop = min(numel, start + fitting)
            shares[owner] += (need._replace(move=part) for part in take(need.move, start, stop))
            position += (stop - start) * itemsize
            start = stop
    return shares


def forwarded_copies(share: list[Need]) -> list[Copy]:
    """From the tensors of the peer that has this share into the same places here. Adjacent runs become one copy."""
    copies: list[Copy] = []
    for need in share:
        move = make_move(need.move.here, need.move.here, ((n, a, a) for n, a, _ in need.move.dims))
        copy = Copy(need.target, need.target, move, (need.dtype, need.dtype, need.dtype))
        if copies and _continues(copies[-1], copy):
            start = copies.pop().move.here
            copy = copy._replace(move=make_move(start, start, [(move.end - start, 1, 1)]))
        copies.append(copy)
    return copies


def _continues(first: Copy, second: Copy) -> bool:
    if (first.target, first.dtypes, first.move.end) != (second.target, second.dtypes, second.move.here):
        return False
    return second.move.end - first.move.here == first.move.numel + second.move.numel
