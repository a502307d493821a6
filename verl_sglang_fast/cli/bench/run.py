"""Run one part of the benchmark in processes of its own, show its progress, and print its results."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import psutil
import torch

from verl_sglang_fast.cli.bench.adapter_results import AdapterResults
from verl_sglang_fast.cli.bench.async_results import AsyncResults
from verl_sglang_fast.cli.bench.grpo import time_grpo
from verl_sglang_fast.cli.bench.grpo_contenders import choose_contenders
from verl_sglang_fast.cli.bench.model_config import write_config
from verl_sglang_fast.cli.bench.optimizer_results import OptimizerResults
from verl_sglang_fast.cli.bench.results import (
    FetchResults,
    Fp8Results,
    KernelResults,
    MergedResults,
    ScaleResults,
    StockResults,
    SyncResults,
)
from verl_sglang_fast.cli.log_follower import LogFollower, progress_in
from verl_sglang_fast.cli.supervisor import Failed, Progress, new_log, scratch_folder, supervised
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.model_folder import read_config
from verl_sglang_fast.portable.environment import ABSENT_GPUS, default_device, portable_environment
from verl_sglang_fast.portable.published_models import PUBLISHED
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, tiny_config

T = TypeVar("T")

_HEADROOM_BYTES = 10 << 30
"""For three CUDA contexts, a KV cache and stock verl's buckets."""
_ASYNC_CONTEXT = 8192
"""Moonlight's own, which holds that part's prompts and responses."""


class _Results(Protocol):
    def wrong(self) -> list[str]: ...

    def as_text(self) -> str: ...


_WITH_A_SERVER: dict[str, type[_Results]] = {
    "sync": SyncResults,
    "stock": StockResults,
    "fp8": Fp8Results,
    "merged": MergedResults,
    "async": AsyncResults,
    "lora": AdapterResults,
}


def run_bench(part: str, model: Path | None, contenders: list[str] | None, as_json: bool) -> None:
    device = default_device()
    if contenders is not None and part != "grpo":
        raise ConfigError("only --part grpo takes --contenders. Add that, or leave them out.")
    chosen = choose_contenders(contenders)
    if model is not None and part not in ("sync", "stock", "merged", "async", "lora"):
        raise ConfigError(f"--part {part} has its own model. Leave out --model.")
    if part in ("kernel", "fetch", "optimizer") and device != "cuda":
        raise ConfigError(f"--part {part} needs a GPU, and PyTorch finds none.")
    with _workspace() as (folder, log):
        results: _Results
        if part in _WITH_A_SERVER:
            results = _sync(_WITH_A_SERVER[part], part, model, device, folder, log)
        elif part == "fetch":
            _run_module(["fetch_rounds"], "cpu", folder, log)
            results = _results_of(FetchResults, ["fetch_speed"], device, folder, log)
        elif part == "grpo":
            results = time_grpo(chosen, device, folder, log)
        elif part == "optimizer":
            results = _results_of(OptimizerResults, ["optimizer_speed"], device, folder, log)
        elif part == "kernel":
            write_config("DeepSeek-V3", PUBLISHED["DeepSeek-V3"], folder / "model")
            results = _results_of(KernelResults, ["kernel_speed"], device, folder, log)
        else:
            results = _results_of(ScaleResults, ["scale"], "cpu", folder, log)
    print(msgspec.json.format(msgspec.json.encode(results).decode()) if as_json else results.as_text())
    wrong = results.wrong()
    if wrong:
        raise Failed(f"Wrong results from: {', '.join(wrong)}.", log)


@contextmanager
def _workspace() -> Iterator[tuple[Path, Path]]:
    log = new_log("bench")
    try:
        with scratch_folder() as folder:
            yield Path(folder), log
    finally:
        if not log.stat().st_size:
            log.unlink()


def _sync(kind: type[T], part: str, model: Path | None, device: str, folder: Path, log: Path) -> T:
    if model is not None:
        name = model.resolve().name
        fields = read_config(model)
    elif device == "cuda":
        name = "Moonlight-16B"
        fields = PUBLISHED["Moonlight-16B"]
    elif part == "lora":  # SGLang has no kernel for the adapters of experts on the CPU
        name = "tiny Qwen3"
        fields = tiny_config("qwen3")
    elif part == "fp8":
        name = "tiny Moonlight"
        fields = tiny_config("moonlight", moe_intermediate_size=128, **REAL_MLA_HEADS)
    else:
        name = "tiny Moonlight"
        fields = tiny_config("moonlight")
    if part == "async":
        fields = {**fields, "max_position_embeddings": _ASYNC_CONTEXT}
    nbytes = write_config(name, fields, folder / "model")
    _check_room(name, nbytes, device)
    own_modules = {"async": ["async_gaps", name, str(nbytes)], "lora": ["adapter_speed", name]}
    words = own_modules.get(part, ["measure", part, name])
    return _results_of(kind, [*words, "cuda:0" if device == "cuda" else "cpu"], device, folder, log)


def _results_of(kind: type[T], words: list[str], device: str, folder: Path, log: Path) -> T:
    _run_module(words, device, folder, log)
    return msgspec.json.decode((folder / "results.json").read_bytes(), type=kind)


def _run_module(words: list[str], device: str, folder: Path, log: Path) -> None:
    progress = Progress()
    progress.say(f"Log: {log}")
    command = [sys.executable, "-m", f"{__package__}.{words[0]}", *words[1:]]
    env = {**portable_environment(device), "TMPDIR": str(folder)}
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ABSENT_GPUS
    follower = LogFollower(log)
    with supervised(command, env, log, folder) as process:
        for lines in follower.follow(lambda: process.poll() is None, poll_s=0.5):
            for stage in progress_in(lines):
                progress.say(stage)
            progress.keep_alive()
    if process.returncode:
        raise Failed(f"The benchmark failed with status {process.returncode}.", log)


def _check_room(name: str, model_bytes: int, device: str) -> None:
    if device == "cuda":
        kind = "GPU"
        needed = 2 * model_bytes + _HEADROOM_BYTES
        there = torch.cuda.get_device_properties().total_memory
    else:
        kind = "host"
        needed = 5 * model_bytes
        there = psutil.virtual_memory().available
    if needed > there:
        raise ConfigError(
            f"{name} needs {needed / 2**30:,.0f} GiB of {kind} memory here, and there are {there / 2**30:,.0f}. "
            "Pass --model a folder whose config.json has fewer layers."
        )
