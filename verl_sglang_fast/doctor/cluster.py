"""Run the checks on every node of a Ray cluster, in the environment that its workers get."""

from __future__ import annotations

import json
import socket
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from verl_sglang_fast.doctor.checks import CHECK_TIMEOUT_S, VERSIONS, Finding
from verl_sglang_fast.errors import ConfigError, describe

_REMEDY = "Give the head's HOST:PORT, as for `ray start --address`, or auto, and run this on a node of the cluster."


def check_cluster(address: str) -> dict[str, list[Finding]]:
    """By node."""
    _check_reachable(address)
    try:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # The tasks reserve no GPU, since a job may hold them all, and Ray would then hide every one.
        variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        ray.init(address, logging_level="ERROR", log_to_driver=False, runtime_env={"env_vars": variables})
    except Exception as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {describe(error)} {_REMEDY}") from error

    def run_doctor() -> tuple[str, str]:
        """Ray sends a local function whole, so this also runs on a node that lacks our package."""
        import subprocess
        import sys

        command = [sys.executable, "-m", "verl_sglang_fast", "doctor", "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout, done.stderr

    try:
        task = ray.remote(num_cpus=0, max_retries=0)(run_doctor)
        answers = {
            f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
            ).remote()
            for node in ray.nodes()
            if node["Alive"]
        }
        ray.wait(list(answers.values()), num_returns=len(answers), timeout=3 * CHECK_TIMEOUT_S)
        return with_odd_versions({name: _findings(answer) for name, answer in sorted(answers.items())})
    finally:
        ray.shutdown()


def with_odd_versions(nodes: dict[str, list[Finding]]) -> dict[str, list[Finding]]:
    stacks = {name: found.detail for name, findings in nodes.items() for found in findings if found.check == VERSIONS}
    usual = next(iter(Counter(stacks.values()).most_common(1)), ("",))[0]
    odd = Finding("same versions", "failed", f"most nodes have {usual}", "Use one image on all nodes.")
    return {name: findings + [odd] * (stacks.get(name, usual) != usual) for name, findings in nodes.items()}


def _findings(answer: Any) -> list[Finding]:
    import ray

    try:
        printed, errors = ray.get(answer, timeout=1)
    except ray.exceptions.RayError as error:
        return [Finding("Ray", "failed", f"no answer from a task: {describe(error)}", "See this node's raylet log.")]
    try:
        (findings,) = json.loads(printed).values()
        return [Finding(**fields) for fields in findings]
    except ValueError:
        cause = errors.strip().rpartition("\n")[2]
        return [Finding("package", "failed", cause, "Install verl-sglang-fast on this node, for Ray's Python.")]


def _check_reachable(address: str) -> None:
    """Ray would retry for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
            raise ValueError("it is not a HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot reach Ray at {address}: {error}. {_REMEDY}") from error
