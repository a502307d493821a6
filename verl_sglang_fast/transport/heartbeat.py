"""Find out which trainer rank is to blame when a collective breaks, which the collective itself does not say."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from verl_sglang_fast.errors import name_some

_BEAT_S = 1.0
_LISTEN_S = 3 * _BEAT_S
_FAILED = "!"
_serials = itertools.count()


class Heartbeat:
    """While a rank waits for others, a thread keeps changing its entry in the process group's store."""

    def __init__(self, rank: int, size: int, store: dist.Store) -> None:
        self._rank, self._size = rank, size
        self._store = dist.PrefixStore(f"sglang_fast/{next(_serials)}", store)
        self._depth = 0
        self._failure: str | None = None
        self._write()
        threading.Thread(target=self._beat, daemon=True, name="sglang_fast heartbeat").start()

    @contextmanager
    def present(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def report(self, cause: str | None) -> None:
        """Leave the cause of this rank's failure for those who will miss it. None takes it back."""
        self._failure = cause and f"{_FAILED}{time.time():020.6f} rank {self._rank}: {cause}"
        self._write()

    def culprit(self) -> str:
        """A rank that is gone, or else the first one that failed."""
        found: list[str] = []
        asking = threading.Thread(target=self._ask, args=(found,), daemon=True)  # a stopped store would never answer
        asking.start()
        asking.join(3 * _LISTEN_S)
        return found[0] if found else "rank 0, which holds the process group's store, is dead or stopped"

    def _ask(self, found: list[str]) -> None:
        keys = list(map(str, range(self._size)))
        with suppress(RuntimeError):
            before = self._store.multi_get(keys)
            time.sleep(_LISTEN_S)
            entries = [entry.decode() for entry in self._store.multi_get(keys)]
            failures = sorted(entry for entry in entries if entry.startswith(_FAILED))
            pairs = zip(keys, before, entries, strict=True)
            gone = [key for key, old, new in pairs if old.decode() == new and new not in failures]
            if gone:
                found.append(f"rank {name_some(gone)}: it is dead, stopped or busy elsewhere; see its own log")
            else:
                found.append(failures[0].partition(" ")[2])

    def _beat(self) -> None:
        while True:
            time.sleep(_BEAT_S)
            if self._depth:
                self._write()

    def _write(self) -> None:
        with suppress(RuntimeError):  # the store has gone with rank 0
            self._store.set(str(self._rank), self._failure or str(time.monotonic_ns()))
