"""Stands between a command of ours and its work, and ends the work if that command is killed. It is run as a module.

Its arguments are a JSON list of folders to remove in that case, and then the work. Its standard input is a pipe
from the command.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05


def adopt_orphans() -> None:
    """Ray and SGLang orphan some of their children. This makes them ours rather than init's, so we can find them."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "could not become the parent of orphaned processes")


def end_children(spare: set[psutil.Process]) -> None:
    """Each child's own children become ours when it dies, so repeat until there are none."""
    while True:
        children = [child for child in psutil.Process().children() if child not in spare]
        if not children:
            return
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)


def _keep(folders: list[str], command: list[str]) -> int:
    adopt_orphans()
    try:
        work = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while (status := work.poll()) is None:
        if select.select([sys.stdin], [], [], _POLL_S)[0]:  # nothing is ever written, so the pipe has closed
            end_children(spare=set())
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
            return 1
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(_keep(json.loads(sys.argv[1]), sys.argv[2:]))
