"""An engine's requests while it takes new weights: hold back new ones, keep their prefixes apart, and time the pause.

SGLang has no hook for a request that is about to start, so `Requests` stands in front of `generate_request`.
See https://github.com/sgl-project/sglang/blob/v0.5.12/python/sglang/srt/managers/tokenizer_manager.py
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import ContinueGenerationReqInput, GenerateReqInput, PauseGenerationReqInput

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.sglang import seams
from verl_sglang_fast.options import PREFIX

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import EmbeddingReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

Reply = dict[str, Any]

_CPP_TREE = "SGLANG_EXPERIMENTAL_CPP_RADIX_TREE"
"""That tree ignores a request's `extra_key`."""
_ONLY_THE_FIRST_TOKEN = 1 << 30
"""As a `stream_interval`: SGLang streams the first token, and then one in so many."""


class Requests:
    def __init__(self, manager: TokenizerManager, keeps_cache: bool) -> None:
        """`keeps_cache` says that the KV cache may outlive the weights that filled it."""
        if keeps_cache and os.environ.get(_CPP_TREE, "").lower() in ("1", "true", "yes", "y"):
            raise ConfigError(
                f"With {_CPP_TREE}, SGLang cannot keep the prefixes of older weights apart. Unset it, or set "
                f"{PREFIX}.in_flight=restart."
            )
        self._manager = manager
        self._keeps_cache = keeps_cache
        self._sglangs_generate = manager.generate_request
        manager.generate_request = self._generate
        self._commits = 0
        self._paused_at: float | None = None
        """When the last pause began."""
        self._interrupted: Counter[int] = Counter()
        """The hash of the tokens with which each request that it aborted will come back."""
        self._longest_s = 0.0

    async def wait_for_admission(self) -> None:
        async with self._manager.is_pause_cond:
            await self._manager.is_pause_cond.wait_for(lambda: not self._manager.is_pause)

    async def hold(self) -> None:
        """New requests wait until `admit`, and then find no older prefix. Running ones go on."""
        self.begin_pause()
        async with self._manager.is_pause_cond:
            self._manager.is_pause = True  # an update then no longer waits for all requests to end
        self._commits += 1
        if seams.UPDATE_SESSIONS.exists:  # no pass may run between the three requests of a session
            await self._manager.pause_generation(PauseGenerationReqInput(mode="in_place"))

    async def admit(self) -> None:
        await self._manager.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))
        self.note_progress()

    def begin_pause(self) -> None:
        self._paused_at = time.perf_counter()
        self._interrupted.clear()

    def note_progress(self) -> None:
        """Something that the last pause held up goes on."""
        if self._paused_at is not None:
            self._longest_s = max(self._longest_s, time.perf_counter() - self._paused_at)

    def take_longest_pause(self) -> float:
        """The seconds for which a request has stood still, of those that have gone on since the last call."""
        longest = self._longest_s
        self._longest_s = 0.0
        return longest

    async def _generate(self, request: GenerateReqInput | EmbeddingReqInput, *args: object) -> AsyncIterator[Reply]:
        await self.wait_for_admission()
        generates = isinstance(request, GenerateReqInput)
        if generates and self._keeps_cache:
            request.extra_key = f"{self._commits}:{request.extra_key or ''}"
        tokens = _prompt_of(request) if generates else None
        replies = self._sglangs_generate(request, *args)  # it reads the request at its first step
        if tokens and self._comes_back(tokens) and not _streams_in_parts(self._manager):
            request.stream = True
            request.sampling_params = {**request.sampling_params, "stream_interval": _ONLY_THE_FIRST_TOKEN}
            replies = self._last_of(replies)
        async for reply in replies:
            if tokens and _ending_of(reply).get("type") == "abort":
                self._interrupted[hash((*tokens, *reply.get("output_ids", ())))] += 1
            yield reply

    def _comes_back(self, tokens: list[int]) -> bool:
        """verl gives a request a new id each time, so only its tokens tell."""
        if not self._interrupted:
            return False
        key = hash(tuple(tokens))
        if key not in self._interrupted:
            return False
        self._interrupted[key] -= 1
        if not self._interrupted[key]:
            del self._interrupted[key]
        return True

    async def _last_of(self, stream: AsyncIterator[Reply]) -> AsyncIterator[Reply]:
        """As if the request had not been streamed."""
        paused_at = self._paused_at
        async for reply in stream:
            ending = _ending_of(reply)
            if paused_at == self._paused_at and ending.get("type") != "abort":
                self.note_progress()
            paused_at = None
            if ending.get("type") == "abort" and ending.get("status_code"):
                raise ValueError(ending["message"])
            if ending:
                yield reply


def _streams_in_parts(manager: TokenizerManager) -> bool:
    """The last reply of a stream then lacks the earlier tokens."""
    owner = manager if hasattr(manager, "incremental_streaming_output") else manager.server_args
    return bool(owner.incremental_streaming_output)


def _prompt_of(request: GenerateReqInput) -> list[int] | None:
    """None unless the request is as verl makes them: one sequence of tokens, which is answered once."""
    tokens = request.input_ids
    is_single = isinstance(tokens, list) and bool(tokens) and isinstance(tokens[0], int)
    sampling = request.sampling_params
    return tokens if is_single and not request.stream and isinstance(sampling, dict) and "n" not in sampling else None


def _ending_of(reply: Reply | list[Reply]) -> Reply:
    found: Reply | None = reply["meta_info"].get("finish_reason") if isinstance(reply, dict) else None
    return found or {}
