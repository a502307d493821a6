"""Keep a sync that one of our threads makes apart from the driver's own calls to its workers.

Both are collectives, and ranks that got them in different orders would wait for each other for ever. verl has no hook
there. See https://github.com/verl-project/verl/blob/v0.9.1/verl/single_controller/ray/base.py
"""

from __future__ import annotations

import functools
import threading
import time

import ray

from verl_sglang_fast.errors import Unrecoverable
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl09 import seams


class TrainerCalls:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """While a thread holds it, no other starts a call."""
        self.count = 0
        """Of the calls that may have changed the weights."""
        self.is_saving = False
        """The last call was for a checkpoint."""
        self.refusal: str | None = None
        """Once it is set, only a save may start."""
        self._pending: list[ray.ObjectRef] = []
        self._busy_at = time.monotonic()

    def idle_s(self) -> float:
        """0 while any worker is busy."""
        if not self.lock.acquire(blocking=False):
            return 0.0
        try:
            self._forget_ended()
            return 0.0 if self._pending else time.monotonic() - self._busy_at
        finally:
            self.lock.release()

    def start(
        self, verls_execute: Function, group: object, method_name: str, *args: object, **kwargs: object
    ) -> list[ray.ObjectRef]:
        with self.lock:
            self.is_saving = "save_checkpoint" in method_name
            if self.refusal and not self.is_saving:
                raise Unrecoverable(self.refusal)
            calls = verls_execute(group, method_name, *args, **kwargs)
            self._forget_ended()
            self._pending += calls
            self.count += not (self.is_saving or "profile" in method_name)
            return calls

    def _forget_ended(self) -> None:
        """Ray keeps a call's result for as long as we hold the call."""
        if self._pending:
            self._busy_at = time.monotonic()
            _, self._pending = ray.wait(self._pending, num_returns=len(self._pending), timeout=0, fetch_local=False)


trainer_calls = TrainerCalls()


@functools.cache
def follow_trainer_calls() -> None:
    seams.CALL_WORKERS.wrap(trainer_calls.start)
