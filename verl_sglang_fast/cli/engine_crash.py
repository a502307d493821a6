"""If SGLang's scheduler crashes while it generates, verl waits forever. A command that runs a job must end it."""

from __future__ import annotations

import re

_CRASH = re.compile(r"Scheduler hit an exception: Traceback|Subprocess scheduler_\d+ \(pid=\d+\) crashed")


def find_crash(log: str) -> int | None:
    """The number of the first line of a scheduler that raised, or of the watchdog that found one dead."""
    found = _CRASH.search(log)
    return log.count("\n", 0, found.start()) + 1 if found else None
