"""A replica that has one engine for prefill and others for decode."""

from __future__ import annotations

from bisect import bisect
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from verl.workers.rollout.sglang_rollout.sglang_pd_replica import SGLangPDReplica

from verl_sglang_fast.glue.verl.spec import RolloutSpec
from verl_sglang_fast.glue.verl09.recovery.probes import Server
from verl_sglang_fast.glue.verl09.rollout.adapter import ReplicaInfo
from verl_sglang_fast.glue.verl09.rollout.replica import FastReplica

if TYPE_CHECKING:
    from ray.actor import ActorHandle


class FastPDReplica(FastReplica, SGLangPDReplica):
    def engines(self, rollout: RolloutSpec) -> list[tuple[ActorHandle, range]]:
        """verl keeps each of these engines on one node, so each has one server."""
        bounds = pairwise(accumulate(rollout.disaggregated_sizes, initial=0))
        return [(server, range(*ends)) for server, ends in zip(self.servers, bounds, strict=True)]

    def server_of(self, rank: int) -> int:
        return bisect(list(accumulate(self._spec().rollout.disaggregated_sizes)), rank)

    async def launch_again(self, servers: list[Server]) -> list[ReplicaInfo]:
        infos = await super().launch_again(servers)
        prefill, *decodes = self.servers
        await prefill.set_pd_peer.remote(decodes, infos[0].host)
        return infos
