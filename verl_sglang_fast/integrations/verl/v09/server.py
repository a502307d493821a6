"""verl's actor for one node of an SGLang engine, with sleep as the budget chose it."""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

from sglang.srt.entrypoints.http_server import Engine
from verl.workers.rollout.replica import RolloutMode, TokenOutput
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

from verl_sglang_fast.integrations.sglang.client import with_our_server_args
from verl_sglang_fast.integrations.sglang.scheduler import run_scheduler_process
from verl_sglang_fast.integrations.verl.v09.routes import with_decoded_routes
from verl_sglang_fast.memory.job import GIB

LAUNCH_KEY = "_sglang_fast_launch"
"""verl builds this actor itself, so the replica's decisions travel in `rollout.custom`."""


class FastHttpServer(SGLangHttpServer):
    rollout_mode: Any

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        tuning, number = self.config.custom[LAUNCH_KEY]
        launch, engine_kwargs = await tuning.launch(number), self.config.engine_kwargs
        engine_kwargs["sglang"] = with_our_server_args({**(engine_kwargs.get("sglang") or {}), **launch.arguments})
        self._keeps_weights = launch.options.sleep == "keep"
        if launch.uneven:
            os.environ.setdefault("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")
        launch_subprocesses = Engine._launch_subprocesses

        def with_our_backup(server_args: Any, **kwargs: Any) -> Any:
            # verl forces the backup on after it has merged engine_kwargs. A draft model is small, and keeps its own.
            server_args.enable_weights_cpu_backup = launch.options.sleep == "backup"
            server_args.enable_draft_weights_cpu_backup = launch.options.sleep != "keep"
            kwargs["run_scheduler_process_func"] = run_scheduler_process
            return launch_subprocesses(server_args=server_args, **kwargs)

        with mock.patch.object(Engine, "_launch_subprocesses", with_our_backup):
            await super().launch_server(master_address, master_port)

    async def generate(self, *args: Any, **kwargs: Any) -> TokenOutput:
        server = with_decoded_routes(self) if self.config.enable_rollout_routing_replay else self
        return await SGLangHttpServer.generate(server, *args, **kwargs)

    async def sleep(self) -> None:
        await (self.release_kv_cache() if self._keeps_weights else super().sleep())

    async def wake_up(self) -> None:
        keeps = self._keeps_weights and self.rollout_mode == RolloutMode.COLOCATED
        await (self.resume_kv_cache() if keeps else super().wake_up())

    async def allocated(self) -> tuple[int, int]:
        """The bytes of one rank's weights and of its KV cache, as SGLang found them, to a hundredth of a GiB."""
        usage = (await self.tokenizer_manager.get_internal_state())[0]["memory_usage"]
        return int(usage["weight"] * GIB), int(usage["kvcache"] * GIB)
