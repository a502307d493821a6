"""Notice that one of verl's workers has died, which nothing can replace. A busy one only answers late."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import ray
from ray.exceptions import RayActorError

from verl_sglang_fast.errors import Unrecoverable

if TYPE_CHECKING:
    from ray.actor import ActorHandle

_PING_EVERY_S = 5.0
_ANSWER_S = 3.0


class WorkerWatch:
    """The driver would not notice until its next call, and it may generate for an hour before that."""

    def __init__(self, workers_by_name: Callable[[], Mapping[str, ActorHandle]]) -> None:
        self._workers_by_name = workers_by_name
        self._pings: dict[ray.ObjectRef, str] = {}
        self._pinged_at = 0.0

    def look(self) -> None:
        dead = _take_answers(self._pings, timeout_s=0)
        if dead is not None:
            raise Unrecoverable(dead)
        if time.monotonic() - self._pinged_at > _PING_EVERY_S:
            self._pinged_at = time.monotonic()
            busy = set(self._pings.values())
            self._pings |= _ping({name: each for name, each in self._workers_by_name().items() if name not in busy})


def find_dead(workers: Mapping[str, ActorHandle]) -> str | None:
    """A sentence about the first."""
    return _take_answers(_ping(workers), _ANSWER_S)


def _ping(workers: Mapping[str, ActorHandle]) -> dict[ray.ObjectRef, str]:
    return {worker.__ray_ready__.remote(): name for name, worker in workers.items()}


def _take_answers(pings: dict[ray.ObjectRef, str], timeout_s: float) -> str | None:
    answered = ray.wait(list(pings), num_returns=len(pings), timeout=timeout_s)[0] if pings else []
    for ping in answered:
        name = pings.pop(ping)
        try:
            ray.get(ping)
        except RayActorError as error:
            return f"{name} has died. Resume the job from its last checkpoint. {error}"
    return None
