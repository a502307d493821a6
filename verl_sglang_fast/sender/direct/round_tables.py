"""Turn requests into rounds: what one rank fetches and sends, and what its engine rank scatters.

Nothing here communicates. `scheduling` carries the messages between these steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from verl_sglang_fast.kernels.table import (
    SOURCE_OFFSET,
    TARGET_OFFSET,
    Table,
    block_table,
    load_table,
    make_table,
)
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.schedule.rounds import Batch, Uses, batches_for, count_rounds, cut, fetches, scatters
from verl_sglang_fast.transport.exchange_group import Splits

Integers = NDArray[np.int64]


@dataclass
class LocalRound:
    """For bytes that the engine's own trainer rank holds, in memory that the engine cannot read."""

    fetch: Table
    """From the trainer's tensors into a ring slot."""
    scatter: Table
    nbytes: int


@dataclass
class ExchangeRound:
    fetch: Table
    """From the trainer's tensors into the inbox, each byte once however many ranks want it."""
    fan_out: Table
    """From the inbox into the outbox, which has one run of bytes for each rank."""
    scatter: Table
    """From the ring slot that received all ranks' runs into the engine's tensors."""
    fetched: int
    sent: Splits
    received: Splits


class Parcel(msgspec.Struct, array_like=True):
    """A trainer rank's word to one rollout rank on how to scatter what it will get. The fields are arrays, as bytes."""

    rows: bytes
    round_of_row: bytes
    bytes_in_round: bytes


@dataclass
class Sends:
    """The sending half of one rank's rounds."""

    fetch: list[Table]
    fan_out: list[Table]
    fetched: Integers
    sent: list[Splits]
    parcels: dict[int, Parcel]


def local_rounds(copies: list[Copy], bucket_bytes: int) -> list[LocalRound]:
    rounds = []
    for batch in batches_for({0: copies}):
        regions = batch.regions
        for portion in cut(batch, count_rounds(batch.nbytes, 1, bucket_bytes)):
            fetch = make_table(fetches(regions, portion))
            scatter = make_table(scatters(batch.uses[0], portion))
            rounds.append(LocalRound(fetch, scatter, portion.nbytes))
    return rounds


def batch_sizes(batches: list[Batch]) -> dict[int, list[int]]:
    """For each rollout rank, the bytes of each batch that it gets."""
    sizes = defaultdict(list)
    for batch in batches:
        nbytes = batch.nbytes
        for rank in batch.uses:
            sizes[rank].append(nbytes)
    return sizes


def rounds_needed(sizes: dict[int, list[int]], bucket_bytes: int) -> int:
    """To send or receive batches of these sizes, with at most a bucket in each round."""
    every = [nbytes for some in sizes.values() for nbytes in some]
    return count_rounds(sum(every), len(every), bucket_bytes)


def cut_sends(batches: list[Batch], count: int) -> Sends:
    """Only a trainer rank knows who else wants a region, so it makes the cuts for its rollout ranks too."""
    # The parcel for each rank, and the inbox, hold the portions of their batches end to end.
    fetched = np.zeros(count, dtype=np.int64)
    sent = defaultdict[int, Integers](lambda: np.zeros(count, dtype=np.int64))
    fetch = _Rows()
    parcels = defaultdict[int, _Rows](_Rows)
    runs = []
    for batch in batches:
        portions = cut(batch, count)
        regions = batch.regions
        sizes = np.array([portion.nbytes for portion in portions])
        in_inbox = fetched.copy()
        fetch.add(*_numbered(fetches(regions, portion) for portion in portions), TARGET_OFFSET, fetched)
        tables: dict[Uses, tuple[Table, Integers]] = {}  # replicas scatter alike
        for rank, uses in batch.uses.items():
            if uses not in tables:
                tables[uses] = _numbered(scatters(uses, portion) for portion in portions)
            parcels[rank].add(*tables[uses], SOURCE_OFFSET, sent[rank])
            runs.append((rank, in_inbox, sent[rank].copy(), sizes))
            sent[rank] += sizes
        fetched += sizes

    fan_out = _Rows()
    outbox_starts = {}
    in_outbox = np.zeros(count, dtype=np.int64)
    for rank in sorted(sent):
        outbox_starts[rank] = in_outbox
        in_outbox = in_outbox + sent[rank]
    for rank, in_inbox, in_parcel, sizes in runs:
        (used,) = sizes.nonzero()
        table = block_table(in_inbox[used], in_parcel[used], sizes[used])
        fan_out.add(table, used, TARGET_OFFSET, outbox_starts[rank])

    told = {}
    for rank, rows in parcels.items():
        table, numbers = rows.joined()
        told[rank] = Parcel(table.tobytes(), numbers.tobytes(), sent[rank].tobytes())
    return Sends(fetch.by_round(count), fan_out.by_round(count), fetched, _splits(sent, count), told)


def join_rounds(sends: Sends, parcels: dict[int, Parcel]) -> list[ExchangeRound]:
    """One rank's rounds, from what it sends and from its trainer ranks' parcels."""
    count = len(sends.fetched)
    scatter = _Rows()
    received = {}
    in_slot = np.zeros(count, dtype=np.int64)
    for rank, parcel in sorted(parcels.items()):  # the all-to-all lays them out in order of rank
        numbers = np.frombuffer(parcel.round_of_row, dtype=np.int64)
        scatter.add(load_table(parcel.rows), numbers, SOURCE_OFFSET, in_slot)
        received[rank] = np.frombuffer(parcel.bytes_in_round, dtype=np.int64)
        in_slot += received[rank]
    tables = sends.fetch, sends.fan_out, scatter.by_round(count)
    return list(map(ExchangeRound, *tables, sends.fetched.tolist(), sends.sent, _splits(received, count)))


def _splits(by_rank: dict[int, Integers], count: int) -> list[Splits]:
    """For each round, from each rank's bytes in all rounds."""
    ranks = np.array(list(by_rank), dtype=np.int64)
    return [Splits(ranks, nbytes) for nbytes in np.array(list(by_rank.values()), dtype=np.int64).reshape(-1, count).T]


def _numbered(rounds: Iterable[Iterable[Copy]]) -> tuple[Table, Integers]:
    """One table for all rounds, and the round of each row."""
    tables = [make_table(copies) for copies in rounds]
    return np.concatenate(tables), np.repeat(np.arange(len(tables)), [len(table) for table in tables])


class _Rows:
    """Table rows, each of which belongs to a round."""

    def __init__(self) -> None:
        self._tables = [make_table([])]
        self._rounds: list[Integers] = [np.zeros(0, dtype=np.int64)]

    def add(self, table: Table, rounds: Integers, column: int, shifts: Integers) -> None:
        """`shifts` has, for each round, what to add to that offset column."""
        table = table.copy()
        table[:, column] += shifts[rounds]
        self._tables.append(table)
        self._rounds.append(rounds)

    def joined(self) -> tuple[Table, Integers]:
        return np.concatenate(self._tables), np.concatenate(self._rounds)

    def by_round(self, count: int) -> list[Table]:
        table, rounds = self.joined()
        order = np.argsort(rounds, kind="stable")
        return np.split(table[order], np.searchsorted(rounds[order], np.arange(1, count)))
