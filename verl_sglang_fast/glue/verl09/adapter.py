"""The rollout object in each of verl's trainer workers."""

from __future__ import annotations

import time
from typing import Any

import torch
from verl.utils.device import get_device_id
from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.glue.sglang_client import SGLangClient
from verl_sglang_fast.layout.learn import Weights
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.sender import Sender, SyncReport
from verl_sglang_fast.sender.trainer import Trainer


class FastServerAdapter(ServerAdapter):
    """Behaves as verl's own adapter until its replica calls `connect`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fast: tuple[Sender, SGLangClient] | None = None
        self._server: Any = None
        self._wake_s: dict[tuple[str, ...], float] = {}
        self._sync_s = 0.0
        self._report: SyncReport | None = None

    def connect(self, trainer: Trainer | NotDirect, host: str, port: int, server: Any) -> None:
        """A collective over all trainer ranks, before the engine first sleeps. `server` is its Ray actor."""
        client = SGLangClient(host, port)
        engine_size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        options = Options.from_custom(self.config.custom)
        sender = Sender(trainer, client, engine_size, options, torch.device(get_device_id()))
        sender.prepare()
        self._fast, self._server = (sender, client), server

    async def resume(self, tags: list[str]) -> None:
        if self.sleep_level == 1:
            # The weights never slept. verl allows for that only under the name "sglang".
            tags = [tag for tag in tags if tag != "weights"]
        if not tags:  # to SGLang, no tags means all of them
            return
        started = time.perf_counter()
        if self._fast is None:
            await super().resume(tags)
        elif self.rollout_rank == 0 and self.config.free_cache_engine:
            self._fast[1].resume(tags)
        self._wake_s[tuple(tags)] = time.perf_counter() - started

    async def release(self) -> None:
        if self._fast is None:
            await super().release()
        elif self.rollout_rank == 0 and self.config.free_cache_engine:
            self._fast[1].release(["kv_cache", "weights"])

    async def update_weights(self, weights: Weights, global_steps: int | None = None, **kwargs: Any) -> None:
        started = time.perf_counter()
        if self._fast is None:
            await super().update_weights(weights, global_steps=global_steps, **kwargs)
        else:
            self._report = self._fast[0].sync(weights)
            if self.rollout_rank == 0 and global_steps is not None:
                await self._server.set_global_steps.remote(global_steps)
        self._sync_s = time.perf_counter() - started

    def last_switch(self) -> tuple[float, float, SyncReport | None]:
        """Seconds spent waking around the last sync, seconds of that sync, and its report if it was ours."""
        return sum(self._wake_s.values()), self._sync_s, self._report
