"""Watch one replica, and start it again on dummy weights when it fails. Its group then gives it the real ones."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import ray
from ray.exceptions import ActorUnavailableError, RayActorError

from verl_sglang_fast.errors import EngineLost, Unrecoverable, describe
from verl_sglang_fast.glue.verl09.recovery import limits
from verl_sglang_fast.glue.verl09.recovery.directory import directory
from verl_sglang_fast.glue.verl09.recovery.probes import PROBE_EVERY_S, Health, Server, end_processes, find_fault
from verl_sglang_fast.glue.verl09.recovery.threads import repeat
from verl_sglang_fast.log import log_block, logger
from verl_sglang_fast.processes import LastError

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from verl_sglang_fast.glue.verl09.rollout.adapter import ReplicaInfo
    from verl_sglang_fast.glue.verl09.rollout.replica import FastReplica

T = TypeVar("T")

_REPORTS_S = 3.0
"""Within this time, the requests that a crash has ended are in the directory."""
_crashes: list[tuple[str, int]] = []
"""Of all replicas, by their ids and the numbers of their starts."""


@dataclass(eq=False)
class Start:
    """One run of a replica's engine. Each field changes once."""

    number: int
    servers: list[Server] = field(default_factory=list)
    infos: list[ReplicaInfo] | None = None
    """For each of its workers, once SGLang is up."""
    is_joined: bool = False
    """Its workers know it."""
    is_open: bool = False
    """It has had a sync."""
    fault: str | None = None
    has_ended: bool = False
    """Its processes are gone."""

    @property
    def is_up(self) -> bool:
        return self.infos is not None and self.fault is None


class Keeper:
    def __init__(self, replica: FastReplica, owner: weakref.ref[object]) -> None:
        self.replica = replica
        self.name = f"replica {replica.replica_rank}"
        self.start = Start(0, replica.first_servers, replica.first_infos, is_joined=True)
        self.is_paused = False
        """verl has aborted its requests, and has not let it go on."""
        self.has_crashed = False
        """Its last fault was an error of the engine's own."""
        self._id = replica.server_handle._actor_id.hex()
        self._options = replica.first_infos[0].options
        self._limit = limits.RestartLimit(self._options.max_restarts)
        self._has_served = False
        self._failed_at = 0.0
        self._may_start = True
        self._turn = threading.Lock()
        repeat(self.name, owner, self._look)

    @property
    def is_serving(self) -> bool:
        start = self.start
        return start.is_up and start.is_open

    @property
    def is_settled(self) -> bool:
        """Its GPU memory will not change, unless it fails."""
        start = self.start
        return start.is_up or (start.has_ended and not self._may_start)

    def allow_start(self, allowed: bool) -> None:
        """Beside the trainer, the GPUs have room only while the engines generate."""
        with self._turn:
            self._may_start = allowed

    def fail(self, start: Start, fault: str) -> None:
        if start.fault is None:
            start.fault = fault
            self._failed_at = time.monotonic() if start.is_open else self._failed_at

    async def unless_lost(self, call: Callable[[], Awaitable[T]]) -> T | None:
        """Make a call to its servers, if they are there."""
        start = self.start
        if not (start.is_up and start.is_joined):
            return None
        limit_s = 2 * self._options.timeout_s
        try:
            return await asyncio.wait_for(call(), limit_s)
        except TimeoutError:
            self.fail(start, f"it has not answered for {limit_s:g} s (twice timeout_s)")
        except Exception as error:
            fault = start.fault or await asyncio.to_thread(find_fault, start.servers, self._options.timeout_s)
            if fault is None and not isinstance(error, RayActorError | EngineLost):
                raise
            self.fail(start, fault or describe(error))
        return None

    async def open(self, start: Start, version: int | None, is_ahead: bool) -> None:
        """After a sync to that start."""

        async def let_requests_in() -> None:
            if self.is_paused:
                await self.replica.server_handle.abort_all_requests.remote()
            pids = [server.health.processes.server.pid for server in start.servers]
            await asyncio.gather(
                *(s.handle.open.remote(pid, version, is_ahead) for s, pid in zip(start.servers, pids, strict=True))
            )
            name = start.servers[0].health.name
            await directory().note_open.remote(self._id, start.number, name, self.replica.is_standalone)
            start.is_open = self._has_served = True

        if start is self.start:
            await self.unless_lost(let_requests_in)
        if start.is_open and start.number:
            seconds = time.monotonic() - self._failed_at
            logger.info("sglang_fast: %s generates again, %.1f s after its fault was found", self.name, seconds)

    def _look(self) -> None:
        start = self.start
        if not start.has_ended:
            fault = start.fault or find_fault(start.servers, self._options.timeout_s)
            if fault is None:
                return
            self._end(start, fault)
        with self._turn:
            if not self._may_start:
                return
            self.start = Start(start.number + 1)
        self._launch(self.start)

    def _end(self, start: Start, fault: str) -> None:
        self.fail(start, fault)
        directory().note_failure.remote(self._id, start.number)
        error = end_processes(start.servers)
        self.has_crashed = error.is_crash
        lines = {"cause": fault, "its last error": error.text or "its log shows none"}
        try:
            count = self._take_restart(start, error)
        except Unrecoverable as why:
            log_block(f"{self.name} has failed, and will not restart", lines, logging.ERROR)
            raise Unrecoverable(f"{self.name} has failed ({error.gist or fault}). {why}") from None
        log_block(f"{self.name} has failed, and restarts ({count})", lines, logging.WARNING)
        start.has_ended = True

    def _take_restart(self, start: Start, error: LastError) -> str:
        if not self._has_served:
            raise Unrecoverable("It has never had a sync, so a restart would most likely fail in the same way.")
        if error.is_crash:
            _crashes.append((self._id, start.number))
            if len(_crashes) >= limits.CRASHES_OF_A_REQUEST:
                time.sleep(_REPORTS_S)
                asked = directory().prompts_lost_often.remote(_crashes, limits.CRASHES_OF_A_REQUEST)
                limits.refuse_deadly_requests(ray.get(asked))
        return self._limit.take(time.monotonic())

    def _launch(self, start: Start) -> None:
        start.servers = [Server(handle, self._once_restarted(handle)) for handle in self.replica.servers]
        pool = ThreadPoolExecutor(1)
        launching = pool.submit(asyncio.run, self.replica.launch_again(start.servers))
        pool.shutdown(wait=False)
        fault = None
        while fault is None and not launching.done():
            time.sleep(PROBE_EVERY_S / 4)
            fault = find_fault(start.servers, self._options.timeout_s)
        if fault is None:
            error = launching.exception()
            if error:
                fault = f"it could not start: {describe(getattr(error, 'cause', error))}"
        if fault is None:
            start.infos = launching.result()
        else:
            self.fail(start, fault)

    def _once_restarted(self, server: ActorHandle) -> Health:
        deadline = time.monotonic() + self._options.timeout_s
        while time.monotonic() < deadline:
            try:
                health: Health = ray.get(server.health.remote(), timeout=self._options.timeout_s)
            except ActorUnavailableError:
                time.sleep(PROBE_EVERY_S / 4)
            else:
                return health
        raise Unrecoverable(f"Ray has not started the server of {self.name} again within timeout_s.")


def watch_without_restarts(replica: FastReplica, name: str, timeout_s: float) -> None:
    """For an engine that gets no syncs. verl would go on without the samples that need it."""
    servers = replica.first_servers

    def look() -> None:
        fault = find_fault(servers, timeout_s)
        if fault is not None:
            error = end_processes(servers).text or "its log shows none"
            log_block(f"{name} has failed", {"cause": fault, "its last error": error}, logging.ERROR)
            raise Unrecoverable(f"{name} has failed ({fault}), and only the policy's engines are restarted.")

    repeat(name, weakref.ref(replica), look)
