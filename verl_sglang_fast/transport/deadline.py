"""Deadlines for calls that have none, in which a rank may wait for one that has failed or gone."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.transport.device import start_thread

T = TypeVar("T")


class Progress:
    def __init__(self) -> None:
        self.steps = 0

    def of(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.steps += 1
            yield item
            del item  # or it would stay in memory while the next one is made


def finish_by(deadline: float, work: Callable[[], T], device: torch.device) -> T:
    """Raise TimeoutError once `time.monotonic` has passed the deadline. The work is then left behind in its thread."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    start_thread(run, device).join(deadline - time.monotonic())
    if not outcome.done():
        raise TimeoutError
    return outcome.result()


@contextmanager
def collectives_within(timeout: timedelta, device: torch.device) -> Iterator[Progress]:
    """The block raises if it is stuck for that long in any process group. It must report its `Progress`."""
    groups = list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []
    backends = [group._get_backend(kind) for group in groups if group.size() > 1 for kind in group._device_types]
    # NCCL's own timeout ends the process. Aborting its communicators only ends the wait.
    nccl = [backend for backend in backends if type(backend).__name__ == "ProcessGroupNCCL"]
    progress = Progress()
    with ExitStack() as stack:
        for backend in backends:
            if backend not in nccl and hasattr(backend, "_set_default_timeout"):
                stack.callback(backend._set_default_timeout, backend.options._timeout)
                backend._set_default_timeout(min(backend.options._timeout, timeout))
        if nccl:
            stack.enter_context(_watching(progress, timeout.total_seconds(), lambda: _abort(nccl, device)))
        yield progress


@contextmanager
def _watching(progress: Progress, seconds: float, unblock: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()
    stuck = threading.Event()

    def watch() -> None:
        seen = progress.steps
        still = 0
        while not ended.wait(seconds / 10):
            seen, still = progress.steps, still + 1 if progress.steps == seen else 0
            if still == 10:
                stuck.set()
                unblock()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        if stuck.is_set():  # whatever came out of an aborted collective is garbage
            raise SyncError(f"a collective of the trainer's export did not finish within {seconds:g} s")


def _abort(backends: list[Any], device: torch.device) -> None:
    """All at once, since one abort can wait for another."""
    for backend in backends:
        start_thread(backend.abort, device)
