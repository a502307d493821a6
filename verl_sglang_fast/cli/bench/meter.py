"""Peak memory, by polling. It slows the work that it watches a little."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch


def peak(read: Callable[[], int], work: Callable[[], object], interval_s: float = 0.0005) -> int:
    """The highest value of `read` while `work` runs."""
    highest, done = read(), threading.Event()

    def watch() -> None:
        nonlocal highest
        while not done.wait(interval_s):
            highest = max(highest, read())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(highest, read())


def gpu_bytes_in_use() -> int:
    """By all processes on the card, whichever allocator they use."""
    free, total = torch.cuda.mem_get_info()
    return total - free
