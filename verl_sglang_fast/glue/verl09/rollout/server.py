"""verl's actor for one node of an SGLang engine, with sleep as the budget chose it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from verl.utils.device import get_visible_devices_keyword
from verl.workers.rollout.replica import RolloutMode, TokenOutput
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.seam import STANDALONE
from verl_sglang_fast.glue.sglang import plugin
from verl_sglang_fast.glue.sglang import seams as sglang
from verl_sglang_fast.glue.sglang.abort import abort_quickly
from verl_sglang_fast.glue.sglang.arguments import make_server_args, with_our_server_args
from verl_sglang_fast.glue.sglang.requests import Requests
from verl_sglang_fast.glue.sglang.scheduler import STATE_POOL_KEY
from verl_sglang_fast.glue.verl.stack import is_available
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.fixes.engine_crash import die_with_the_schedulers
from verl_sglang_fast.glue.verl09.fixes.heap import freeze_with_garbage
from verl_sglang_fast.glue.verl09.fixes.oldest_version import OLDEST
from verl_sglang_fast.glue.verl09.fixes.routes import with_decoded_routes
from verl_sglang_fast.glue.verl09.rollout.workers import gpus_of
from verl_sglang_fast.memory.job import GIB

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

LAUNCH_KEY = "_sglang_fast_launch"
"""verl builds this actor itself, so the replica's decisions travel in `rollout.custom`."""


@dataclass(frozen=True)
class _ServerArgsFactory:
    """Stands in for `ServerArgs` while verl launches a server, since SGLang's is read-only once it is made.

    It is a dataclass because verl lists the fields of one, which `ServerArgs` has ceased to be.
    See https://github.com/sgl-project/sglang/pull/38753
    """

    sleep: str

    def __call__(self, **arguments: object) -> ServerArgs:
        # verl forces the backup on, after it has merged engine_kwargs: https://github.com/verl-project/verl/pull/3860
        arguments["enable_weights_cpu_backup"] = self.sleep == "backup"
        arguments["enable_draft_weights_cpu_backup"] = self.sleep != "keep"  # a draft is small, and keeps its own
        return make_server_args(**arguments)


class FastHttpServer(SGLangHttpServer):
    rollout_mode: RolloutMode
    global_steps: int | None
    _requests: Requests | None = None
    """Only where the engine has GPUs of its own."""

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        await self.launch_with(master_address, master_port, {})

    async def launch_with(self, master_address: str | None, master_port: int | None, sizes: dict[str, object]) -> None:
        """`sizes` are SGLang's arguments that take the place of the budget's."""
        launch = await self.config.custom[LAUNCH_KEY].launch(self.workers)
        engine_kwargs = self.config.engine_kwargs
        engine_kwargs["sglang"] = with_our_server_args(
            {**(engine_kwargs.get("sglang") or {}), **launch.arguments, **sizes}
        )
        self._keeps_weights = launch.options.sleep == "keep"
        self._timeout_s = launch.options.timeout_s
        if launch.uneven or sizes:
            # It refuses ranks whose free memory differs. See https://github.com/verl-project/verl/pull/1105
            os.environ.setdefault("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")
        # If workers see all GPUs, verl counts the engine's from the replica's number, and may hit other workers'.
        # The call also waits for their head start, which must not run while SGLang measures the GPUs' memory.
        os.environ[get_visible_devices_keyword()] = await gpus_of(self.workers)
        self.base_gpu_id = 0
        die_with_the_schedulers()
        plugin.enable()
        with seams.SERVER_ARGS.replaced(_ServerArgsFactory(launch.options.sleep)):
            await super().launch_server(master_address, master_port)
        if self.node_rank == 0 and self.rollout_mode == RolloutMode.STANDALONE and is_available(STANDALONE):
            self._requests = Requests(self.tokenizer_manager, keeps_cache=launch.options.in_flight == "continue")
        freeze_with_garbage()  # the job's start waits for this

    async def generate(self, *args: object, **kwargs: object) -> TokenOutput:
        server = with_decoded_routes(self) if self.config.enable_rollout_routing_replay else self
        if self._requests is None:
            return await SGLangHttpServer.generate(server, *args, **kwargs)
        await self._requests.wait_for_admission()
        oldest = self.global_steps
        output = await SGLangHttpServer.generate(server, *args, **kwargs)
        output.extra_fields[OLDEST] = oldest
        return output

    async def hold_new_requests(self, version: int | None) -> None:
        """Running requests get `version` as their newest from now, since one may end just after the commit."""
        assert self._requests is not None
        await self._requests.hold()
        self._version_before = self.global_steps
        if version is not None:
            self.global_steps = version

    async def admit_new_requests(self, has_new_weights: bool) -> None:
        assert self._requests is not None
        if not has_new_weights:
            self.global_steps = self._version_before
        await self._requests.admit()

    async def take_longest_pause(self) -> float:
        return self._requests.take_longest_pause() if self._requests else 0.0

    async def sleep(self) -> None:
        if self.config.free_cache_engine:
            await self._wait_until_idle()
        if self._keeps_weights:
            await self.release_kv_cache()
        else:
            await super().sleep()

    async def abort_all_requests(self, *args: object, **kwargs: object) -> None:
        if self._requests is not None:
            self._requests.begin_pause()
        if self.node_rank == 0 and is_available(sglang.QUICK_ABORT):
            await abort_quickly(self.tokenizer_manager)
        await super().abort_all_requests(*args, **kwargs)
        await self._wait_until_idle()  # verl next frees the KV cache, or the sync flushes it

    async def resume_generation(self) -> None:
        await super().resume_generation()
        if self._requests is not None:
            self._requests.note_progress()

    async def wake_up(self) -> None:
        if self._keeps_weights and self.rollout_mode == RolloutMode.COLOCATED:
            await self.resume_kv_cache()
        else:
            await super().wake_up()

    async def allocated(self) -> tuple[int, int, int]:
        """One rank's bytes: its weights and its cache, to a hundredth of a GiB, and its token table."""
        state = (await self.tokenizer_manager.get_internal_state())[0]
        table = 4 * state.get("effective_max_running_requests_per_dp", 0) * self.tokenizer_manager.context_len
        cache = state["memory_usage"]["kvcache"] + state.get(STATE_POOL_KEY, 0)
        return int(state["memory_usage"]["weight"] * GIB), int(cache * GIB), table

    async def cache_tokens(self) -> int:
        return int((await self.tokenizer_manager.get_internal_state())[0]["memory_usage"]["token_capacity"])

    async def _wait_until_idle(self) -> None:
        """The scheduler sends its last response a step or two before it is idle, and dies of a sleep until then.

        A flush with a time limit is the one request that waits for that. Sleep and a sync empty the cache anyway.
        """
        if self.node_rank != 0 or not sglang.FLUSH_WHEN_IDLE.exists:
            return
        if not (await self.tokenizer_manager.flush_cache(timeout_s=self._timeout_s)).success:
            raise SyncError(
                f"SGLang is still generating after {self._timeout_s:g} s, so it cannot sleep or take new weights. "
                "Stop whatever else sends it requests, or raise timeout_s."
            )
