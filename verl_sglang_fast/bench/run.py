"""Run the benchmark in a process of its own, show its progress, and print its results."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import torch

from verl_sglang_fast.bench.model_config import write_config
from verl_sglang_fast.bench.results import PROGRESS_MARK, Results, as_text
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.portable.environment import default_device, portable_environment
from verl_sglang_fast.portable.supervisor import Failed, Progress, new_log, supervised

_HEADROOM_BYTES = 10 << 30
"""For three CUDA contexts, a KV cache and stock verl's buckets."""


def run_bench(model: Path | None, as_json: bool) -> None:
    device = default_device()
    with tempfile.TemporaryDirectory(prefix="vsf", dir="/tmp") as folder:
        name, model_bytes = write_config(model, device, Path(folder, "model"))
        _check_room(name, model_bytes, device)
        log, progress, shown = new_log("bench"), Progress(), 0
        progress.say(f"Log: {log}")
        command = [
            sys.executable,
            "-m",
            "verl_sglang_fast.bench.measure",
            name,
            "cuda:0" if device == "cuda" else "cpu",
        ]
        with supervised(command, {**portable_environment(device), "TMPDIR": folder}, log, Path(folder)) as process:
            while process.poll() is None:
                time.sleep(0.5)
                marked = [
                    line for line in log.read_text(errors="replace").split("\n") if line.startswith(PROGRESS_MARK)
                ]
                for line in marked[shown:]:
                    progress.say(line.removeprefix(PROGRESS_MARK))
                shown = len(marked)
                progress.keep_alive()
        if process.returncode:
            raise Failed(f"The benchmark failed with status {process.returncode}.", log)
        encoded = Path(folder, "results.json").read_text()
    results = msgspec.json.decode(encoded, type=Results)
    print(msgspec.json.format(encoded) if as_json else as_text(results))
    if wrong := [path for path in ("stream", "direct") if not results.contenders[path].exact]:
        raise Failed(f"{' and '.join(wrong)} left wrong weights in the engine.", log)


def _check_room(name: str, model_bytes: int, device: str) -> None:
    if device == "cuda":
        needs = [("GPU", 2 * model_bytes + _HEADROOM_BYTES, torch.cuda.get_device_properties().total_memory)]
        needs.append(("host", model_bytes, psutil.virtual_memory().total))
    else:
        needs = [("host", 4 * model_bytes, psutil.virtual_memory().available)]
    for kind, needed, there in needs:
        if needed > there:
            raise ConfigError(
                f"{name} needs {needed / 2**30:,.0f} GiB of {kind} memory here, and there are {there / 2**30:,.0f}. "
                "Pass --model a folder whose config.json has fewer layers."
            )
