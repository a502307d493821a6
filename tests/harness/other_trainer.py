"""The demo's job under another of verl's entry points. Run as a module, it becomes its first argument."""

import json
import runpy
import sys
from pathlib import Path

from harness.jobs import ACTOR, ROLLOUT
from verl_sglang_fast.cli.demo import job, task
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised, tail
from verl_sglang_fast.portable.environment import portable_environment


def command(entry_point, *overrides):
    return [
        *(sys.executable, "-m", __name__, f"verl.experimental.{entry_point}"),
        *(*overrides, "actor_rollout_ref.hybrid_engine=False", f"{ROLLOUT}.checkpoint_engine.backend=nccl"),
        f"{ACTOR}.optim.total_training_steps=3",  # they set this only after Megatron has needed it
    ]


def run_other_trainer(entry_point, *overrides, log):
    """Gives each of the logger's records that has our metrics, and the log."""
    records = log.with_name("metrics.jsonl")
    with scratch_folder() as folder:
        env = {**portable_environment("cpu"), **dict.fromkeys(("TMPDIR", "RAY_TMPDIR", "HF_DATASETS_CACHE"), folder)}
        env["VERL_FILE_LOGGER_PATH"] = str(records)
        with supervised(command(entry_point, *overrides), env, log, Path(folder)) as process:
            assert process.wait() == 0, tail(log)
    logged = [json.loads(line)["data"] for line in records.read_text().splitlines()]
    return [data for data in logged if "sglang_fast/path" in data], log.read_text()


def check_our_checkpoint_engine(steps, log, proved=0):
    assert len(steps) > 1 and log.count("MiB into rollout rank 0") == 1  # the plan lasts
    for step in steps:
        assert (step["sglang_fast/path"], step["sglang_fast/proved"]) == (2, proved)
        assert step["sglang_fast/sync_s"] > 0 < step["sglang_fast/pause_s"]
        assert step["sglang_fast/delta"] == (not proved) == (step.get("sglang_fast/changed", 0) > 0)


if __name__ == "__main__":
    job._make_model("tiny")
    task.write_prompts(Path("prompts.parquet"), 64)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
