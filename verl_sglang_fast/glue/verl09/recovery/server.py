"""A server that Ray starts again under the same handle and name, which all of verl therefore keeps."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray
from verl.workers.rollout.replica import TokenOutput

from verl_sglang_fast.errors import EngineLost
from verl_sglang_fast.glue.sglang import seams as sglang
from verl_sglang_fast.glue.verl.stack import is_available
from verl_sglang_fast.glue.verl09.fixes.oldest_version import OLDEST
from verl_sglang_fast.glue.verl09.recovery.probes import Health
from verl_sglang_fast.glue.verl09.rollout.server import FastHttpServer
from verl_sglang_fast.processes import EngineProcesses

if TYPE_CHECKING:
    from ray.actor import ActorClass, ActorHandle

_PROBES = "probes"
"""A thread of their own, so that they wait neither for a launch nor behind requests."""
_REFRESH_S = 60.0
_NEWEST = "global_steps"
"""In a response's `extra_fields`."""


class WatchedHttpServer(FastHttpServer):
    def __init__(self, stored: list[ray.ObjectRef]) -> None:
        super().__init__(**ray.get(stored[0]))
        self._processes = EngineProcesses.of_this_server()
        self._refreshed_at = 0.0
        self._sees_progress = is_available(sglang.PROGRESS)
        self._progress = (0.0, time.monotonic())
        """SGLang's time of its last output, and ours of when it last had no reason to produce more."""
        self._is_launched = self._is_open = False
        self._ahead_of: int | None = None

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        await self._launch(master_address, master_port, {})
        self._is_open = True

    async def launch_again(self, master_address: str | None, master_port: int | None, sizes: dict[str, object]) -> None:
        """It generates only after `open`."""
        await self._launch(master_address, master_port, sizes)

    async def open(self, pid: int, version: int | None, is_ahead: bool) -> None:
        """After a sync to the server that had this `pid`. Weights that are ahead lie between `version` and the next."""
        if pid != self._processes.server.pid:
            raise EngineLost("the engine has died since its sync")
        if version is not None:
            self.global_steps = version
        self._ahead_of = version if is_ahead else None
        self._is_open = True

    async def generate(self, *args: object, **kwargs: object) -> TokenOutput:
        if not self._is_open:
            raise EngineLost("this engine has been restarted, and has no weights yet")
        output = await super().generate(*args, **kwargs)
        if self._ahead_of is not None and output.extra_fields.get(_NEWEST) == self._ahead_of:
            output.extra_fields |= {OLDEST: self._ahead_of, _NEWEST: self._ahead_of + 1}
        return output

    @ray.method(concurrency_group=_PROBES)
    async def health(self) -> Health:
        now = time.monotonic()
        if now - self._refreshed_at > _REFRESH_S:
            self._refreshed_at = now if self._is_launched else 0.0
            self._processes = self._processes.refreshed()
        context = ray.get_runtime_context()
        processes = self._processes
        ended = [process.ending() for process in processes.ended()]
        stopped = [f"{process} is stopped" for process in processes.stopped()]
        return Health(context.get_actor_name(), context.get_node_id(), processes, ended, stopped, self._silent_s(now))

    async def _launch(self, master_address: str | None, master_port: int | None, sizes: dict[str, object]) -> None:
        await self.launch_with(master_address, master_port, sizes)
        self._is_launched = True

    def _silent_s(self, now: float) -> float:
        """SGLang reports after each forward pass, also in a long prefill that gives no token yet."""
        if not (self._sees_progress and self._is_launched and self.node_rank == 0):
            return 0.0
        manager = self.tokenizer_manager
        if manager.is_pause or not manager.rid_to_state or manager.last_receive_tstamp != self._progress[0]:
            self._progress = (manager.last_receive_tstamp, now)
        return now - self._progress[1]


@dataclass
class ServerClass:
    """In place of Ray's class of the actor. Ray drops large arguments after the first start, so we keep them.

    See https://github.com/ray-project/ray/issues/53727
    """

    restarts: bool
    stored: list[ray.ObjectRef]
    chosen: dict[str, object] | None = None

    def options(self, **chosen: object) -> ServerClass:
        return ServerClass(self.restarts, self.stored, chosen)

    def remote(self, **arguments: object) -> ActorHandle:
        self.stored.append(ray.put(arguments))
        chosen = {**(self.chosen or {}), "max_restarts": -1 if self.restarts else 0}
        return _Actor.options(**chosen).remote(self.stored[-1:])


_Actor: ActorClass = ray.remote(concurrency_groups={_PROBES: 2})(WatchedHttpServer)
