"""Run a command, and end every process that it leaves behind. It needs no root and no namespaces."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder for one run. Sockets go in it, so its path must be short, which TMPDIR need not be."""
    return tempfile.TemporaryDirectory(prefix="vsf", dir="/tmp")


def new_log(name: str) -> Path:
    descriptor, path = tempfile.mkstemp(prefix=f"verl-sglang-fast-{name}-", suffix=".log")
    os.close(descriptor)
    return Path(path)


@contextmanager
def supervised(
    command: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` with its output in `log`. However the block ends, nothing that it started lives on."""
    # Ray and SGLang orphan some of their children. This makes them ours rather than init's, so we can find them.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "could not become the parent of orphaned processes")
    others = set(psutil.Process().children())
    handlers = {ending: signal.signal(ending, _leave) for ending in _ENDINGS}
    try:
        with log.open("ab") as output:
            # In a session of its own it does not see Ctrl-C, on which Ray would start a slow shutdown.
            yield subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    finally:
        for ending in _ENDINGS:
            signal.signal(ending, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        _end_children(spare=others)
        for ending, handler in handlers.items():
            signal.signal(ending, handler)


def _leave(number: int, frame: Any) -> None:
    sys.exit(128 + number)


def _end_children(spare: set[psutil.Process]) -> None:
    """Each child's own children become ours when it dies, so repeat until there are none."""
    while children := [child for child in psutil.Process().children() if child not in spare]:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)
