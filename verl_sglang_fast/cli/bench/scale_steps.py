"""The steps of `scale`. Each runs in a worker process."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from verl_sglang_fast.cli.bench import lone_rank
from verl_sglang_fast.cli.bench.lone_rank import Cluster, Reply, Script, decode, encode, hosts_of
from verl_sglang_fast.cli.bench.meter import costed
from verl_sglang_fast.cli.bench.pulls_check import PullsChecker
from verl_sglang_fast.cli.bench.results import Cost
from verl_sglang_fast.glue.sglang.meta_model import meta_engine
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.shard_index import Held, Holders, ShardIndex, shards_of
from verl_sglang_fast.options import Options
from verl_sglang_fast.portable.meta_trainer import Layout, meta_trainer
from verl_sglang_fast.schedule.forwarding import Outline, forwarding_groups, share_out
from verl_sglang_fast.schedule.planner import Planner, Pulls, find_pulls
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.direct.collectives import exchange_rounds
from verl_sglang_fast.sender.direct.exchange import round_bytes
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound
from verl_sglang_fast.trace.dry_runs import trace_export, trace_load

ROUND_BYTES = round_bytes(Options().bucket_bytes, offloads=True)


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
        trace, cost = costed(lambda: trace_export(trainer.models, trainer.export))
    return trace.manifest, encode(trace.held), cost


def plan_receivers(
    folder: Path, manifest: list[Spec], held: list[bytes], engine_size: int, watched: list[int], place: int
) -> Receivers:
    model = meta_engine(folder, place, tp_size=engine_size).model
    trace, cost = costed(lambda: trace_load(model, manifest))
    found = Receivers(encode(trace.wanted), cost, sum(flat.nbytes for flat in trace.targets.values()))
    written = {flat.untyped_storage() for flat in trace.targets.values()}
    found.faults += [name for name, parameter in model.named_parameters() if parameter.untyped_storage() not in written]
    groups = [Holders([rank], decode(data, type=Held)) for rank, data in enumerate(held)]
    index = ShardIndex.of(groups, hosts_of(len(held)))
    checker = PullsChecker(trace.wanted, [flat.numel() for flat in trace.targets.values()], [g.held for g in groups])
    for rank in range(place, len(held), engine_size):
        pulls = find_pulls(rank, trace.wanted, index)
        found.faults += checker.faults(pulls)
        found.pulled[rank] = {sender: sum(copy.wire_bytes for copy in some) for sender, some in pulls.copies.items()}
        for sender in watched:
            if sender in pulls.copies:
                found.requests.setdefault(sender, {})[rank] = encode(pulls.copies[sender])
    return found


def trace_engine_rank(folder: Path, manifest: list[Spec], engine_size: int, place: int) -> tuple[bytes, Cost]:
    model = meta_engine(folder, place, tp_size=engine_size).model
    trace, cost = costed(lambda: trace_load(model, manifest))
    return encode(trace.wanted), cost


def traffic_apart(
    held: list[bytes], wanted: bytes, engine_size: int, rollout_ranks: int, place: int
) -> tuple[list[int], Counter[int]]:
    """For engines on GPUs of their own: the bytes that each rank with this place receives, and who sends them."""
    trainer_ranks = len(held)
    ranks = len(held) + rollout_ranks
    topology = Topology(hosts_of(ranks), range(trainer_ranks), range(trainer_ranks, ranks))
    groups = [Holders([rank], decode(data, type=Held)) for rank, data in enumerate(held)]
    index = ShardIndex.of(groups, topology.hosts)
    planner = Planner(decode(wanted, type=Held))
    needed = sum(need.nbytes for need in planner.needs)
    outlines = [
        Outline(data, sum(map(len, group.held.values())), b"", 0, ROUND_BYTES)
        for data, group in zip(held, groups, strict=True)
    ]
    outlines += (
        Outline(b"", 0, b"%d" % (number % engine_size), needed, ROUND_BYTES) for number in range(rollout_ranks)
    )
    peers_of = forwarding_groups(topology, outlines)
    received = []
    sent = Counter[int]()
    for rank in topology.rollout_ranks[place::engine_size]:
        shares = dict(zip(peers_of[rank], share_out(planner.needs, len(peers_of[rank]), ()), strict=True))
        planner.pulls = Pulls()
        planner.pull(rank, shares.pop(rank), index)
        got = {sender: sum(copy.wire_bytes for copy in copies) for sender, copies in planner.pulls.copies.items()}
        got |= {peer: sum(need.nbytes for need in share) for peer, share in shares.items()}
        received.append(sum(got.values()))
        sent.update(got)
    return received, sent


def script_of_sender(
    held: list[bytes], stages: int, wanted: list[bytes], sender: int, replicas: int, bucket_bytes: int
) -> Script:
    """With `replicas` data-parallel copies of each pipeline stage."""
    per_stage = len(held) // stages
    holdings = [decode(data, type=Held) for data in held]
    holders = []
    shards = defaultdict(list)
    for number, holding in enumerate(holdings):
        stage, inside = divmod(number, per_stage)
        holders.append([(stage * replicas + replica) * per_stage + inside for replica in range(replicas)])
        for name, shard in shards_of(number, holding):
            shards[name].append(shard)
    counts = [sum(map(len, holding.values())) for holding in holdings]
    cluster = Cluster(holders, counts, shards.__getitem__, list(shards), [decode(data, type=Held) for data in wanted])
    return lone_rank.write_script(cluster, holders[sender][0], holdings[sender], bucket_bytes)


def cost_of_planning(script: Script) -> Cost:
    return costed(lambda: lone_rank.play(script))[1]


def cut_rounds(ranks: int, rounds: int, requests: dict[int, bytes]) -> list[ExchangeRound]:
    """Those of an offloaded sender that gets these requests."""
    group = lone_rank.scripted_group(0, ranks, [Reply(requests), Reply(vote=rounds), Reply()])
    return exchange_rounds(group, {}, ROUND_BYTES, whole_tensors=True)


def sends_in_every_round(ranks: int, rounds: int, requests: dict[int, bytes]) -> bool:
    return all(step.sent.total for step in cut_rounds(ranks, rounds, requests))
