"""Run the exchange of a sync among some GPUs, each in a process of its own, and say how fast it is."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from verl_sglang_fast.cli.doctor.findings import CHECK_TIMEOUT_S, Finding, last_line

COLLECTIVE = "collective"
EXCHANGE = "exchange"
TIMEOUT_S = 60
_REMEDIES = {
    COLLECTIVE: "Set GLOO_SOCKET_IFNAME to the network that joins the nodes, and check its firewall.",
    EXCHANGE: (
        "Run this again with NCCL_DEBUG=INFO. Between nodes, set NCCL_SOCKET_IFNAME and NCCL_IB_HCA to the network "
        "that joins them. Within one, check the fabric manager, and start the container with --ipc=host."
    ),
}


class Place(NamedTuple):
    url: str
    """Of the ranks' store."""
    rank: int
    names: list[str]
    """Of all ranks."""
    device: str
    address: str


class Outcome(NamedTuple):
    passed: dict[str, str]
    """The detail of each check."""
    failure: str | None


def check_this_host(devices: Sequence[str]) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        url = Path(folder, "store").as_uri()
        names = list(devices)
        outcomes = run_ranks([Place(url, rank, names, device, "127.0.0.1") for rank, device in enumerate(devices)])
    return judge(outcomes)[-1]


def run_ranks(places: Sequence[Place]) -> list[Outcome]:
    """Those of this host."""
    with ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(_run_rank, places))


def judge(outcomes: Sequence[Outcome]) -> list[Finding]:
    """A finding for each check, up to the first that failed on any rank."""
    findings: list[Finding] = []
    for check, remedy in _REMEDIES.items():
        failed = [outcome for outcome in outcomes if check not in outcome.passed]
        if failed:
            return [*findings, Finding(check, "failed", failed[0].failure or "no answer", remedy)]
        findings.append(Finding(check, "ok", outcomes[0].passed[check]))
    return findings


def _run_rank(place: Place) -> Outcome:
    command = [sys.executable, "-m", f"{__package__}.exchange_rank"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}  # Ray adds to a worker's path
    try:
        done = subprocess.run(
            command, input=json.dumps(place), capture_output=True, text=True, env=env, timeout=CHECK_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return Outcome({}, f"{place.names[place.rank]} gave no answer within {CHECK_TIMEOUT_S} s")
    passed = dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))  # NCCL logs here too
    return Outcome(passed, last_line(done.stderr, f"status {done.returncode}") if done.returncode else None)
