"""Tell a replica that has failed from one that is slow, and end its processes."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_sglang_fast.errors import Unrecoverable, name_some
from verl_sglang_fast.processes import EngineProcesses, LastError

if TYPE_CHECKING:
    from ray.actor import ActorHandle

T = TypeVar("T")

PROBE_EVERY_S = 1.0
_STOPPED_S = 5.0
"""A scheduler that suspends the whole job does not resume all its processes in the same instant."""
_ENDING_S = 120.0


class Health(NamedTuple):
    """A server's answer to a probe."""

    name: str
    node: str
    processes: EngineProcesses
    ended: list[str]
    stopped: list[str]
    """Each has a sentence for each such process."""
    silent_s: float
    """For how long it has had requests and produced nothing."""


@dataclass
class Server:
    """One process of a server's actor, which Ray may start again under the same handle."""

    handle: ActorHandle
    health: Health

    def find_fault(self, timeout_s: float) -> str | None:
        fault = self._ask(timeout_s)
        if fault is None and self.health.stopped:
            time.sleep(_STOPPED_S)
            fault = self._ask(timeout_s)
        if fault is not None:
            return fault
        if self.health.ended or self.health.stopped:
            return name_some(self.health.ended or self.health.stopped)
        if self.health.silent_s > timeout_s:
            return f"it has requests, and has produced nothing for {timeout_s:g} s (timeout_s)"
        return None

    def _ask(self, timeout_s: float) -> str | None:
        server = self.health.processes.server
        answer = self.handle.health.remote()
        deadline = time.monotonic() + timeout_s
        while not ray.wait([answer], timeout=_STOPPED_S)[0]:
            if ray.get(self.on_its_node(server.is_stopped)):
                return f"its server (pid {server.pid}) is stopped"
            if time.monotonic() > deadline:
                return f"its server has not answered for {timeout_s:g} s (timeout_s)"
        try:
            health: Health | None = ray.get(answer)
        except RayActorError:
            health = None
        if health is None or health.processes.server.pid != server.pid:
            return f"its server (pid {server.pid}) has died"
        self.health = health
        return None

    def on_its_node(self, function: Callable[..., object], *args: object) -> ray.ObjectRef:
        there = NodeAffinitySchedulingStrategy(self.health.node, soft=False)
        return _call.options(scheduling_strategy=there).remote(function, *args)


def find_fault(servers: list[Server], timeout_s: float) -> str | None:
    for server in servers:
        fault = server.find_fault(timeout_s)
        if fault is not None:
            return fault if len(servers) == 1 else f"{server.health.name}: {fault}"
    return None


def end_processes(servers: list[Server]) -> LastError:
    """Their GPU memory is free when this returns."""
    left = ray.get([server.on_its_node(server.health.processes.end, _ENDING_S) for server in servers])
    if any(left):
        names = name_some([str(process) for processes in left for process in processes])
        raise Unrecoverable(f"{names} cannot be killed, so its GPU or its node is faulty. Resume on other nodes.")
    errors: list[LastError] = ray.get([server.on_its_node(server.health.processes.last_error) for server in servers])
    return min(errors, key=lambda error: (not error.text, error.is_crash))  # a kill makes the other nodes crash


def _run(function: Callable[..., T], *args: object) -> T:
    return function(*args)


_call = ray.remote(num_cpus=0)(_run)
