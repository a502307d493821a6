"""Follow the log of a command while it runs."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PROGRESS_MARK = "verl-sglang-fast progress: "
"""A line that starts with this is for the user."""
_CRASH = re.compile(r"Scheduler hit an exception: Traceback|Subprocess scheduler_\d+ \(pid=\d+\) crashed")


class LogFollower:
    """It reads each line once, from where the log ended when it was made."""

    def __init__(self, log: Path) -> None:
        earlier = log.read_bytes() if log.exists() else b""
        self._log = log
        self._offset = len(earlier)
        self._lines = earlier.count(b"\n")
        self.crash_line: int | None = None
        """Of SGLang's first scheduler that raised or was found dead. Stock verl may then wait for ever."""

    def new_lines(self) -> list[str]:
        with self._log.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        lines = whole.decode(errors="replace").split("\n") if newline else []
        for line in lines:
            self._lines += 1
            if self.crash_line is None and _CRASH.search(line):
                self.crash_line = self._lines
        return lines

    def follow(self, is_running: Callable[[], bool], poll_s: float = 0.2) -> Iterator[list[str]]:
        """The new lines at each look, which may be none. The last look is after the end."""
        while is_running():
            yield self.new_lines()
            time.sleep(poll_s)
        yield self.new_lines()


def report_progress(text: str) -> None:
    """In the command that is followed. Upstream's output may have left a line unfinished."""
    print(f"\n{PROGRESS_MARK}{text}", flush=True)


def progress_in(lines: list[str]) -> list[str]:
    return [line.removeprefix(PROGRESS_MARK) for line in lines if line.startswith(PROGRESS_MARK)]
