"""A timed job's log of events, to which each of its processes appends."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

EVENTS = "VERL_SGLANG_FAST_BENCH_EVENTS"
"""The variable that names the file, which has a line of JSON for each event."""


class Event(msgspec.Struct):
    what: str
    started: float
    ended: float
    amount: int

    @property
    def seconds(self) -> float:
        return self.ended - self.started


def note(what: str, started: float | None = None, amount: int = 0) -> None:
    ended = time.time()
    with open(os.environ[EVENTS], "ab") as events:
        events.write(msgspec.json.encode(Event(what, started or ended, ended, amount)) + b"\n")


@contextmanager
def span(what: str, wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    wait()
    started = time.time()
    yield
    wait()
    note(what, started)


def read_events(file: Path) -> list[Event]:
    return msgspec.json.Decoder(Event).decode_lines(file.read_bytes())
