"""Show that the step which an engine runs after each update leaves the weights as the sync wrote them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from verl_sglang_fast.errors import SyncError, describe, name_some
from verl_sglang_fast.kernels.checksum import differing


class PostProcessingCheck:
    def __init__(self, fingerprints: Callable[[], dict[str, bytes]]) -> None:
        """`fingerprints` gives, by name, something that changes with a tensor's bits or its address."""
        self._fingerprints = fingerprints
        self._watching = self._ran = False
        self.fault: str | None = None
        """It stays, since that step will do the same after every sync."""

    def watch(self) -> None:
        self._watching = True
        self._ran = False

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """It raises nothing of its own, since that would kill SGLang's scheduler."""
        if not self._watching:
            yield
            return
        before = self._look()
        yield
        changed = differing(before, self._look())
        self._ran = True
        if changed and self.fault is None:
            self.fault = f"changes {name_some(changed)} when an update ends, so any sync would leave it wrong"

    def confirm(self) -> None:
        if not self._ran and self.fault is None:
            self.fault = "ended an update without passing our hook, so we cannot tell what it holds"
        self._watching = False
        if self.fault:
            raise SyncError(
                f"the engine {self.fault}. Choose a back end that leaves its weights alone after loading, as with "
                "+actor_rollout_ref.rollout.engine_kwargs.sglang.moe_runner_backend=triton, and a tested SGLang."
            )

    def _look(self) -> dict[str, bytes]:
        try:
            return self._fingerprints()
        except Exception as error:
            self.fault = f"could not be inspected when an update ended ({describe(error)})"
            return {}
