"""SGLang's engine as verl 0.5 holds it: an object in the first trainer rank of each host, driven by an event loop."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine
from concurrent import futures
from contextlib import closing
from typing import TYPE_CHECKING

from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.sglang.arguments import LOADER
from verl_sglang_fast.glue.sglang.client import as_named_tensors
from verl_sglang_fast.glue.sglang.v04.arguments import with_our_arguments
from verl_sglang_fast.glue.sglang.v04.features import HAS_MEMORY_TAGS
from verl_sglang_fast.glue.verl.autotune.launch import Launch
from verl_sglang_fast.glue.verl.spec import RolloutSpec
from verl_sglang_fast.processes import ProcessId

if TYPE_CHECKING:
    from verl.workers.rollout.sglang_rollout.sglang_rollout import AsyncEngine


def start(
    engine_class: type[AsyncEngine], rollout: RolloutSpec, launch: Launch, **verls_arguments: object
) -> AsyncEngine:
    ours = with_our_arguments({**rollout.sglang_arguments, **launch.arguments})
    engine = engine_class(**{**verls_arguments, **ours})
    engine._need_reload = False  # otherwise its first waking would begin with a sleep, and it is asleep already
    return engine


class Request:
    """The event loop sends it and takes its answer, while another thread serves the engine."""

    def __init__(
        self,
        what: str,
        call: Coroutine[object, None, tuple[bool, str] | None],
        loop: asyncio.AbstractEventLoop,
        timeout_s: float,
    ) -> None:
        self._timeout_s = timeout_s
        self._what = what
        self._answered, signal = os.pipe()
        self._answer = asyncio.run_coroutine_threadsafe(call, loop)
        self._answer.add_done_callback(lambda _: os.close(signal))

    def fileno(self) -> int:
        return self._answered

    def finish(self) -> None:
        try:
            answer = self._answer.result(self._timeout_s)
        except futures.TimeoutError as error:
            raise SyncError(f"SGLang did not {self._what} within {self._timeout_s:g} s") from error
        if answer is not None and not answer[0]:
            raise SyncError(f"SGLang could not {self._what}: {answer[1]}")

    def close(self) -> None:
        os.close(self._answered)


class EngineClient:
    """For any thread but the loop's own."""

    loop: asyncio.AbstractEventLoop
    post_processes = False
    process: ProcessId | None = None

    def __init__(self, engine: AsyncEngine, timeout_s: float) -> None:
        self._engine = engine
        self._timeout_s = timeout_s

    def enter_receivers(self, tickets: list[str], flush_cache: bool) -> Request:
        # Not through verl's method, which gives every rank the same payload.
        update = UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=list(map(as_named_tensors, tickets)), load_format=LOADER, flush_cache=flush_cache
        )
        call = self._engine.tokenizer_manager.update_weights_from_tensor(update)
        return Request("update its weights", call, self.loop, self._timeout_s)

    def resume(self, tags: list[str]) -> None:
        self._wait("wake", self._engine.resume_memory_occupation(tags if HAS_MEMORY_TAGS else None))

    def release(self) -> None:
        self._wait("sleep", self._engine.release_memory_occupation())

    def _wait(self, what: str, call: Coroutine[object, None, tuple[bool, str] | None]) -> None:
        with closing(Request(what, call, self.loop, self._timeout_s)) as request:
            request.finish()
