"""A stand-in for the GPU's memory saver, so that on the CPU too a sleep destroys the weights."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from weakref import WeakSet

import torch

_GARBAGE = 0xFF


class HostMemorySaver:
    """Frees nothing. It overwrites the memory instead, which is what shows whether anything is lost.

    SGLang 0.4.6 gives no tags, so there the KV cache is overwritten too.
    """

    enabled = True

    def __init__(self) -> None:
        self._weights: WeakSet[torch.UntypedStorage] = WeakSet()

    @contextmanager
    def region(self, tag: str = "weights", enable_cpu_backup: bool = False) -> Iterator[None]:
        if tag != "weights" or enable_cpu_backup:
            yield
            return
        before = _live_storages()
        yield
        self._weights.update(_live_storages() - before)

    def pause(self, tag: str = "weights") -> None:
        if tag == "weights":
            for storage in self._weights:
                torch.empty(0, dtype=torch.uint8).set_(storage).fill_(_GARBAGE)

    def resume(self, tag: str = "weights") -> None:
        """The memory is still there, and still holds garbage."""

    def check_validity(self, caller_name: str) -> None:
        """There is nothing to install."""

    def configure_subprocess(self) -> AbstractContextManager[None]:
        return nullcontext()

    def disable(self) -> AbstractContextManager[None]:
        return nullcontext()


def _live_storages() -> set[torch.UntypedStorage]:
    # Not isinstance: it would ask each of a million objects for its __class__, and some of them object.
    tensors = (item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)}  # a dying one has none
