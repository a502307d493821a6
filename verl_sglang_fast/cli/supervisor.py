"""Run a command, and end every process that it leaves behind. It needs no root and no namespaces."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import psutil

from verl_sglang_fast.cli import keeper
from verl_sglang_fast.errors import ConfigError

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_LONGEST_TMPDIR = 16
_scratch_folders: list[str] = []


class Failed(Exception):
    """A supervised command did not succeed. The message ends with the end of its log."""

    def __init__(self, what: str, log: Path) -> None:
        super().__init__(f"{tail(log)}\n\n{what} The lines above are the end of its log: {log}")


def tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-25:])


class Progress:
    """Lines with the time since the start, on standard error."""

    def __init__(self) -> None:
        self._started = self._spoke = time.monotonic()

    def say(self, text: str) -> None:
        self._spoke = time.monotonic()
        minutes, seconds = divmod(int(self._spoke - self._started), 60)
        print(f"[{minutes}:{seconds:02}] {text}", file=sys.stderr, flush=True)

    def keep_alive(self) -> None:
        if time.monotonic() - self._spoke > 30:
            self.say("...")


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A folder for one run. Sockets go in it, so its path must be short, which TMPDIR need not be."""
    parent = tempfile.gettempdir()
    try:
        folder = tempfile.TemporaryDirectory(prefix="vsf", dir=parent if len(parent) <= _LONGEST_TMPDIR else "/tmp")
    except OSError as error:
        raise ConfigError(
            f"cannot make a folder for this run ({error}). Set TMPDIR to a writable folder whose path has at most "
            f"{_LONGEST_TMPDIR} characters."
        ) from error
    with folder as name:
        _scratch_folders.append(name)
        try:
            yield name
        finally:
            _scratch_folders.remove(name)


def new_log(name: str) -> Path:
    descriptor, path = tempfile.mkstemp(prefix=f"verl-sglang-fast-{name}-", suffix=".log")
    os.close(descriptor)
    return Path(path)


@contextmanager
def supervised(
    command: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` with its output in `log`. However the block ends, nothing that it started lives on."""
    keeper.adopt_orphans()
    others = set(psutil.Process().children())
    process = None
    with leaving_on_signals():
        try:
            with log.open("ab") as output:
                # In a session of its own it does not see Ctrl-C, on which Ray would start a slow shutdown.
                process = subprocess.Popen(
                    [sys.executable, "-m", keeper.__name__, json.dumps(_scratch_folders), *command],
                    env=env,
                    cwd=cwd,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                yield process
        finally:
            for ending in _ENDINGS:
                signal.signal(ending, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
            keeper.end_children(spare=others)
            if process is not None and process.stdin is not None:
                process.stdin.close()


@contextmanager
def leaving_on_signals() -> Iterator[None]:
    """Within the block, a signal that would end this process first lets it clean up."""
    # A signal that is ignored stays so, as a hang-up is under nohup.
    handlers = {each: signal.signal(each, _leave) for each in _ENDINGS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for ending, handler in handlers.items():
            signal.signal(ending, handler)


def _leave(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
