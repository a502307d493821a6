"""Turn every rank's pulls into rounds: what this rank fetches and sends, and what its engine rank scatters."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from verl_sglang_fast.layout.directory import Directory, Held, Holders
from verl_sglang_fast.layout.planner import Copy
from verl_sglang_fast.layout.rounds import Stream, Uses, count_rounds, cut, fetches, scatters, streams_for
from verl_sglang_fast.transport.table import (
    SOURCE_OFFSET,
    TARGET_OFFSET,
    Table,
    block_table,
    load_table,
    make_table,
)
from verl_sglang_fast.transport.team import Team

T = TypeVar("T")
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
    sent: list[int]
    received: list[int]


def gather_directory(team: Team, host: str, held: Held) -> Directory:
    """A collective. Of the ranks that hold the same, only the first says what."""
    encoded = msgspec.msgpack.encode(held)
    hosts, digests = zip(*team.gather((host, hashlib.blake2b(encoded).digest())), strict=True)
    alike = defaultdict(list)
    for rank, digest in enumerate(digests):
        alike[digest].append(rank)
    told = team.broadcast_each(encoded if alike[digests[team.rank]][0] == team.rank else b"")
    groups = [Holders(ranks, msgspec.msgpack.decode(told[ranks[0]], type=Held)) for ranks in alike.values()]
    return Directory(groups, hosts)


def local_rounds(copies: list[Copy], bucket_bytes: int) -> list[LocalRound]:
    rounds = []
    for stream in streams_for({0: copies}):
        regions = stream.regions
        for share in cut(stream, count_rounds(stream.nbytes, 1, bucket_bytes)):
            fetch, scatter = make_table(fetches(regions, share)), make_table(scatters(stream.uses[0], share))
            rounds.append(LocalRound(fetch, scatter, share.nbytes))
    return rounds


def exchange_rounds(
    team: Team, pulls: dict[int, list[Copy]], bucket_bytes: int, whole_tensors: bool
) -> list[ExchangeRound]:
    """A collective. Only a sender knows who else wants a region, so it makes the cuts for its receivers too."""
    requests = _trade(team, pulls, list[Copy])
    streams = streams_for(requests, whole_tensors)
    del requests
    count = _agree_on_rounds(team, streams, bucket_bytes)
    if count == 0:
        return []

    # The parcel for each rank, and the inbox, hold the shares of their streams end to end.
    fetched, sent = np.zeros(count, dtype=np.int64), np.zeros((team.size, count), dtype=np.int64)
    fetch, parcels, runs = _Rows(), defaultdict[int, _Rows](_Rows), []
    for stream in streams:
        shares, regions = cut(stream, count), stream.regions
        sizes = np.array([share.nbytes for share in shares])
        fetch.add(*_numbered(fetches(regions, share) for share in shares), TARGET_OFFSET, fetched)
        tables: dict[Uses, tuple[Table, Integers]] = {}  # replicas scatter alike
        for rank, uses in stream.uses.items():
            if uses not in tables:
                tables[uses] = _numbered(scatters(uses, share) for share in shares)
            parcels[rank].add(*tables[uses], SOURCE_OFFSET, sent[rank])
            runs.append((rank, fetched.copy(), sent[rank].copy(), sizes))
            sent[rank] += sizes
        fetched += sizes

    fan_out, outbox_starts = _Rows(), np.cumsum(sent, axis=0) - sent
    for rank, in_inbox, in_parcel, sizes in runs:
        (used,) = sizes.nonzero()
        table = block_table(in_inbox[used], in_parcel[used], sizes[used])
        fan_out.add(table, used, TARGET_OFFSET, outbox_starts[rank])

    scatter, received = _Rows(), np.zeros((team.size, count), dtype=np.int64)
    in_slot = np.zeros(count, dtype=np.int64)
    outgoing = {
        rank: (*(part.tobytes() for part in rows.joined()), sent[rank].tobytes()) for rank, rows in parcels.items()
    }
    for rank, (rows, numbers, nbytes) in _trade(team, outgoing, tuple[bytes, bytes, bytes]).items():
        scatter.add(load_table(rows), np.frombuffer(numbers, dtype=np.int64), SOURCE_OFFSET, in_slot)
        received[rank] = np.frombuffer(nbytes, dtype=np.int64)
        in_slot += received[rank]

    tables_by_round = (rows.by_round(count) for rows in (fetch, fan_out, scatter))
    return list(map(ExchangeRound, *tables_by_round, fetched.tolist(), sent.T.tolist(), received.T.tolist()))


def _agree_on_rounds(team: Team, streams: list[Stream], bucket_bytes: int) -> int:
    """Enough that no rank sends or receives more than a bucket in one."""
    outgoing: dict[int, list[int]] = defaultdict(list)
    for stream in streams:
        nbytes = stream.nbytes
        for rank in stream.uses:
            outgoing[rank].append(nbytes)
    incoming = _trade(team, outgoing, list[int])
    with team.together():
        needed = max(
            count_rounds(sum(map(sum, side.values())), sum(map(len, side.values())), bucket_bytes)
            for side in (outgoing, incoming)
        )
    return team.most(needed)


def _trade(team: Team, outgoing: dict[int, T], kind: Any) -> dict[int, T]:
    """Send each rank its value, if it has one. Returns those that came here, in order of rank."""
    encoded = [msgspec.msgpack.encode(outgoing[rank]) if rank in outgoing else b"" for rank in range(team.size)]
    return {rank: msgspec.msgpack.decode(data, type=kind) for rank, data in enumerate(team.trade(encoded)) if data}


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
