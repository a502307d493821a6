"""Cut the rounds of a whole sync into strips, and number those on both sides. Nothing here communicates.

A sender numbers its strips in the order in which it fetches them. A rollout rank numbers them by their sender, and
then in the order in which that one would send them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import lcm

import numpy as np
from numpy.typing import NDArray

from verl_sglang_fast.kernels.delta_format import STRIP_BYTES
from verl_sglang_fast.kernels.table import (
    SOURCE,
    SOURCE_OFFSET,
    TARGET_OFFSET,
    Table,
    make_table,
    source_bytes,
    span_bytes,
)
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound

Integers = NDArray[np.int64]

_ROUND, _NBYTES = range(2)
"""The columns of what a sender tells a rollout rank of its portions."""


@dataclass(frozen=True)
class SentStrips:
    by_round: list[Integers]
    """Each strip's offset in the inbox, and its bytes."""
    bounds: Integers
    """Each portion's first strip, and the number of all strips."""
    ranks: Integers
    portions: Integers
    """Each of `ranks` gets the portion that stands in its place here. They are in order of rank."""
    told: dict[int, Integers]
    """For each rollout rank, the round and the bytes of each of its portions."""


@dataclass(frozen=True)
class ReceivedStrips:
    senders: Integers
    bounds: Integers
    """Each sender's first strip, and the number of all strips."""
    rows: Table
    """The rounds' scatters, from all strips end to end."""
    rounds: Integers
    """Of each row."""


def sent_strips(rounds: Sequence[ExchangeRound]) -> SentStrips:
    runs = [np.zeros((0, 4), dtype=np.int64)]
    for number, step in enumerate(rounds):
        table = step.fan_out[np.argsort(step.fan_out[:, TARGET_OFFSET])]
        by_rank = np.argsort(step.sent.ranks)
        ends = np.cumsum(step.sent.nbytes[by_rank])
        ranks = step.sent.ranks[by_rank][np.searchsorted(ends, table[:, TARGET_OFFSET], side="right")]
        runs.append(np.column_stack([ranks, np.full_like(ranks, number), source_bytes(table), table[:, SOURCE_OFFSET]]))
    every = np.concatenate(runs)
    ranks, numbers, sizes, offsets = every[np.argsort(every[:, 0], kind="stable")].T
    distinct, portions = np.unique(np.column_stack([numbers, offsets, sizes]), axis=0, return_inverse=True)

    by_round = [[np.zeros((0, 2), dtype=np.int64)] for _ in rounds]
    for number, offset, nbytes in distinct.tolist():
        starts = np.arange(0, nbytes, STRIP_BYTES)
        by_round[number].append(np.column_stack([offset + starts, np.minimum(STRIP_BYTES, nbytes - starts)]))
    told = {rank: np.column_stack([numbers, sizes])[ranks == rank] for rank in np.unique(ranks).tolist()}
    bounds = bounds_of(_strips_in(distinct[:, 2]))
    return SentStrips(list(map(np.concatenate, by_round)), bounds, ranks, portions.ravel(), told)


def received_strips(rounds: Sequence[ExchangeRound], told: Mapping[int, Integers]) -> ReceivedStrips:
    """`told` is by sender."""
    senders = sorted(told)
    portions = np.concatenate([np.zeros((0, 2), dtype=np.int64), *(told[sender] for sender in senders)])
    firsts = bounds_of(_strips_in(portions[:, _NBYTES]))
    tables = [make_table([])]
    for number, step in enumerate(rounds):
        (in_round,) = (portions[:, _ROUND] == number).nonzero()
        in_slot = bounds_of(portions[in_round, _NBYTES])  # a slot has them in order of rank too
        table = step.scatter.copy()
        portion = np.searchsorted(in_slot, table[:, SOURCE_OFFSET], side="right") - 1
        table[:, SOURCE_OFFSET] += firsts[in_round[portion]] * STRIP_BYTES - in_slot[portion]
        tables.append(table)
    bounds = firsts[bounds_of([len(told[sender]) for sender in senders])]
    numbers = np.repeat(np.arange(len(rounds)), [len(step.scatter) for step in rounds])
    return ReceivedStrips(np.array(senders, dtype=np.int64), bounds, np.concatenate(tables), numbers)


def multipliers(rows: Table) -> tuple[Integers, int]:
    """How often each row must count in the checksums, so that all bytes count equally often, and how often that is.

    An engine may write the same bytes into several tensors, as into a tied embedding and its head.
    """
    order = np.argsort(rows[:, SOURCE_OFFSET], kind="stable")
    starts = rows[order, SOURCE_OFFSET]
    ends = np.maximum.accumulate(starts + span_bytes(rows, SOURCE)[order])
    is_first = starts >= np.append(0, ends)[:-1]
    (firsts,) = is_first.nonzero()
    # Rows that overlap cover their common span a whole number of times.
    spans = np.maximum.reduceat(ends, firsts) - starts[firsts]
    uses = np.add.reduceat(source_bytes(rows)[order], firsts) // spans
    times = lcm(*np.unique(uses).tolist())
    found = np.empty(len(rows), dtype=np.int64)
    found[order] = times // uses[np.cumsum(is_first) - 1]
    return found, times


def bounds_of(sizes: Integers | Sequence[int]) -> Integers:
    """Where each starts if they lie end to end, and where the last one ends."""
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def _strips_in(nbytes: Integers) -> Integers:
    return -(-nbytes // STRIP_BYTES)
