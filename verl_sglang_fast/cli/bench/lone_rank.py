"""One rank's real planning in a cluster that is not there. What the other ranks would say to it is worked out first."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from verl_sglang_fast.layout.moves import join, make_move
from verl_sglang_fast.layout.shard_index import Held, Shard, ShardIndex
from verl_sglang_fast.schedule.forwarding import Outline, forwarded_copies, forwarding_groups, share_out
from verl_sglang_fast.schedule.planner import Need, Planner, Pulls
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.direct.collectives import home_of, plan_pulls
from verl_sglang_fast.sender.direct.exchange import round_bytes
from verl_sglang_fast.sender.direct.forwarding import Forwarding
from verl_sglang_fast.sender.direct.rounds import PlainReader, Rounds
from verl_sglang_fast.transport.rank_group import RankGroup

GPUS_PER_HOST = 8
encode = msgspec.msgpack.encode
decode = msgspec.msgpack.decode


class Reply(NamedTuple):
    """To one all-to-all."""

    messages: dict[int, bytes] | None = None
    """By rank. None gives back what was sent, since a rank receives about as much as it sends."""
    vote: int = 0
    """That of the other ranks, until the next all-to-all."""


@dataclass(frozen=True)
class Cluster:
    """Every rank holds shards of the trainer, and feeds an engine rank."""

    holders: list[list[int]]
    """The sets of ranks that hold the same, in the order of their first ranks."""
    shard_counts: list[int]
    """Of each set."""
    shards: Callable[[str], list[Shard]]
    names: list[str]
    """Of the exported tensors."""
    wanted: list[Held]
    """By the rank's place in its replica."""


@dataclass(frozen=True)
class Script:
    rank: int
    ranks: int
    held: bytes
    wanted: bytes
    bucket_bytes: int
    replies: list[Reply]


def hosts_of(ranks: int) -> list[str]:
    return [str(rank // GPUS_PER_HOST) for rank in range(ranks)]


def write_script(cluster: Cluster, rank: int, held: Held, bucket_bytes: int) -> Script:
    """For an offloaded rank that is the first of its set."""
    ranks = sum(map(len, cluster.holders))
    size = len(cluster.wanted)
    most = round_bytes(bucket_bytes, offloads=True)
    topology = Topology(hosts_of(ranks), range(ranks), range(ranks))
    planners = list(map(Planner, cluster.wanted))
    wanted_bytes = [sum(need.nbytes for need in planner.needs) for planner in planners]
    set_of = {member: number for number, members in enumerate(cluster.holders) for member in members}
    outlines = [
        Outline(b"%d" % set_of[n], cluster.shard_counts[set_of[n]], b"%d" % (n % size), wanted_bytes[n % size], most)
        for n in range(ranks)
    ]
    groups = forwarding_groups(topology, outlines)
    cut = cache(lambda place, count: share_out(planners[place].needs, count, ()))
    kind_of = {n: (n % size, len(groups[n]), groups[n].index(n)) for n in range(ranks)}
    shares = {kind: cut(*kind[:2])[kind[2]] for kind in set(kind_of.values())}

    at_home = {name for name in cluster.names if home_of(name, ranks) == rank}
    published: dict[int, dict[str, list[Shard]]] = defaultdict(dict)
    for name in at_home:
        for shard in cluster.shards(name):
            published[cluster.holders[shard.holders][0]].setdefault(name, []).append(shard)
    asking = {kind: sorted(at_home.intersection(_names(share))) for kind, share in shares.items()}
    answers: dict[int, dict[str, list[Shard]]] = defaultdict(dict)
    for name in _names(shares[kind_of[rank]]):
        answers[home_of(name, ranks)][name] = cluster.shards(name)

    starts = {name: {piece.move.here for piece in pieces} for name, pieces in held.items()}
    same = {name: [each for each in cluster.shards(name) if each.piece.move.here in starts[name]] for name in held}
    index = ShardIndex(same, cluster.holders, topology.hosts)
    requests = {}
    within = {kind: list(_within(share, held)) for kind, share in shares.items()}
    for receiver, kind in kind_of.items():
        planner = planners[kind[0]]
        planner.pulls = Pulls()
        planner.pull(receiver, within[kind], index)
        requests[receiver] = planner.pulls.copies.get(rank)
    passed_on = forwarded_copies(shares[kind_of[rank]])

    replies = [
        Reply(dict(enumerate(map(pickle.dumps, outlines)))),
        _saying(published),
        _saying({n: asking[kind] for n, kind in kind_of.items()}),
        _saying(answers),
        _saying(requests),
        Reply(vote=-(-max(wanted_bytes) // (len(groups[rank]) * most))),
        Reply(),
        _saying({peer: passed_on for peer in groups[rank] if peer != rank}),
        Reply(),
        Reply(),
    ]
    return Script(rank, ranks, encode(held), encode(cluster.wanted[rank % size]), bucket_bytes, replies)


def play(script: Script) -> list[bytes]:
    """Plan and cut the rounds as `CopySchedule` does. Returns the tables for the engine."""
    group = scripted_group(script.rank, script.ranks, script.replies)
    everyone = range(script.ranks)
    cpu = torch.device("cpu")
    topology = Topology(hosts_of(script.ranks), everyone, everyone)
    most = round_bytes(script.bucket_bytes, True)
    pulls = plan_pulls(group, topology, decode(script.held, type=Held), decode(script.wanted, type=Held), (), most)
    rounds = Rounds(group, pulls.copies, PlainReader(), True, script.bucket_bytes, cpu)
    forwarding = Forwarding(group, pulls.forwarded, most, cpu)
    tables = [*rounds.scatters, *(table for step in forwarding.rounds for table in (step.fetch, step.scatter))]
    return [table.tobytes() for table in tables]


def scripted_group(rank: int, size: int, replies: list[Reply]) -> RankGroup:
    return RankGroup(60, _ScriptedWorld(rank, size, replies))


def _saying(values: dict[int, Any]) -> Reply:
    return Reply({rank: encode(value) for rank, value in values.items() if value})


def _names(share: list[Need]) -> set[str]:
    return {need.exported.tensor for need in share}


def _within(share: list[Need], held: Held) -> Iterator[Need]:
    for need in share:
        for _, move in held.get(need.exported.tensor, ()):
            in_place = make_move(move.here, move.here, ((n, a, a) for n, a, _ in move.dims))
            yield from (need._replace(move=part) for part in join(need.move.flipped(), in_place))


class _ScriptedWorld:
    """It is its own process groups and their work too, so that all of `RankGroup`'s copies count."""

    def __init__(self, rank: int, size: int, replies: list[Reply]) -> None:
        self.rank = rank
        self.size = size
        self.trainer_ranks = self.rollout_ranks = range(size)
        self.address: str | None = None
        self._replies = iter(replies)
        self._reply = Reply()

    def name_of(self, rank: int) -> str:
        return f"rank {rank}"

    def store(self) -> dist.Store:
        return dist.HashStore()

    def control_group(self, timeout: timedelta) -> _ScriptedWorld:
        return self

    def alltoall_base(self, incoming: Tensor, outgoing: Tensor, sizes: list[int], *_: object) -> _ScriptedWorld:
        if not sizes:  # the lengths come first
            self._reply = next(self._replies)
        if self._reply.messages is None:
            incoming.copy_(outgoing)
            return self
        messages = [self._reply.messages.get(rank, b"") for rank in range(self.size)]
        if sizes:
            incoming.numpy().data[:] = b"".join(messages)
        else:
            incoming.copy_(torch.tensor(list(map(len, messages))))
        return self

    def recv(self, tensors: list[Tensor], *_: int) -> _ScriptedWorld:
        tensors[0].copy_(torch.tensor([0, self._reply.vote]))
        return self

    def send(self, *_: object) -> _ScriptedWorld:
        return self

    def wait(self, *_: object) -> None:
        pass
