"""Tensors that a dry run uses and that no model holds, such as a global table of expert locations."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

_MOST_BYTES = 64 << 20
"""Each sync compares this much at most."""


class OutsideUse:
    """Sorts the untracked tensors of one dry run into its own temporaries and state that outlives it.

    Some temporaries are made out of the dispatcher's sight, so only what is still alive afterwards counts as state.
    """

    def __init__(self) -> None:
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._read: WeakSet[UntypedStorage] = WeakSet()
        self._written: WeakKeyDictionary[UntypedStorage, Tensor | None] = WeakKeyDictionary()

    def note_results(self, results: Iterable[Tensor]) -> None:
        storages = map(Tensor.untyped_storage, results)
        self._made.update(storage for storage in storages if storage not in self._read)

    def note_read(self, tensor: Tensor) -> None:
        if self._is_outside(tensor):
            self._read.add(tensor.untyped_storage())

    def note_write(self, tensor: Tensor, for_real: bool) -> None:
        storage = tensor.untyped_storage()
        if self._is_outside(tensor) and storage not in self._written:
            self._written[storage] = _bytes_of(storage).to("cpu", copy=True) if for_real else None

    def undo_writes(self) -> None:
        for storage, saved in self._written.items():
            if saved is not None and len(saved) == storage.nbytes():
                _bytes_of(storage).copy_(saved)

    @property
    def any_written(self) -> bool:
        return len(self._written) > 0

    @property
    def read_too_much(self) -> bool:
        return sum(storage.nbytes() for storage in self._read) > _MOST_BYTES

    def inputs(self) -> OutsideInputs:
        return OutsideInputs(() if self.read_too_much else self._read)

    def _is_outside(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and tensor.numel() > 0 and tensor.untyped_storage() not in self._made


class OutsideInputs:
    """The values that a trace took for constants."""

    def __init__(self, storages: Iterable[UntypedStorage] = ()) -> None:
        self._values = [(weakref.ref(storage), _bytes_of(storage).to("cpu", copy=True)) for storage in storages]

    def unchanged(self) -> bool:
        """One that has been freed has been replaced."""
        for reference, values in self._values:
            storage = reference()
            if storage is None or not torch.equal(_bytes_of(storage).cpu(), values):
                return False
        return True


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
