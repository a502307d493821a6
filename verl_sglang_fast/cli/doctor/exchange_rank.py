"""One rank of `doctor`'s exchange, which is that of a sync with made-up traffic.

It is run as a module. It reads its `Place` as JSON, and prints a line of JSON for each check that it passes.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from verl_sglang_fast.cli.doctor.exchange import COLLECTIVE, EXCHANGE, TIMEOUT_S, Place
from verl_sglang_fast.errors import describe
from verl_sglang_fast.options import Options
from verl_sglang_fast.transport.device import nvlink_domain, use_device
from verl_sglang_fast.transport.exchange_group import ExchangeGroup, Traffic, describe_speeds
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.world import JoinedWorld

_MOST_REMOTE_PEERS = 64
"""More would add nothing to the speed, and each takes host memory."""


class _World(JoinedWorld):
    def __init__(self, place: Place) -> None:
        size = len(place.names)
        store, _, _ = next(dist.rendezvous(place.url, place.rank, size, timeout=timedelta(seconds=TIMEOUT_S)))
        super().__init__(store, place.rank, size, 0, place.address)
        self._names = place.names

    def name_of(self, rank: int) -> str:
        return self._names[rank]


def even_traffic(rank: int, domains: Sequence[str]) -> Traffic:
    """With each local rank, and with remote ones at the same distances for all ranks."""
    size = len(domains)
    local = [other for other in range(size) if domains[other] == domains[rank]]
    distances = range(1, size, -(-size // _MOST_REMOTE_PEERS))
    ahead = [(rank + distance) % size for distance in distances]
    behind = [(rank - distance) % size for distance in distances]
    return Traffic(dict.fromkeys(local + ahead, 1), dict.fromkeys(local + behind, 1))


def main(place: Place) -> None:
    device = torch.device(place.device)
    use_device(device)
    group = RankGroup(TIMEOUT_S, _World(place))
    domains = group.all_gather(nvlink_domain(device))
    started = time.perf_counter()
    group.all_reduce_max(0)
    _passed(COLLECTIVE, f"{group.size} ranks agree over gloo in {1000 * (time.perf_counter() - started):.1f} ms")

    room = torch.cuda.mem_get_info()[0] // 4 if device.type == "cuda" else 0  # a job may be running on this GPU
    peers = ExchangeGroup(group, device, room)
    peers.connect(even_traffic(group.rank, domains), Options().bucket_bytes)
    _passed(EXCHANGE, f"over {'NCCL' if device.type == 'cuda' else 'gloo'}, {describe_speeds(peers.speeds)}")
    group.all_reduce_max(0)  # so that none leaves while another still needs it


def _passed(check: str, detail: str) -> None:
    print(json.dumps([check, detail]), flush=True)


if __name__ == "__main__":
    status = 0
    try:
        main(Place(*json.load(sys.stdin)))
    except Exception as error:
        print(" ".join(describe(error).split()), file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # an ordinary exit would wait for a kernel that hangs
