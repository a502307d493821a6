"""The commands' work ends with them, however they end, and not before."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from verl_sglang_fast.cli.demo import run
from verl_sglang_fast.cli.supervisor import Failed, scratch_folder
from verl_sglang_fast.errors import ConfigError

COMMAND = """
import os, pathlib
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised
work = ["sh", "-c", "(setsid sleep 60 & echo $! >orphan); sleep 60"]
with scratch_folder() as name, supervised(work, os.environ, pathlib.Path(name, "log"), name) as process:
    print(name, flush=True)
    process.wait()
"""


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGQUIT, signal.SIGTERM])
def test_a_hang_up_under_nohup_changes_nothing_and_other_signals_leave_nothing(number):
    with subprocess.Popen(
        ["nohup", sys.executable, "-c", COMMAND],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGQUIT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as command:
        folder = Path(command.stdout.readline().strip())
        assert eventually(lambda: (folder / "orphan").exists() and (folder / "orphan").read_text())
        orphan = psutil.Process(int((folder / "orphan").read_text()))
        command.send_signal(signal.SIGHUP)
        time.sleep(0.3)
        assert command.poll() is None and orphan.is_running()
        command.send_signal(number)
    assert eventually(lambda: not orphan.is_running() and not folder.exists())


def test_a_short_tmpdir_is_used_and_no_folder_at_all_is_a_clear_error(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", short)
        with scratch_folder() as name:
            assert os.path.dirname(name) == short
    with pytest.raises(ConfigError, match="Set TMPDIR"), scratch_folder():
        pass


def test_a_job_that_waits_for_a_crashed_engine_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_TIME_TO_END_S", 1)
    crash = "echo starting; echo 'Scheduler hit an exception: Traceback'"
    with pytest.raises(Failed, match="SGLang crashed, at line 2 of the log"):
        run.follow(["sh", "-c", f"{crash}; sleep 20"], "cpu", tmp_path / "waits")
    assert run.follow(["sh", "-c", crash], "cpu", tmp_path / "ends") == []
