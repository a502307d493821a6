"""With how many ranks a rank will exchange weights. The budget needs this before the schedule exists."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.verl.path import choose_path
from verl_sglang_fast.glue.verl.spec import JobSpec, ModelSpec
from verl_sglang_fast.memory.inputs import GpuSnapshot
from verl_sglang_fast.memory.job import Peers


def expected_peers(spec: JobSpec, ranks: int, snapshots: Sequence[GpuSnapshot]) -> Peers:
    """On the trainer's GPUs, of which the job has `ranks`. Any beyond those of `snapshots` are placed alike."""
    if spec.trainer is None:
        return Peers()
    rollout = spec.rollout
    apart = 0
    if rollout.checkpoint_backend == ROLLOUT_NAME:
        apart = rollout.own_nodes * rollout.own_gpus_per_node
    if spec.mode != "hybrid" or choose_path(spec).path != "direct":
        return Peers(0, apart)
    domains = Counter(snapshot.nvlink_domain or snapshot.host for snapshot in snapshots)
    beside = peers_of(spec.trainer.actor, ranks, max(domains.values()))
    return Peers(beside.local, beside.remote + apart)


def peers_of(actor: ModelSpec, ranks: int, domain: int) -> Peers:
    """At most. A rank takes each shard from one of its holders, a local one if it can. `domain` GPUs share NVLink."""
    if actor.is_megatron:
        experts = actor.ep * actor.etp
        holders = actor.pp * (1 + actor.tp + experts)  # of what is not split, of dense shards and of experts
        # Megatron numbers the ranks of one stage in a row, so stages lie apart.
        all_are_local = actor.pp == 1 and domain % actor.tp == 0 and domain % experts == 0
    else:
        holders = actor.fsdp_size if 0 < actor.fsdp_size < ranks else ranks
        all_are_local = domain % holders == 0
    remote = 0 if all_are_local else min(holders, ranks - domain)
    return Peers(min(holders, domain - 1), remote)
