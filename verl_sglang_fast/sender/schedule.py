"""Turn every rank's pulls into rounds: what this rank packs, and what its engine rank scatters."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec
import numpy as np

from verl_sglang_fast.layout.planner import Copy
from verl_sglang_fast.layout.rounds import count_rounds, cut, stream_bytes
from verl_sglang_fast.transport.table import SOURCE_OFFSET, TARGET_OFFSET, Table, load_table, make_table
from verl_sglang_fast.transport.team import Team


@dataclass
class Round:
    pack: Table
    scatter: Table
    sent: list[int]
    """Bytes for each rank. Empty for a round that is packed straight into the ring."""
    received: list[int]


def local_rounds(copies: list[Copy], bucket_bytes: int) -> list[Round]:
    """For bytes that are on the engine's GPU already, in memory that it cannot open."""
    parcels = cut(copies, count_rounds(stream_bytes(copies), 1, bucket_bytes))
    return [Round(make_table(parcel.pack), make_table(parcel.scatter), [], [parcel.nbytes]) for parcel in parcels]


def exchange_rounds(team: Team, remote: dict[int, list[Copy]], bucket_bytes: int) -> list[Round]:
    """A collective. Each receiver cuts its own streams, and tells each sender only what to pack for it."""
    streams = [remote.get(rank, []) for rank in range(team.size)]
    incoming = [stream_bytes(copies) for copies in streams]
    outgoing = [int(size) for size in team.trade([b"%d" % size for size in incoming])]
    count = count_rounds(team.most(max(sum(incoming), sum(outgoing))), team.size, bucket_bytes)

    scatters, requests = [], []
    for copies in streams:
        parcels = cut(copies, count)
        scatters.append([(parcel.nbytes, make_table(parcel.scatter)) for parcel in parcels])
        requests.append(msgspec.msgpack.encode([(p.nbytes, make_table(p.pack).tobytes()) for p in parcels]))
    packs = [
        [(nbytes, load_table(data)) for nbytes, data in msgspec.msgpack.decode(request, type=list[tuple[int, bytes]])]
        for request in team.trade(requests)
    ]

    rounds = []
    for number in range(count):
        pack, sent = _end_to_end([parts[number] for parts in packs], TARGET_OFFSET)
        scatter, received = _end_to_end([parts[number] for parts in scatters], SOURCE_OFFSET)
        rounds.append(Round(pack, scatter, sent, received))
    return rounds


def _end_to_end(parts: list[tuple[int, Table]], staging_column: int) -> tuple[Table, list[int]]:
    """Lay the ranks' parcels one after another, as `all_to_all_single` does."""
    start = 0
    for nbytes, table in parts:
        table[:, staging_column] += start
        start += nbytes
    return np.concatenate([table for _, table in parts]), [nbytes for nbytes, _ in parts]
