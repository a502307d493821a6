"""Our server actor around a real SGLang engine, without Ray."""

import asyncio
import time
from types import SimpleNamespace

import sglang
from sglang.srt.managers.io_struct import GenerateReqInput
from verl.workers.rollout.replica import RolloutMode

from verl_sglang_fast.glue.verl09.recovery.server import WatchedHttpServer
from verl_sglang_fast.portable.environment import sglang_arguments

PROMPT = list(range(10, 40))


class Actor(WatchedHttpServer):
    node_rank, rollout_mode, lora_as_adapter = 0, RolloutMode.HYBRID, False
    config = SimpleNamespace(free_cache_engine=True)

    def __init__(self, device, folder):
        self.engine = sglang.Engine(
            **sglang_arguments(device),
            model_path=str(folder),
            skip_tokenizer_init=True,
            disable_cuda_graph=True,
            max_total_tokens=8192,
            chunked_prefill_size=32,
            log_level="error",
        )
        self.tokenizer_manager = self.engine.tokenizer_manager

    def while_generating(self, method, tokens, keeps_weights=False, timeout_s=60):
        """Call one of the actor's methods in the middle of a response. Returns how that response ended."""
        self._keeps_weights, self._timeout_s = keeps_weights, timeout_s
        return self.engine.loop.run_until_complete(self._while_generating(method, tokens))

    async def _while_generating(self, method, tokens):
        sampling = {"max_new_tokens": tokens, "ignore_eos": True}
        request = GenerateReqInput(input_ids=PROMPT, sampling_params=sampling, stream=True)
        parts = self.tokenizer_manager.generate_request(request, None)
        await anext(parts)
        rest = asyncio.ensure_future(_all_of(parts))
        try:
            started = time.perf_counter()
            await getattr(self, method)()
            self._seconds = time.perf_counter() - started
        finally:
            self.tokenizer_manager.abort_request(abort_all=True)
            last = (await rest)[-1]
        return last["meta_info"]["finish_reason"]["type"]

    def longest_silence(self, prompt_tokens):
        """What a probe would hear of one prefill, as a share of the time that it takes."""
        return self.engine.loop.run_until_complete(self._longest_silence(prompt_tokens))

    async def _longest_silence(self, prompt_tokens):
        self._sees_progress = self._is_launched = True
        self._progress = (0.0, started := time.monotonic())
        request = GenerateReqInput(input_ids=[7] * prompt_tokens, sampling_params={"max_new_tokens": 1})
        answer = asyncio.ensure_future(_all_of(self.tokenizer_manager.generate_request(request, None)))
        longest = 0.0
        while not (await asyncio.wait([answer], timeout=0.01))[0]:
            longest = max(longest, self._silent_s(time.monotonic()))
        answer.result()
        return longest / (time.monotonic() - started)

    def seconds(self):
        return self._seconds

    def wake(self, tags):
        self.engine.resume_memory_occupation(tags)

    def go_on(self):
        """Returns how many tokens of the same prompt the prefix cache still holds."""
        self.engine.loop.run_until_complete(self.resume_generation())
        answer = self.engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 1})
        return answer["meta_info"]["cached_tokens"]


async def _all_of(parts):
    return [part async for part in parts]
