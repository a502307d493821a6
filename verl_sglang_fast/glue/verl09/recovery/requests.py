"""Send a request again if its engine is lost. verl would count it as a failed sample, and train without it.

verl's balancer is left as it is: a replica keeps its share, which goes to the others while it is away.
See https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/rollout/llm_server.py
"""

from __future__ import annotations

import asyncio
import functools
import time
import zlib
from typing import TYPE_CHECKING, Any

from verl_sglang_fast.errors import EngineLost
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.names import ROLLOUT, is_ours

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from verl.workers.rollout.replica import TokenOutput

_POLL_S = 0.25
_SHUNNED_S = 5.0
"""For so long, the directory may still list a replica that has just failed."""
_TOKENS_SHOWN = 16


async def acquire_lasting_server(
    verls_acquire: Function, client: object, *args: object, **kwargs: object
) -> tuple[str, ActorHandle | _LastingServer]:
    acquired = await verls_acquire(client, *args, **kwargs)
    if not is_ours(client, f"config.{ROLLOUT}"):
        return acquired
    server_id, server = acquired
    request_id = args[0] if args else kwargs["request_id"]
    return server_id, _LastingServer(server, str(request_id))


class _LastingServer:
    """In place of a server's handle, for one call of `generate.remote`."""

    def __init__(self, server: ActorHandle, sample: str) -> None:
        """`sample` is the same in all turns of a conversation."""
        self._server = server
        self._sample = sample
        self.generate = self

    def __getattr__(self, name: str) -> object:
        return getattr(self._server, name)

    async def remote(self, *, request_id: str, **arguments: Any) -> TokenOutput:
        from ray.exceptions import RayActorError

        server = self._server
        while True:
            sent = time.monotonic()
            try:
                return await server.generate.remote(request_id=request_id, **arguments)
            except (RayActorError, EngineLost) as error:
                replica = server._actor_id.hex()
                if replica not in await _substitutes():  # a teacher, for example
                    raise
                if isinstance(error, RayActorError):
                    prompt = _describe(arguments["prompt_ids"])
                    _directory().note_lost_request.remote(replica, self._sample, time.monotonic() - sent, prompt)
            server = await self._in_place_of(replica)
            request_id += "+"  # SGLang refuses an id that it is still running

    async def _in_place_of(self, lost: str) -> ActorHandle:
        shunned_until = time.monotonic() + _SHUNNED_S
        while True:
            shunned = lost if time.monotonic() < shunned_until else None
            substitutes = await _substitutes()
            found = [(replica, name) for replica, name in substitutes.items() if name and replica != shunned]
            if found:  # all turns of a conversation take the same one, which has their prefix
                return _server_called(*found[zlib.crc32(self._sample.encode()) % len(found)])
            await asyncio.sleep(_POLL_S)


async def _substitutes() -> dict[str, str | None]:
    """Thousands of requests may be waiting, so they share each answer."""
    try:
        answer = _ask(asyncio.get_running_loop(), int(time.monotonic() / _POLL_S))
    except ValueError:  # there is no directory before the first replica's launch
        return {}
    return await asyncio.shield(answer)


@functools.lru_cache(maxsize=1)
def _ask(loop: asyncio.AbstractEventLoop, period: int) -> asyncio.Future[dict[str, str | None]]:
    return asyncio.wrap_future(_directory().substitutes.remote().future(), loop=loop)


@functools.cache
def _directory() -> ActorHandle:
    import ray

    from verl_sglang_fast.glue.verl09.recovery.directory import NAME

    return ray.get_actor(NAME)


@functools.cache
def _server_called(replica: str, name: str) -> ActorHandle:
    import ray

    return ray.get_actor(name)


def _describe(prompt: list[int]) -> str:
    return f"{len(prompt):,} tokens that end in {list(prompt[-_TOKENS_SHOWN:])}"
