"""The schedule alone, with no collectives, for any numbers of senders and receivers."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.planner import find_pulls
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.rounds import batches_for
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.layout.topology import Topology
from verl_sglang_fast.sender.schedule import batch_sizes, cut_sends, join_rounds, rounds_needed

ELEMENTS = 240


def part(name, here, there, count):
    return [Piece(Ref(name, ("float32",)), make_move(here, there, [(count, 1, 1)]))]


def run(table, source, target):
    cpu = torch.device("cpu")
    Copier(table, cpu).run(PointerTable.of([source], cpu), PointerTable.of([target], cpu))


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.booleans(), st.sampled_from([256, 1000, 4096]))
def test_each_receiver_gets_its_slice_in_rounds_that_fit_the_bucket(senders, engine_size, replicas, apart, bucket):
    first = senders if apart else 0
    receivers = range(first, first + engine_size * replicas)
    ranks = range(max(senders, receivers.stop))
    topology = Topology(["host"] * len(ranks), range(senders), receivers)
    whole, held, kept = torch.arange(float(ELEMENTS)), ELEMENTS // senders, ELEMENTS // engine_size
    holders = [Holders([rank], {"w": part("shard", rank * held, 0, held)}) for rank in topology.senders]
    index = ShardIndex.of(holders, topology.hosts)
    starts = {rank: topology.replica_of(rank).index(rank) * kept for rank in receivers}
    pulls = {rank: find_pulls(rank, {"own": part("w", 0, starts[rank], kept)}, index).copies for rank in receivers}

    batches = [batches_for({to: pulls[to][rank] for to in receivers if rank in pulls[to]}) for rank in ranks]
    outgoing = list(map(batch_sizes, batches))
    incoming = [{rank: outgoing[rank][to] for rank in ranks if to in outgoing[rank]} for to in ranks]
    count = max(rounds_needed(sizes, bucket) for sizes in outgoing + incoming)
    sends = [cut_sends(some, count) for some in batches]
    parcels = [{rank: sends[rank].parcels[to] for rank in ranks if to in sends[rank].parcels} for to in ranks]

    engines = {rank: torch.full((kept,), -1.0) for rank in receivers}
    for steps in zip(*map(join_rounds, sends, parcels), strict=True):
        wire = []
        for rank, step in enumerate(steps):
            inbox, outbox = torch.zeros(2, bucket + -bucket % 16, dtype=torch.uint8)
            run(step.fetch, whole[rank * held :][:held], inbox)
            run(step.fan_out, inbox, outbox)
            assert max(step.sent.total, step.received.total) <= bucket
            wire.append({to: outbox[offset:][:nbytes] for to, offset, nbytes in step.sent.runs(np.array(ranks))})
        for rank in receivers:
            slot = torch.zeros(steps[rank].received.total, dtype=torch.uint8)
            for sender, offset, nbytes in steps[rank].received.runs(np.array(ranks)):
                slot[offset:][:nbytes] = wire[sender].pop(rank)
            run(steps[rank].scatter, slot, engines[rank])
        assert not any(wire)
    assert all(torch.equal(engines[rank], whole[starts[rank] :][:kept]) for rank in receivers)
