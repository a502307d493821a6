"""One actor for each job, from which any process can learn which replicas generate.

It knows a replica by the id and the name of its first server. A handle would make it import SGLang.
"""

from __future__ import annotations

import functools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

if TYPE_CHECKING:
    from ray.actor import ActorHandle

NAME = "sglang_fast_directory"


@dataclass
class _Entry:
    name: str
    is_standalone: bool
    opened: int
    """The number of its last start that got weights."""
    failed: int = -1
    failed_at: float = 0.0


class Directory:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lost: dict[tuple[str, int], set[str]] = defaultdict(set)
        """For a start of a replica, the requests that were running when it failed."""
        self._prompts: dict[str, str] = {}

    def note_open(self, replica: str, start: int, name: str, is_standalone: bool) -> None:
        self._entries.setdefault(replica, _Entry(name, is_standalone, start)).opened = start

    def note_failure(self, replica: str, start: int) -> None:
        if replica in self._entries:
            self._entries[replica].failed = start
            self._entries[replica].failed_at = time.monotonic()

    def note_lost_request(self, replica: str, request: str, age_s: float, prompt: str) -> None:
        entry = self._entries.get(replica)
        if entry and (entry.opened > entry.failed or time.monotonic() - age_s < entry.failed_at):
            self._lost[replica, entry.opened].add(request)
            self._prompts[request] = prompt

    def substitutes(self) -> dict[str, str | None]:
        """For each replica, its name if it can take another's requests.

        Beside standalone replicas, those on the trainer's GPUs may pause for good at any time.
        """
        standalone = any(entry.is_standalone for entry in self._entries.values())
        names = {}
        for replica, entry in self._entries.items():
            can_take = entry.opened > entry.failed and entry.is_standalone == standalone
            names[replica] = entry.name if can_take else None
        return names

    def prompts_lost_often(self, starts: list[tuple[str, int]], times: int) -> list[str]:
        counts = Counter(request for start in starts for request in self._lost[start])
        return [self._prompts[request] for request, count in counts.items() if count >= times]


@functools.cache
def directory_of(job_id: str) -> ActorHandle:
    """It starts the actor, which lasts as long as this process."""
    return ray.remote(Directory).options(name=NAME, num_cpus=0, get_if_exists=True).remote()


def directory() -> ActorHandle:
    return directory_of(ray.get_runtime_context().get_job_id())
