"""The steps of `scale`. Each runs in a worker process."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import msgspec
import psutil

from verl_sglang_fast.cli.bench.meter import peak
from verl_sglang_fast.cli.bench.pulls_check import PullsChecker
from verl_sglang_fast.cli.bench.results import Cost
from verl_sglang_fast.integrations.sglang.meta_model import meta_engine
from verl_sglang_fast.layout.planner import Copy, find_pulls
from verl_sglang_fast.layout.shard_index import Held, Holders, ShardIndex
from verl_sglang_fast.layout.trace import Spec, trace_export, trace_load
from verl_sglang_fast.options import Options
from verl_sglang_fast.portable.meta_trainer import Layout, meta_trainer
from verl_sglang_fast.sender.exchange import round_bytes
from verl_sglang_fast.sender.schedule import ExchangeRound
from verl_sglang_fast.sender.scheduling import exchange_rounds
from verl_sglang_fast.transport.rank_group import RankGroup

GPUS_PER_HOST = 8
ROUND_BYTES = round_bytes(Options().bucket_bytes, offloads=True)
encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode


@dataclass
class Receivers:
    """The pulls of the engine ranks that have one place in each replica."""

    wanted: bytes
    cost: Cost
    kept_bytes: int
    pulled: dict[int, dict[int, int]] = field(default_factory=dict)
    """Bytes, by receiver and then by sender."""
    requests: dict[int, dict[int, bytes]] = field(default_factory=dict)
    """The copies themselves, by watched sender and then by receiver."""
    faults: list[str] = field(default_factory=list)


def trace_trainer_rank(folder: Path, layout: Layout, ranks: int, rank: int) -> tuple[list[Spec], bytes, Cost]:
    with meta_trainer(folder, layout, rank, ranks) as trainer:
        trace, cost = _costed(lambda: trace_export(trainer.models, trainer.export))
    return trace.manifest, encode(trace.held), cost


def plan_receivers(
    folder: Path, manifest: list[Spec], held: list[bytes], engine_size: int, watched: list[int], place: int
) -> Receivers:
    model = meta_engine(folder, place, tp_size=engine_size).model
    trace, cost = _costed(lambda: trace_load(model, manifest))
    found = Receivers(encode(trace.wanted), cost, sum(flat.nbytes for flat in trace.targets.values()))
    written = {flat.untyped_storage() for flat in trace.targets.values()}
    found.faults += [name for name, parameter in model.named_parameters() if parameter.untyped_storage() not in written]
    groups = [Holders([rank], decode(data, type=Held)) for rank, data in enumerate(held)]
    index = ShardIndex(groups, _hosts(len(held)))
    checker = PullsChecker(trace.wanted, [flat.numel() for flat in trace.targets.values()], [g.held for g in groups])
    for rank in range(place, len(held), engine_size):
        pulls = find_pulls(rank, trace.wanted, index)
        found.faults += checker.faults(pulls)
        found.pulled[rank] = {sender: sum(copy.wire_bytes for copy in some) for sender, some in pulls.copies.items()}
        for sender in watched:
            if sender in pulls.copies:
                found.requests.setdefault(sender, {})[rank] = encode(pulls.copies[sender])
    return found


def schedule_one_rank(
    held: list[bytes], stages: int, replicas: int, wanted: bytes, requests: dict[int, bytes], rounds: int
) -> tuple[list[int], Cost]:
    """Find rank 0's pulls and cut a sender's rounds, with `replicas` data-parallel copies of each pipeline stage.

    Returns the bytes sent in each round. More replicas bring more senders as well as more receivers, so
    one sender is asked for the same.
    """
    ranks, per_stage = len(held) * replicas, len(held) // stages

    def work() -> list[int]:
        groups = []
        for rank, data in enumerate(held):
            stage, inside = divmod(rank, per_stage)
            alike = [(stage * replicas + replica) * per_stage + inside for replica in range(replicas)]
            groups.append(Holders(alike, decode(data, type=Held)))
        pulls = find_pulls(0, decode(wanted, type=Held), ShardIndex(groups, _hosts(ranks)))
        del groups
        asked = {rank * replicas: data for rank, data in requests.items()}
        return [sum(step.sent) for step in cut_rounds(ranks, pulls.copies, asked, rounds)]

    return _costed(work)


def cut_rounds(
    ranks: int, pulls: dict[int, list[Copy]], requests: dict[int, bytes], rounds: int
) -> list[ExchangeRound]:
    """Those of an offloaded sender that gets these requests."""
    return exchange_rounds(cast(RankGroup, _LoneRank(ranks, requests, rounds)), pulls, ROUND_BYTES, whole_tensors=True)


class _LoneRank:
    """A group whose other ranks send the given requests, and after that as much as they are sent."""

    def __init__(self, size: int, requests: dict[int, bytes], rounds: int) -> None:
        self.size = size
        self._requests = [[requests.get(rank, b"") for rank in range(size)]]
        self._rounds = rounds

    def all_to_all(self, outgoing: list[bytes]) -> list[bytes]:
        return self._requests.pop() if self._requests else outgoing

    def all_reduce_max(self, value: int) -> int:
        return max(value, self._rounds)

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        yield


def _hosts(ranks: int) -> list[str]:
    return [str(rank // GPUS_PER_HOST) for rank in range(ranks)]


def _costed(work: Callable[[], Any]) -> tuple[Any, Cost]:
    process, results = psutil.Process(), []
    before, started = process.memory_info().rss, time.thread_time()
    highest = peak(lambda: process.memory_info().rss, lambda: results.append(work()), interval_s=0.05)
    return results[0], Cost(time.thread_time() - started, highest - before)
