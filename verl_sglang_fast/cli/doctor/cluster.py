"""Run the checks on every node of a Ray cluster, in the environment that its workers get."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Callable
from urllib.parse import urlsplit

from verl_sglang_fast.cli.doctor.checks import CANNOT_START, VERSIONS, as_ray_starts_it, findings_of
from verl_sglang_fast.cli.doctor.findings import CHECK_TIMEOUT_S, Finding, last_line
from verl_sglang_fast.cli.doctor.links import Node, check_links
from verl_sglang_fast.errors import ConfigError, describe

_REMEDY = "Give the head's HOST:PORT, as for `ray start --address`, or auto, and run this on a node of the cluster."


def check_cluster(address: str, py_executable: str | None = None) -> dict[str, list[Finding]]:
    """By node. Under `ray job submit`, the workers also get that job's working_dir and variables."""
    _check_reachable(address)
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # as in verl, or Ray would pick a py_executable itself
    try:
        import ray

        # The tasks reserve no GPU, since a job may hold them all, and Ray would then hide every one.
        variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        ray.init(address, logging_level="ERROR", log_to_driver=False, runtime_env={"env_vars": variables})
    except Exception as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {describe(error)} {_REMEDY}") from error
    try:
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = {f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": node["NodeID"] for node in alive}
        found = _failures_to_start(nodes, py_executable) if py_executable else {}
        found.update(_check_workers({name: nodes[name] for name in nodes if name not in found}, py_executable))
        failed = set()
        for findings in found.values():
            failed |= {each.check for each in findings if each.status == "failed"}
        if len(nodes) > 1 and not failed & {"Python", "Ray", "package"}:
            places = [
                Node(name, nodes[name], node["NodeManagerAddress"]) for name, node in zip(nodes, alive, strict=True)
            ]
            links = check_links(places, {"py_executable": py_executable} if py_executable else {})
            found = {name: [*findings, *links] for name, findings in found.items()}
        return with_odd_versions(dict(sorted(found.items())))
    finally:
        ray.shutdown()


def with_odd_versions(nodes: dict[str, list[Finding]]) -> dict[str, list[Finding]]:
    stacks = {}
    for name, findings in nodes.items():
        for found in findings:
            if found.check == VERSIONS:
                stacks[name] = found.detail
    commonest = Counter(stacks.values()).most_common(1)
    usual = commonest[0][0] if commonest else ""
    odd = Finding("same versions", "failed", f"most nodes have {usual}", "Use one image on all nodes.")
    marked = {}
    for name, findings in nodes.items():
        marked[name] = findings if stacks.get(name, usual) == usual else [*findings, odd]
    return marked


def _failures_to_start(nodes: dict[str, str], py_executable: str) -> dict[str, list[Finding]]:
    """Ray would retry a worker that cannot start, and keep the cause in that node's log."""
    import ray

    same_ray = (
        f"import ray, sys; sys.exit(ray.__version__ != {ray.__version__!r} and "
        f"'it has Ray ' + ray.__version__ + ', and the cluster has {ray.__version__}')"
    )
    command = as_ray_starts_it(py_executable)

    def try_it() -> tuple[int, str]:
        import subprocess

        import ray

        # Ray's own script, since uv may look for its project from the script's folder.
        worker = f"{ray.__path__[0]}/_private/workers/default_worker.py"
        done = subprocess.run([*command, worker, "--help"], capture_output=True, text=True)
        if not done.returncode:
            done = subprocess.run([*command, "-"], input=same_ray, capture_output=True, text=True)
        return done.returncode, done.stderr

    def failures(status: int, errors: str) -> list[Finding]:
        return [Finding("Python", "failed", last_line(errors, f"status {status}"), CANNOT_START)] if status else []

    return {name: found for name, found in _on_each(nodes, try_it, failures, {}).items() if found}


def _check_workers(nodes: dict[str, str], py_executable: str | None) -> dict[str, list[Finding]]:
    def run_doctor() -> tuple[str, str]:
        import os
        import subprocess
        import sys
        import tempfile

        # It must import what this worker would. Ray has added the driver's directory, and not the worker's own.
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-m", "verl_sglang_fast", "doctor", "--json"]
        with tempfile.TemporaryDirectory() as empty:
            done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=empty)
        return done.stdout, done.stderr

    return _on_each(nodes, run_doctor, findings_of, {"py_executable": py_executable} if py_executable else {})


def _on_each(
    nodes: dict[str, str],
    function: Callable[[], tuple[object, ...]],
    judge: Callable[..., list[Finding]],
    runtime_env: dict[str, str],
) -> dict[str, list[Finding]]:
    """`function` must be a local one. Ray sends those whole, so they also run on a node that lacks our package."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0, runtime_env=runtime_env)(function)
    answers = {
        name: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for name, node in nodes.items()
    }
    if answers:
        ray.wait(list(answers.values()), num_returns=len(answers), timeout=3 * CHECK_TIMEOUT_S)
    found = {}
    for name, answer in answers.items():
        try:
            found[name] = judge(*ray.get(answer, timeout=1))
        except ray.exceptions.RayError as error:
            detail = f"no answer from a task: {describe(error)}"
            found[name] = [Finding("Ray", "failed", detail, "See this node's raylet log.")]
    return found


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
