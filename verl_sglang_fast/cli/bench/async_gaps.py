"""Time what a sync costs the running requests. It is run as a module, in a folder that holds `model/config.json`."""

from __future__ import annotations

import asyncio
import os
import random
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import torch
from sglang.srt.managers.io_struct import GenerateReqInput
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

from verl_sglang_fast.cli.bench.async_job import AsyncJob
from verl_sglang_fast.cli.bench.async_results import AsyncResults, Delta
from verl_sglang_fast.cli.bench.meter import card_name
from verl_sglang_fast.cli.bench.results import seconds_text
from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.memory.estimates import wanted_staging
from verl_sglang_fast.memory.job import GIB, MIB
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.sync import SyncReport

_SHARE = 0.02
_SMALLER_SHARES = 0.006, 0.01
_RUNS = 3
_SETTLING_TOKENS = 10
_PREFILL_TOKENS = 16384
"""SGLang's most for one pass, so that it cuts no prompt. Triton's kernel for MLA is ten times slower on a cut one."""
_BESIDE_THE_WEIGHTS = 40 * GIB
"""Moonlight's KV cache for these requests, three CUDA contexts, the graphs and the sync's buffers."""


class _Load:
    """Requests that never end. One that is aborted comes back at once, where verl's client would wait a second."""

    def __init__(self, server: Any, requests: int, tokens: int, new_tokens: int) -> None:
        self._manager = server.tokenizer_manager
        self._new_tokens = new_tokens
        self._arrivals: list[list[float]] = [[] for _ in range(requests)]
        words = range(10, server.model_config.hf_config.vocab_size - 10)
        chance = random.Random(0)
        self._tasks = [
            asyncio.ensure_future(self._generate(chance.choices(words, k=tokens), times)) for times in self._arrivals
        ]

    async def longest_gap(self, during: Callable[[], Awaitable[object]]) -> float:
        await self._settle()
        marks = [len(times) - 1 for times in self._arrivals]
        await during()
        await self._settle()
        since = (times[mark:] for times, mark in zip(self._arrivals, marks, strict=True))
        return median(max(late - early for early, late in pairwise(times)) for times in since)

    def stop(self) -> None:
        self._new_tokens = 0

    async def _generate(self, prompt: list[int], times: list[float]) -> None:
        while self._new_tokens:
            sampling = {"max_new_tokens": self._new_tokens, "ignore_eos": True}
            request = GenerateReqInput(input_ids=prompt, sampling_params=sampling, stream=True)
            async for reply in self._manager.generate_request(request, None):
                if reply["meta_info"]["finish_reason"] is None:
                    times.append(time.perf_counter())

    async def _settle(self) -> None:
        wanted = [len(times) + _SETTLING_TOKENS for times in self._arrivals]
        while any(len(times) < count for times, count in zip(self._arrivals, wanted, strict=True)):
            done, _ = await asyncio.wait(self._tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()


async def _time_delta(job: AsyncJob, share: float, offloaded: bool) -> Delta:
    """While the engine is idle. Here it shares its GPU with the trainer, whose kernels would wait for its passes."""
    waits = []
    pauses = []
    offloads = []
    for _ in range(_RUNS):
        await job.trainer.change.remote(share)
        await job.trainer.take_times.remote()
        await job.server.take_longest_pause()
        started = time.perf_counter()
        report = await job.update()
        update_s = time.perf_counter() - started
        network_s, offload_s = await job.trainer.take_times.remote()
        waits.append(update_s - network_s - offload_s)
        offloads.append(offload_s)
        pauses.append(await job.server.take_longest_pause())
    delta = Delta(report.changed or 1.0, report.nbytes, median(waits), median(pauses), offloaded, median(offloads))
    report_progress(f"{share:.1%}: a wait of {seconds_text(delta.waiting_s)}, a pause of {seconds_text(delta.pause_s)}")
    return delta


async def _equals_a_whole_sync(job: AsyncJob) -> bool:
    by_deltas = await job.digests()
    await job.sync_whole()
    return by_deltas == await job.digests()


async def measure(name: str, model_bytes: int, device: torch.device) -> AsyncResults:
    on_gpu = device.type == "cuda"
    requests, tokens, new_tokens = (96, 6000, 2000) if on_gpu else (8, 200, 300)
    has_room = not on_gpu or 2 * model_bytes + _BESIDE_THE_WEIGHTS <= torch.cuda.get_device_properties().total_memory
    report_progress("Starting the trainer and SGLang")
    job = AsyncJob(Path("model").resolve(), device)
    await job.start(
        Options(sleep="keep", in_flight="continue", staging_mb=wanted_staging(model_bytes) // MIB),
        has_room,
        mem_fraction_static=0.97,  # only a ceiling: the token count sizes the KV cache
        max_total_tokens=requests * (tokens + new_tokens + 16),
        max_running_requests=requests,
        cuda_graph_max_bs=requests,
        chunked_prefill_size=_PREFILL_TOKENS,
    )
    whole: SyncReport = await job.rollout.report.remote()
    reports = [await job.update()]  # it compiles the kernels
    if reports[0].changed is None:
        raise SyncError("this machine has no room for deltas, and the lines above say why. Pass a smaller --model.")
    one_pass_s = await job.trainer.one_pass_s.remote()
    report_progress(f"One pass from the host: {seconds_text(one_pass_s)}")
    deltas = [await _time_delta(job, share, not has_room) for share in (*_SMALLER_SHARES, _SHARE)]

    async def update() -> None:
        reports.append(await job.update())

    async def as_verl() -> None:
        await SGLangHttpServer.abort_all_requests(job.server)
        await job.server.release_kv_cache()
        await job.server.resume_kv_cache()
        await SGLangHttpServer.resume_generation(job.server)

    ways: dict[str, Callable[[], Awaitable[object]]] = {
        "no_sync": lambda: asyncio.sleep(0.5),
        "continue": update,
        "restart": update,
        "verl": as_verl,
    }
    runs: dict[str, list[float]] = {way: [] for way in ways}
    load = _Load(job.server, requests, tokens, new_tokens)
    for number in range(_RUNS):
        for way, during in ways.items():
            job.replica.continues_requests = way == "continue"
            if during is update:
                await job.trainer.change.remote(_SHARE)
            runs[way].append(await load.longest_gap(during))
            report_progress(f"Run {number + 1} of {_RUNS}, {way}: {seconds_text(runs[way][-1])}")
    load.stop()
    await job.replica.abort_all_requests()
    if has_room:
        await job.offload_trainer()
    exact = await _equals_a_whole_sync(job)
    if has_room:
        await job.trainer.change.remote(_SHARE)
        reports.append(await job.update())  # from which the trainer learns that a sync follows each training
        deltas.append(await _time_delta(job, _SHARE, offloaded=True))
        exact &= await _equals_a_whole_sync(job)
    return AsyncResults(
        device=card_name(device),
        model=name,
        requests=requests,
        tokens=tokens,
        gap_s={way: median(seconds) for way, seconds in runs.items()},
        gap_runs_s=runs,
        whole_bytes=whole.nbytes,
        deltas=deltas,
        one_pass_s=one_pass_s,
        exact=exact and all(report.changed is not None for report in reports),
    )


if __name__ == "__main__":
    model_name, nbytes, device_name = sys.argv[1:]
    try:
        found = asyncio.new_event_loop().run_until_complete(measure(model_name, int(nbytes), torch.device(device_name)))
        Path("results.json").write_bytes(msgspec.json.encode(found))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # an ordinary exit would wait for the children, which the supervisor ends
