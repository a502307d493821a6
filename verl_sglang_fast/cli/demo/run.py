"""Run the demo's job, show its progress, and print its results."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.log_follower import LogFollower
from verl_sglang_fast.cli.supervisor import Failed, Progress, new_log, scratch_folder, supervised
from verl_sglang_fast.cli.text_table import text_table
from verl_sglang_fast.portable import cpu_matmul
from verl_sglang_fast.portable.environment import default_device, portable_environment

Metrics = dict[str, float]
AGREEMENT = "training/rollout_actor_probs_pearson_corr"

# What the log shows when each stage has begun.
_STAGES = {
    "ray init kwargs": "Starting Ray",
    "colocated worker base class": "Building the Megatron trainer",
    "SGLang http server": "Starting SGLang",
    "LLMServerManager:": "Running the first sync",
    "Training Progress": "Training",
}
_TIME_TO_END_S = 30
"""After a crash of the engine, which may also come of the job's own end."""


def run_demo(rollout: str, steps: int, model: str | None = None) -> None:
    """`model` is a pretrained one's folder or id on the hub."""
    device = default_device()
    overrides = job.overrides(rollout, device, steps)
    if model is None:
        log = _announce("a tiny DeepSeek-V3", rollout, device)
        metrics = train(overrides, device, log)
    else:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns as it is imported
        from verl_sglang_fast.cli.demo.pretrained import prepare

        found = prepare(model, device)
        log = _announce(model, rollout, device)
        overrides += job.for_pretrained(found.prompt_tokens, found.size.hidden)
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
        metrics = follow(command, device, log, lay_out=found.lay_out, variables={cpu_matmul.SWITCH: "1"})
    if len(metrics) < steps:
        raise Failed(f"The job ended after {len(metrics)} of {steps} steps.", log)
    print("\n" + report(metrics))


def _announce(model: str, rollout: str, device: str) -> Path:
    log = new_log("demo")
    where = "one GPU" if device == "cuda" else "the CPU"
    print(f"GRPO on {model} with rollout.name={rollout}, on {where}. Start-up takes a few minutes.")
    print(f"Log: {log}", flush=True)
    return log


def train(
    overrides: Sequence[str], device: str, log: Path, model: str = "tiny", watch: Callable[[], None] | None = None
) -> list[Metrics]:
    return follow(job.command(list(overrides), model), device, log, watch)


def follow(
    command: Sequence[str],
    device: str,
    log: Path,
    watch: Callable[[], None] | None = None,
    lay_out: Callable[[Path], None] | None = None,
    variables: Mapping[str, str] | None = None,
) -> list[Metrics]:
    """Run a job to its end, and return what verl logged at each step.

    `lay_out` first puts files in its working directory, `variables` join its environment, and `watch` is called as it
    runs.
    """
    progress = Progress()
    progress.say("Making the model and the task")
    with scratch_folder() as folder:
        logged = Path(folder, "metrics.jsonl")
        logged.touch()
        if lay_out is not None:
            lay_out(Path(folder))
        env = {
            **portable_environment(device),
            **dict.fromkeys(("TMPDIR", "RAY_TMPDIR", "HF_DATASETS_CACHE"), folder),
            "VERL_FILE_LOGGER_PATH": str(logged),
            **(variables or {}),
        }
        stages = dict(_STAGES)
        metrics: list[Metrics] = []
        follower = LogFollower(log)
        records = LogFollower(logged)
        last_well = time.monotonic()
        with supervised(command, env, log, Path(folder)) as process:
            for lines in follower.follow(lambda: process.poll() is None, poll_s=0.5):
                for sign in list(stages):
                    if any(sign in line for line in lines):
                        progress.say(stages.pop(sign))
                for record in records.new_lines():
                    metrics.append(json.loads(record)["data"])
                    progress.say(f"Step {len(metrics)}: reward {metrics[-1]['critic/score/mean']:.2f}")
                if process.returncode is not None:
                    continue
                if follower.crash_line is None:
                    last_well = time.monotonic()
                elif time.monotonic() - last_well > _TIME_TO_END_S:
                    raise Failed(f"SGLang crashed, at line {follower.crash_line} of the log.", log)
                if watch is not None:
                    watch()
                progress.keep_alive()
    if process.returncode:
        raise Failed(f"The job failed with status {process.returncode}.", log)
    return metrics


def report(metrics: list[Metrics]) -> str:
    rows = [["step", "reward", "agreement", "path", "sync (ms)"]]
    for number, step in enumerate(metrics, 1):
        path = PATHS_BY_CODE[int(step.get(f"{ROLLOUT_NAME}/path", 0))]
        rows.append(
            [
                str(number),
                f"{step['critic/score/mean']:.2f}",
                f"{step[AGREEMENT]:.3f}",
                path,
                f"{step['timing_s/update_weights'] * 1000:,.0f}",
            ]
        )
    notes = [
        "agreement: the correlation of SGLang's and Megatron's probabilities for the sampled tokens.",
        "sync: verl's timing_s/update_weights, which includes waking the engine.",
    ]
    return "\n".join([text_table(rows), "", *notes])
