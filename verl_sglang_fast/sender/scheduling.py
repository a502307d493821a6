"""The collectives through which all ranks agree on a schedule."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from typing import TypeVar

import msgspec

from verl_sglang_fast.layout.planner import Copy
from verl_sglang_fast.layout.rounds import batches_for
from verl_sglang_fast.layout.shard_index import Held, Holders, ShardIndex
from verl_sglang_fast.layout.topology import Topology
from verl_sglang_fast.sender.schedule import ExchangeRound, Parcel, batch_sizes, cut_sends, join_rounds, rounds_needed
from verl_sglang_fast.transport.rank_group import RankGroup

T = TypeVar("T")


def gather_shard_index(group: RankGroup, topology: Topology, held: Held) -> ShardIndex:
    """Of the senders that hold the same, only the first says what."""
    encoded = msgspec.msgpack.encode(held)
    digests = group.all_gather(hashlib.blake2b(encoded).digest())
    alike = defaultdict(list)
    for rank in topology.senders:
        alike[digests[rank]].append(rank)
    speakers = {ranks[0] for ranks in alike.values()}
    told = group.broadcast_each(encoded if group.rank in speakers else b"")
    holders = [Holders(ranks, msgspec.msgpack.decode(told[ranks[0]], type=Held)) for ranks in alike.values()]
    return ShardIndex(holders, topology.hosts)


def exchange_rounds(
    group: RankGroup, pulls: dict[int, list[Copy]], bucket_bytes: int, whole_tensors: bool
) -> list[ExchangeRound]:
    """`pulls` are this rank's, by sender."""
    batches = batches_for(_all_to_all(group, pulls, list[Copy]), whole_tensors)
    outgoing = batch_sizes(batches)
    incoming = _all_to_all(group, outgoing, list[int])
    with group.raise_on_all_ranks():
        needed = max(rounds_needed(outgoing, bucket_bytes), rounds_needed(incoming, bucket_bytes))
    count = group.all_reduce_max(needed)
    if count == 0:
        return []
    sends = cut_sends(batches, count, group.size)
    return join_rounds(sends, _all_to_all(group, sends.parcels, Parcel))


def _all_to_all(group: RankGroup, outgoing: dict[int, T], kind: type[T]) -> dict[int, T]:
    """Send each rank its value, if it has one. Returns those that came here, by rank."""
    encoded = [b""] * group.size
    for rank, value in outgoing.items():
        encoded[rank] = msgspec.msgpack.encode(value)
    incoming = group.all_to_all(encoded)
    return {rank: msgspec.msgpack.decode(data, type=kind) for rank, data in enumerate(incoming) if data}
