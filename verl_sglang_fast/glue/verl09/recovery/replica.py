"""verl's calls to a replica, which go on without its engine if that is away."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable

from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangReplica

from verl_sglang_fast.glue.verl09.recovery.groups import keeper_of
from verl_sglang_fast.glue.verl09.recovery.trainer_calls import trainer_calls


class LastingReplica(SGLangReplica):
    _cache_is_released = False

    def is_away(self) -> bool:
        found = keeper_of(self)
        return found is not None and not found[1].is_serving

    async def sleep(self) -> None:
        found = keeper_of(self)
        if found is None:
            await super().sleep()
            return
        group, keeper = found
        group.before_sleep()
        await keeper.unless_lost(super().sleep)
        group.after_sleep(keeper)

    async def wake_up(self) -> None:
        await self._unless_lost(super().wake_up)

    async def abort_all_requests(self, *args: object, **kwargs: object) -> None:
        self._note_pause(True)
        await self._unless_lost(functools.partial(super().abort_all_requests, *args, **kwargs))

    async def resume_generation(self) -> None:
        self._note_pause(False)
        await self._unless_lost(super().resume_generation)

    async def release_kv_cache(self) -> None:
        """A sync that has lost another replica is made again, from its start."""
        if not self._cache_is_released:
            await self._unless_lost(super().release_kv_cache)
        self._cache_is_released = True

    async def resume_kv_cache(self) -> None:
        await self._unless_lost(super().resume_kv_cache)
        self._cache_is_released = False

    async def clear_kv_cache(self) -> None:
        await self._unless_lost(super().clear_kv_cache)

    async def start_profile(self, **kwargs: object) -> None:
        await self._unless_lost(functools.partial(super().start_profile, **kwargs))

    async def stop_profile(self) -> None:
        await self._unless_lost(super().stop_profile)

    async def _unless_lost(self, call: Callable[[], Awaitable[object]]) -> None:
        found = keeper_of(self)
        if found:
            await found[1].unless_lost(call)
        else:
            await call()

    def _note_pause(self, is_paused: bool) -> None:
        found = keeper_of(self)
        if found:
            with trainer_calls.lock:  # or a sync in another thread might open it just now
                found[1].is_paused = is_paused
