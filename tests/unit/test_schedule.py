"""The schedule alone, with no collectives, for any numbers of trainer ranks and rollout ranks."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.schedule.planner import find_pulls
from verl_sglang_fast.schedule.rounds import batches_for
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.direct.round_tables import batch_sizes, cut_sends, join_rounds, rounds_needed

ELEMENTS = 240


def part(name, here, there, count):
    return [Piece(Ref(name, ("float32",)), make_move(here, there, [(count, 1, 1)]))]


def run(table, source, target):
    cpu = torch.device("cpu")
    Copier(table, cpu).run(PointerTable.of([source], cpu), PointerTable.of([target], cpu))


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.booleans(), st.sampled_from([256, 1000, 4096]))
def test_each_receiver_gets_its_slice_in_rounds_that_fit_the_bucket(
    trainer_ranks, engine_size, replicas, apart, bucket
):
    first = trainer_ranks if apart else 0
    rollout_ranks = range(first, first + engine_size * replicas)
    ranks = range(max(trainer_ranks, rollout_ranks.stop))
    topology = Topology(["host"] * len(ranks), range(trainer_ranks), rollout_ranks)
    whole, held, kept = torch.arange(float(ELEMENTS)), ELEMENTS // trainer_ranks, ELEMENTS // engine_size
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

    engines = {rank: torch.full((kept,), -1.0) for rank in rollout_ranks}
    for steps in zip(*map(join_rounds, sends, parcels), strict=True):
        wire = []
        for rank, step in enumerate(steps):
            inbox, outbox = torch.zeros(2, bucket + -bucket % 16, dtype=torch.uint8)
            run(step.fetch, whole[rank * held :][:held], inbox)
            run(step.fan_out, inbox, outbox)
            assert max(step.sent.total, step.received.total) <= bucket
            wire.append({to: outbox[offset:][:nbytes] for to, offset, nbytes in step.sent.runs(np.array(ranks))})
        for rank in rollout_ranks:
            slot = torch.zeros(steps[rank].received.total, dtype=torch.uint8)
            for trainer_rank, offset, nbytes in steps[rank].received.runs(np.array(ranks)):
                slot[offset:][:nbytes] = wire[trainer_rank].pop(rank)
            run(steps[rank].scatter, slot, engines[rank])
        assert not any(wire)
    assert all(torch.equal(engines[rank], whole[starts[rank] :][:kept]) for rank in rollout_ranks)
