"""The demo's job under another of verl's entry points, whose module is the first argument."""

import runpy
import sys
from pathlib import Path

from verl_sglang_fast.cli.demo import job, task

if __name__ == "__main__":
    job._make_model("tiny")
    task.write_prompts(Path("prompts.parquet"), 64)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
