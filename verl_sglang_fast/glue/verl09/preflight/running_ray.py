"""Give the job's variables to its actors where the driver has called `ray.init` itself.

verl passes `ray_kwargs.ray_init.runtime_env` to Ray only if it is the one to start it.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray

from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl09.variables import ALL

if TYPE_CHECKING:
    from ray.actor import ActorClass, ActorHandle


def with_our_variables(run_ppo: Function, variables: object, *args: object, **kwargs: object) -> object:
    """verl's first actor gets those of ours, and all others inherit them from it."""
    if not (ray.is_initialized() and isinstance(variables, Mapping)):
        return run_ppo(*args, **kwargs)
    ours = {name: str(value) for name, value in variables.items() if name in ALL}
    call = inspect.signature(run_ppo).bind(*args, **kwargs)
    call.arguments["task_runner_class"] = _WithVariables(call.arguments["task_runner_class"], ours, {})
    return run_ppo(*call.args, **call.kwargs)


class _WithVariables:
    """Stands in for one of Ray's actor classes."""

    def __init__(self, actor_class: ActorClass, variables: dict[str, str], options: dict[str, Any]) -> None:
        self._actor_class = actor_class
        self._variables = variables
        self._options = options

    def options(self, **options: object) -> _WithVariables:
        return _WithVariables(self._actor_class, self._variables, {**self._options, **options})

    def remote(self, *args: object, **kwargs: object) -> ActorHandle:
        environment = dict(self._options.get("runtime_env") or {})
        environment["env_vars"] = {**environment.get("env_vars", {}), **self._variables}
        return self._actor_class.options(**{**self._options, "runtime_env": environment}).remote(*args, **kwargs)
