"""The connections over which the rounds of `direct` carry weights between ranks."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.schedule.rounds import ALIGNMENT, aligned
from verl_sglang_fast.transport.communicator import Communicator, open_communicator, transfer
from verl_sglang_fast.transport.device import nvlink_domain, release_cached_memory, synchronize
from verl_sglang_fast.transport.nccl import Run
from verl_sglang_fast.transport.nccl_memory import REMOTE_CHANNELS, USUAL_ROOM, channels_to_each, channels_within
from verl_sglang_fast.transport.rank_group import RankGroup

LOCAL = "local"
REMOTE = "remote"
_TIMED_ROUNDS = 4
_MOST_TIMED_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
_TIMED_THROUGH_HOSTS = 32 << 20
_SLOW_GB_PER_S = {"cuda": 8, "cpu": 0}
"""Above this, a delta's transfer is too short to matter to an engine."""
_MOST_SLOWER = 2


class Splits(NamedTuple):
    """The bytes that go to, or come from, some ranks in one round."""

    ranks: NDArray[np.int64]
    nbytes: NDArray[np.int64]
    offsets: NDArray[np.int64] | None = None
    """In their buffer. Without these they lie end to end, in order of rank."""

    @classmethod
    def of(cls, by_rank: Mapping[int, int]) -> Splits:
        return cls(np.array(list(by_rank), dtype=np.int64), np.array(list(by_rank.values()), dtype=np.int64))

    @property
    def total(self) -> int:
        return int(self.nbytes.sum())

    def runs(self, peers: NDArray[np.int64]) -> list[Run]:
        """Of the ranks that have bytes and a number in `peers`, where the others have -1."""
        order = np.argsort(self.ranks)
        numbers = peers[self.ranks[order]]
        nbytes = self.nbytes[order]
        offsets = np.cumsum(nbytes) - nbytes if self.offsets is None else self.offsets[order]
        used = (numbers >= 0) & (nbytes > 0)
        return list(zip(numbers[used].tolist(), offsets[used].tolist(), nbytes[used].tolist(), strict=True))


class Traffic(NamedTuple):
    """One rank's bytes in a whole sync, by peer."""

    sent: Mapping[int, int]
    received: Mapping[int, int]

    @property
    def peers(self) -> int:
        """In the direction that has more."""
        return max(len(self.sent), len(self.received))

    @property
    def nbytes(self) -> int:
        """In the direction that has more."""
        return max(sum(self.sent.values()), sum(self.received.values()))

    def among(self, ranks: set[int]) -> Traffic:
        sent = {rank: nbytes for rank, nbytes in self.sent.items() if nbytes and rank in ranks}
        received = {rank: nbytes for rank, nbytes in self.received.items() if nbytes and rank in ranks}
        return Traffic(sent, received)

    def scaled(self, numerator: int, denominator: int) -> Traffic:
        """Both ends of a connection come to the same bytes, and never to none."""

        def scale(by_rank: Mapping[int, int]) -> dict[int, int]:
            return {rank: max(ALIGNMENT, aligned(n * numerator // denominator)) for rank, n in by_rank.items()}

        return Traffic(scale(self.sent), scale(self.received))


class Speed(NamedTuple):
    """Of the local or of the remote connections, when they carry the job's traffic and nothing else runs."""

    gb_per_s: float
    """The busiest rank's bytes in one direction, over the slowest rank's time."""
    peers: int
    """The most that one rank has."""
    channels: int
    """The fewest that one rank has."""

    def __str__(self) -> str:
        return f"{self.gb_per_s:,.1f} GB/s a rank (peers: {self.peers}, channels: {self.channels})"


class _Links(NamedTuple):
    """The local or the remote ones."""

    traffic: Traffic
    members: list[int]
    channels: int
    to_each_remote_peer: int = 1


class _Route(NamedTuple):
    communicator: Communicator
    peers: NDArray[np.int64]
    """For each rank of the group, its number in the communicator, or -1 if this is not the way to it."""


class ExchangeGroup:
    """Local peers, which NVLink or the host's own bus reaches, have a communicator apart from the remote ones.

    NCCL gives each peer of a communicator as few channels as the worst gets, and in a cluster that is one.
    """

    def __init__(self, group: RankGroup, device: torch.device, room: int = USUAL_ROOM) -> None:
        """`room` is the GPU memory that the buffers for this rank's local peers may take."""
        self._group = group
        self._device = device
        self._room = room
        self._links: dict[str, _Links] = {}
        self._routes: dict[str, list[_Route]] = {}
        """For LOCAL and REMOTE, one or none."""
        self._host_routes: dict[str, list[_Route]] = {}
        self._itself = _numbered(group.size, [group.rank], {group.rank})
        self.speeds: dict[str, Speed] = {}
        """For LOCAL and REMOTE, if any rank has such peers."""
        self.host_speeds: dict[str, float] = {}
        """In GB/s, for those of them that go through the hosts while the engines generate."""

    def connect(self, traffic: Traffic, round_bytes: int) -> None:
        """A collective. It replaces all connections by those that this traffic needs, and times them."""
        self.close()
        group = self._group
        domains = group.all_gather(nvlink_domain(self._device))
        nearby = {rank for rank, domain in enumerate(domains) if domain == domains[group.rank]}
        local = traffic.among(nearby - {group.rank})
        remote = traffic.among(set(range(group.size)) - nearby)
        needs = group.all_gather((local.peers, channels_within(self._room, local.peers), remote.peers, round_bytes))
        local_peers, affordable, remote_peers, round_limits = zip(*needs, strict=True)
        # An offloaded trainer has smaller rounds than its engines, and both ends must come to the same bytes.
        timed_bytes = min(*round_limits, _MOST_TIMED_BYTES[self._device.type])

        if any(local_peers):
            members = [rank for rank in sorted(nearby) if local_peers[rank]]
            links = _Links(local, members, min(affordable[rank] for rank in nearby))
            self.speeds[LOCAL] = Speed(self._add(LOCAL, links, timed_bytes), max(local_peers), min(affordable))
        if any(remote_peers):
            members = [rank for rank in range(group.size) if remote_peers[rank]]
            links = _Links(remote, members, REMOTE_CHANNELS, channels_to_each(max(remote_peers)))
            self.speeds[REMOTE] = Speed(self._add(REMOTE, links, timed_bytes), max(remote_peers), REMOTE_CHANNELS)

    def connect_hosts(self) -> None:
        """A collective, after `connect`. It finds the slow links whose bytes can go `through_hosts` nearly as fast."""
        for kind, speed in self.speeds.items():
            if speed.gb_per_s < _SLOW_GB_PER_S[self._device.type]:
                routes = self._open(self._links[kind], through_hosts=True)
                gb_per_s = self._time(routes, self._links[kind].traffic, _TIMED_THROUGH_HOSTS)
                if _MOST_SLOWER * gb_per_s >= speed.gb_per_s:
                    self._host_routes[kind] = routes
                    self.host_speeds[kind] = gb_per_s

    def close(self) -> None:
        """Not a collective."""
        routes = list(chain(*self._routes.values(), *self._host_routes.values()))
        self.speeds = {}
        self.host_speeds = {}
        self._routes = {}
        self._host_routes = {}
        for route in reversed(routes):
            route.communicator.close()

    def carrying(
        self, outgoing: Tensor, sent: Splits, incoming: Tensor, received: Splits, beside_passes: bool = False
    ) -> AbstractContextManager[None]:
        """One round travels during the block, after the work queued so far. Work queued later sees what arrived."""
        routes = self._routes | self._host_routes if beside_passes else self._routes
        return self._carrying(list(chain(*routes.values())), outgoing, sent, incoming, received)

    @contextmanager
    def _carrying(
        self, routes: list[_Route], outgoing: Tensor, sent: Splits, incoming: Tensor, received: Splits
    ) -> Iterator[None]:
        with transfer([route.communicator for route in routes], self._group.timeout.total_seconds()):
            # Every rank starts its communicators in one order, or each could wait for the other's second kernel.
            for communicator, peers in routes:
                communicator.start(outgoing, sent.runs(peers), incoming, received.runs(peers))
            to_itself = zip(sent.runs(self._itself), received.runs(self._itself), strict=True)
            for (_, source, nbytes), (_, target, _) in to_itself:
                incoming[target : target + nbytes].copy_(outgoing[source : source + nbytes])
            yield

    def _add(self, kind: str, links: _Links, timed_bytes: int) -> float:
        """Returns their speed."""
        self._links[kind] = links
        self._routes[kind] = self._open(links)
        return self._time(self._routes[kind], links.traffic, timed_bytes)

    def _open(self, links: _Links, through_hosts: bool = False) -> list[_Route]:
        traffic, members, channels, to_each_remote_peer = links
        peers = _numbered(self._group.size, members, {*traffic.sent, *traffic.received})
        sent, received = map(Splits.of, traffic.scaled(0, 1))
        outgoing = self._buffer(sent)
        incoming = self._buffer(received)

        def greet(communicator: Communicator) -> None:
            communicator.start(outgoing, sent.runs(peers), incoming, received.runs(peers))

        communicator = open_communicator(
            self._group, members, self._device, greet, channels, to_each_remote_peer, through_hosts
        )
        return [] if communicator is None else [_Route(communicator, peers)]

    def _time(self, routes: list[_Route], traffic: Traffic, round_bytes: int) -> float:
        """In GB/s, from rounds in the proportions of the traffic. Each byte must arrive as its sender marked it."""
        group = self._group
        traffic = traffic.scaled(round_bytes, group.all_reduce_max(traffic.nbytes))
        with group.raise_on_all_ranks() as nanoseconds:
            nanoseconds.value = self._time_rounds(routes, traffic)
        release_cached_memory(self._device)
        return _TIMED_ROUNDS * group.all_reduce_max(traffic.nbytes) / nanoseconds.value

    def _time_rounds(self, routes: list[_Route], traffic: Traffic) -> int:
        sent, received = map(Splits.of, traffic)
        outgoing = self._buffer(sent).fill_(_mark(self._group.rank))
        incoming = self._buffer(received)
        ends = []
        for _ in range(1 + _TIMED_ROUNDS):  # the first brings the ranks into step
            with self._carrying(routes, outgoing, sent, incoming, received):
                pass
            synchronize(self._device)
            ends.append(time.perf_counter_ns())
        for rank, offset, nbytes in received.runs(np.arange(self._group.size)):
            least, most = incoming[offset : offset + nbytes].aminmax()
            if not least == most == _mark(rank):
                raise SyncError(f"the test bytes from {self._group.world.name_of(rank)} were changed on their way")
        return ends[-1] - ends[0]

    def _buffer(self, splits: Splits) -> Tensor:
        return torch.zeros(splits.total, dtype=torch.uint8, device=self._device)


def traffic_of(rounds: Sequence[tuple[Splits, Splits]]) -> Traffic:
    """From what each round sends, and what it receives."""
    traffic = defaultdict[int, int](int), defaultdict[int, int](int)
    for splits in rounds:
        for by_rank, (ranks, sizes, _) in zip(traffic, splits, strict=True):
            for rank, nbytes in zip(ranks.tolist(), sizes.tolist(), strict=True):
                by_rank[rank] += nbytes
    return Traffic(*traffic)


def describe_speeds(speeds: Mapping[str, Speed]) -> str:
    return "; ".join(f"{kind} {speed}" for kind, speed in speeds.items())


def _numbered(size: int, members: Sequence[int], used: set[int]) -> NDArray[np.int64]:
    numbers = np.full(size, -1)
    for number, rank in enumerate(members):
        if rank in used:
            numbers[rank] = number
    return numbers


def _mark(rank: int) -> int:
    return 1 + rank % 255
