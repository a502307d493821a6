"""Run `try` as a user does."""

import re
import subprocess
import sys
from pathlib import Path

from verl_sglang_fast.cli.supervisor import scratch_folder
from verl_sglang_fast.portable.environment import portable_environment


def try_command(home, device, command, around=(), **variables):
    """Its status, the log of each run, and its report."""
    with scratch_folder() as short:
        env = {**portable_environment(device), **dict.fromkeys(("RAY_TMPDIR", "HF_DATASETS_CACHE"), short), **variables}
        words = [*around, sys.executable, "-m", "verl_sglang_fast", "try", "--", *command]
        done = subprocess.run(words, env=env, cwd=home, capture_output=True, text=True)
    print(done.stderr, done.stdout)
    logs = [Path(path).read_text() for path in re.findall(r"Its log: (.*)", done.stderr)]
    (report,) = re.findall(r"A report for a bug.*: (.*)", done.stderr)
    return done.returncode, logs, Path(report).read_text()
