"""Stop a job whose driver has this package and whose Ray workers do not.

verl would load the whole trainer first, and then say only that it knows no such rollout.
"""

from __future__ import annotations

import functools

from verl_sglang_fast.errors import ConfigError, describe, name_some
from verl_sglang_fast.log import logger

# A node that is still building its environment takes longer, and the job must not fail for that.
_TIMEOUT_S = 60


def check_nodes_when_ray_starts(nodes_needed: int) -> None:
    """verl calls nothing of its own between `ray.init` and its first actor.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/trainer/main_ppo.py
    """
    import ray

    rays_init = ray.init

    @functools.wraps(rays_init)
    def init(*args: object, **kwargs: object) -> object:
        ray.init = rays_init
        context = rays_init(*args, **kwargs)
        check_nodes(nodes_needed)
        return context

    ray.init = init


def check_nodes(nodes_needed: int) -> None:
    answers = _ask_nodes()
    lacking = [f"{python} on {node}" for node, python in answers.items() if python]
    if not lacking:
        return
    message = (
        f"The driver has verl-sglang-fast, but Ray's workers do not: {name_some(lacking)} cannot import it. "
        "Install it for that Python on every node, or into the checkout that the job runs from (docs/install.md)."
    )
    if len(answers) - len(lacking) < nodes_needed:
        raise ConfigError(message)
    logger.warning("sglang_fast: %s The job will fail if Ray places a part of it there.", message)


def _ask_nodes() -> dict[str, str | None]:
    """For each node that can run an actor, its workers' Python if that is known to lack this package."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def python_without_us() -> str | None:
        """Ray sends a local function whole, so this also runs on a node that lacks our package."""
        import importlib.util
        import sys

        spec = importlib.util.find_spec("verl_sglang_fast")
        return None if spec and spec.origin else sys.executable

    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(python_without_us)
    pending = {}
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
            pending[name] = task.options(scheduling_strategy=there).remote()
    if pending:
        ray.wait(list(pending.values()), num_returns=len(pending), timeout=_TIMEOUT_S)

    answers: dict[str, str | None] = dict.fromkeys(pending)
    silent = {}
    for name, answer in pending.items():
        try:
            answers[name] = ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            silent[name] = describe(error)
    if silent:
        said = "sglang_fast: could not ask the workers on %s whether they have this package (%s). Going on."
        logger.warning(said, name_some(list(silent)), next(iter(silent.values())))
    return answers
