"""The collectives through which all ranks agree on a schedule."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from verl_sglang_fast.layout.provenance import Piece
from verl_sglang_fast.layout.shard_index import Held, Shard, ShardIndex, shards_of
from verl_sglang_fast.schedule.forwarding import Outline, forwarded_copies, forwarding_groups, share_out
from verl_sglang_fast.schedule.planner import Copy, Need, Planner, Pulls
from verl_sglang_fast.schedule.rounds import batches_for
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.direct.round_tables import (
    ExchangeRound,
    Parcel,
    batch_sizes,
    cut_sends,
    join_rounds,
    rounds_needed,
)
from verl_sglang_fast.transport.rank_group import RankGroup

T = TypeVar("T")
Shards = dict[str, list[Shard]]


def plan_pulls(
    group: RankGroup,
    topology: Topology,
    held: Held,
    wanted: dict[str, list[Piece]],
    quantized: Collection[str],
    round_bytes: int,
) -> Pulls:
    """Where this rank's engine gets each of its bytes."""
    with group.raise_on_all_ranks():
        planner = Planner(wanted)
    outlines = group.all_gather(outline(held, wanted, planner, round_bytes))
    peers = forwarding_groups(topology, outlines).get(group.rank, [group.rank])
    shares = dict(zip(peers, share_out(planner.needs, len(peers), quantized), strict=True))
    own = shares.pop(group.rank)
    planner.pulls.forwarded = {peer: forwarded_copies(share) for peer, share in shares.items() if share}
    _pull(group, topology, held, [each.held for each in outlines], planner, own)
    return planner.pulls


def plan_gather(group: RankGroup, topology: Topology, held: Held, wanted: dict[str, list[Piece]]) -> Pulls:
    """Where this rank gets what it wants for itself. Nothing is forwarded."""
    with group.raise_on_all_ranks():
        planner = Planner(wanted)
    _pull(group, topology, held, group.all_gather(_digest(held)), planner, planner.needs)
    return planner.pulls


def _pull(
    group: RankGroup, topology: Topology, held: Held, digests: list[bytes], planner: Planner, needs: list[Need]
) -> None:
    """`digests` are those of each rank's `held`."""
    alike = defaultdict(list)
    for rank in topology.trainer_ranks:
        alike[digests[rank]].append(rank)
    holders = list(alike.values())
    # Of the trainer ranks that hold the same, only the first says what.
    told = (shards_of(number, held) for number, ranks in enumerate(holders) if ranks[0] == group.rank)
    shards = _look_up(group, next(told, ()), dict.fromkeys(need.exported.tensor for need in needs))
    with group.raise_on_all_ranks():
        planner.pull(group.rank, needs, ShardIndex(shards, holders, topology.hosts))


def outline(held: Held, wanted: dict[str, list[Piece]], planner: Planner, round_bytes: int) -> Outline:
    wanted_bytes = sum(need.nbytes for need in planner.needs)
    return Outline(_digest(held), sum(map(len, held.values())), _digest(wanted), wanted_bytes, round_bytes)


def home_of(name: str, ranks: int) -> int:
    """The rank that collects all shards of an exported tensor. No rank could hold those of every tensor."""
    return zlib.crc32(name.encode()) % ranks


def _look_up(group: RankGroup, told: Iterable[tuple[str, Shard]], names: Iterable[str]) -> Shards:
    """Tell each tensor's home of its shards here, and ask the homes for all shards of `names`."""
    telling: dict[int, Shards] = defaultdict(dict)
    for name, shard in told:
        telling[home_of(name, group.size)].setdefault(name, []).append(shard)
    at_home: dict[str, list[msgspec.Raw]] = defaultdict(list)  # it passes them on unread
    for some in tell_each(group, telling, dict[str, list[msgspec.Raw]]).values():
        for name, shards in some.items():
            at_home[name] += shards

    asking = defaultdict(list)
    for name in names:
        asking[home_of(name, group.size)].append(name)
    asked = tell_each(group, asking, list[str])
    answers = {rank: {name: at_home[name] for name in some} for rank, some in asked.items()}
    return {name: shards for some in tell_each(group, answers, Shards).values() for name, shards in some.items()}


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=16).digest()


def exchange_rounds(
    group: RankGroup, pulls: dict[int, list[Copy]], bucket_bytes: int, whole_tensors: bool
) -> list[ExchangeRound]:
    """`pulls` are this rank's, by trainer rank."""
    batches = batches_for(tell_each(group, pulls, list[Copy]), whole_tensors)
    outgoing = batch_sizes(batches)
    incoming = tell_each(group, outgoing, list[int])
    with group.raise_on_all_ranks() as rounds:
        rounds.value = max(rounds_needed(outgoing, bucket_bytes), rounds_needed(incoming, bucket_bytes))
    count = rounds.value
    if count == 0:
        return []
    sends = cut_sends(batches, count)
    return join_rounds(sends, tell_each(group, sends.parcels, Parcel))


def tell_each(group: RankGroup, outgoing: Mapping[int, object], kind: type[T]) -> dict[int, T]:
    """Send each rank its value, if it has one. Returns those that came here, by rank."""
    encoded = [b""] * group.size
    for rank, value in outgoing.items():
        encoded[rank] = msgspec.msgpack.encode(value)
    incoming = group.all_to_all(encoded)
    return {rank: msgspec.msgpack.decode(data, type=kind) for rank, data in enumerate(incoming) if data}
