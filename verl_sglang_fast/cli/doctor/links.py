"""Try the links between the nodes of a Ray cluster, as a sync uses them."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from verl_sglang_fast.cli.doctor.exchange import COLLECTIVE, Place, judge, run_ranks
from verl_sglang_fast.cli.doctor.findings import CHECK_TIMEOUT_S, Finding, last_line
from verl_sglang_fast.errors import name_some


class Node(NamedTuple):
    name: str
    id: str
    address: str


class _Offer(NamedTuple):
    gpus: int
    free_port: int
    hides_from_gloo: bool


def check_links(nodes: list[Node], runtime_env: dict[str, str]) -> list[Finding]:
    """Every GPU takes part. In a cluster with none, one process of each node does."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def on_each(function: Callable[..., object], arguments: dict[Node, object]) -> dict[Node, Any]:
        task = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=runtime_env)(function)
        answers = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, False)).remote(argument)
            for node, argument in arguments.items()
        ]
        return dict(zip(arguments, ray.get(answers, timeout=2 * CHECK_TIMEOUT_S), strict=True))

    try:
        offers = on_each(_offer, {node: node.address for node in nodes})
        places = _places(offers)
        if len(places) < 2:
            return []
        outcomes = on_each(run_ranks, dict(places))
    except ray.exceptions.RayError as error:
        return [Finding(COLLECTIVE, "failed", last_line(str(error), "no answer"), "See the nodes' raylet logs.")]
    findings = judge([outcome for some in outcomes.values() for outcome in some])
    hidden = [node.name for node in places if offers[node].hides_from_gloo]
    if hidden:
        remedy = "A sync does not mind, but verl's own groups across nodes will not form. Set GLOO_SOCKET_IFNAME."
        findings.append(Finding("host name", "warning", f"it resolves to loopback on {name_some(hidden)}", remedy))
    return findings


def hides_from_gloo(address: str) -> bool:
    """Whether gloo, left to itself, would listen where other nodes cannot reach it."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or ipaddress.ip_address(address).is_loopback:
        return False
    with suppress(OSError):  # gloo also takes loopback for a name that does not resolve
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    return True


def _offer(address: str) -> _Offer:
    import torch

    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as holder:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return _Offer(gpus, holder.getsockname()[1], hides_from_gloo(address))


def _places(offers: dict[Node, _Offer]) -> dict[Node, list[Place]]:
    ranks = [(node, f"cuda:{index}") for node, offer in offers.items() for index in range(offer.gpus)]
    ranks = ranks or [(node, "cpu") for node in offers]
    names = [f"{device} of {node.name}" for node, device in ranks]
    first = ranks[0][0]
    host = f"[{first.address}]" if ":" in first.address else first.address
    url = f"tcp://{host}:{offers[first].free_port}"
    places: dict[Node, list[Place]] = {}
    for rank, (node, device) in enumerate(ranks):
        places.setdefault(node, []).append(Place(url, rank, names, device, node.address))
    return places
