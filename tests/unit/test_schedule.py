"""The schedule alone, with no collectives, for any numbers of trainer ranks and rollout ranks."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.delta_format import STRIP_BYTES
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.schedule.planner import find_pulls
from verl_sglang_fast.schedule.rounds import batches_for
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.deltas.strips import received_strips, sent_strips
from verl_sglang_fast.sender.direct.round_tables import batch_sizes, cut_sends, join_rounds, rounds_needed


def part(name, here, there, count):
    return [Piece(Ref(name, ("float32",)), make_move(here, there, [(count, 1, 1)]))]


def run(table, source, target):
    cpu = torch.device("cpu")
    Copier(table, cpu).run(PointerTable.of([source], cpu), PointerTable.of([target], cpu))


def plan(elements, trainer_ranks, engine_size, replicas, apart, bucket):
    """Each rank's rounds and its shard, and what each rollout rank wants."""
    first = trainer_ranks if apart else 0
    rollout_ranks = range(first, first + engine_size * replicas)
    ranks = range(max(trainer_ranks, rollout_ranks.stop))
    topology = Topology(["host"] * len(ranks), range(trainer_ranks), rollout_ranks)
    whole, held, kept = torch.arange(float(elements)), elements // trainer_ranks, elements // engine_size
    holders = [Holders([rank], {"w": part("shard", rank * held, 0, held)}) for rank in topology.trainer_ranks]
    index = ShardIndex.of(holders, topology.hosts)
    starts = {rank: (rank - first) % engine_size * kept for rank in rollout_ranks}
    pulls = {rank: find_pulls(rank, {"own": part("w", 0, starts[rank], kept)}, index).copies for rank in rollout_ranks}

    batches = [batches_for({to: pulls[to][rank] for to in rollout_ranks if rank in pulls[to]}) for rank in ranks]
    outgoing = list(map(batch_sizes, batches))
    incoming = [{rank: outgoing[rank][to] for rank in ranks if to in outgoing[rank]} for to in ranks]
    count = max(rounds_needed(sizes, bucket) for sizes in outgoing + incoming)
    sends = [cut_sends(some, count) for some in batches]
    parcels = [{rank: sends[rank].parcels[to] for rank in ranks if to in sends[rank].parcels} for to in ranks]
    shards = [whole[rank * held :][:held] for rank in ranks]
    return list(map(join_rounds, sends, parcels)), shards, {rank: whole[at:][:kept] for rank, at in starts.items()}


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.booleans(), st.sampled_from([256, 1000, 4096]))
def test_each_receiver_gets_its_slice_in_rounds_that_fit_the_bucket(
    trainer_ranks, engine_size, replicas, apart, bucket
):
    rounds, shards, wanted = plan(240, trainer_ranks, engine_size, replicas, apart, bucket)
    ranks = range(len(rounds))
    engines = {rank: torch.full_like(values, -1) for rank, values in wanted.items()}
    for steps in zip(*rounds, strict=True):
        wire = []
        for rank, step in enumerate(steps):
            inbox, outbox = torch.zeros(2, bucket + -bucket % 16, dtype=torch.uint8)
            run(step.fetch, shards[rank], inbox)
            run(step.fan_out, inbox, outbox)
            assert max(step.sent.total, step.received.total) <= bucket
            wire.append({to: outbox[offset:][:nbytes] for to, offset, nbytes in step.sent.runs(np.array(ranks))})
        for rank in wanted:
            slot = torch.zeros(steps[rank].received.total, dtype=torch.uint8)
            for trainer_rank, offset, nbytes in steps[rank].received.runs(np.array(ranks)):
                slot[offset:][:nbytes] = wire[trainer_rank].pop(rank)
            run(steps[rank].scatter, slot, engines[rank])
        assert not any(wire)
    assert all(torch.equal(engines[rank], values) for rank, values in wanted.items())


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.sampled_from([4096, 30_000, 10**6]))
def test_both_sides_number_the_strips_alike(trainer_ranks, engine_size, replicas, bucket):
    rounds, shards, wanted = plan(24_060, trainer_ranks, engine_size, replicas, True, bucket)
    told, arrived = {rank: {} for rank in wanted}, {rank: [] for rank in wanted}
    for rank in range(trainer_ranks):
        sent, strips = sent_strips(rounds[rank]), []
        for step, cuts in zip(rounds[rank], sent.by_round, strict=True):
            inbox = torch.zeros(step.fetched, dtype=torch.uint8)
            run(step.fetch, shards[rank], inbox)
            assert not (cuts % 16).any() and cuts[:, 1].sum() == step.fetched  # the kernels read 16 bytes at once
            strips += [pad(inbox[offset:][:nbytes], (0, STRIP_BYTES - nbytes)) for offset, nbytes in cuts.tolist()]
        for to, portion in zip(sent.ranks, sent.portions, strict=True):
            told[to][rank] = sent.told[to]
            arrived[to] += strips[sent.bounds[portion] : sent.bounds[portion + 1]]
    for rank, values in wanted.items():
        received, engine = received_strips(rounds[rank], told[rank]), torch.full_like(values, -1)
        run(received.rows, torch.cat(arrived[rank]), engine)
        assert received.bounds[-1] == len(arrived[rank]) and torch.equal(engine, values)
