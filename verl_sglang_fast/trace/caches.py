"""Find what a real forward pass computes from the weights alone and keeps, and how to compute it again.

GLM-4.5's router, for one, keeps an fp32 copy of its weight from the first pass on, which no load renews.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from verl_sglang_fast.trace.operations import takes_only_a_shape, tensors_in, written_arguments
from verl_sglang_fast.trace.state import is_plain


@dataclass(eq=False)
class _Memory:
    """One storage whose contents depend on no request."""

    storage: ref[UntypedStorage]
    is_source: bool = False
    """The model held it before the pass."""
    is_blank: bool = False
    """Nothing that we saw has written it. A kernel that PyTorch does not dispatch may have."""


@dataclass(frozen=True)
class _View:
    memory: _Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def over(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class _Step:
    op: OpOverload
    arguments: tuple[Sequence[object], dict[str, object]]
    """The positional ones and those by keyword, with a `_View` for each tensor."""
    reads: list[_Memory]
    writes: list[_Memory]
    results: list[_Memory]


class Cache:
    """It keeps no tensor alive, so it ends when the model lets go of it or of one of its sources."""

    def __init__(self, memory: _Memory, tape: list[_Step]) -> None:
        self._memory = memory
        self._steps: list[_Step] = []
        needed = {memory}
        for step in reversed(tape):
            if needed.intersection(step.writes):
                self._steps.append(step)
                needed.update(step.reads)
        self._steps.reverse()
        self._sources = [each for each in needed if each.is_source]

    @property
    def storage(self) -> UntypedStorage | None:
        return self._memory.storage()

    @property
    def is_in_use(self) -> bool:
        return bool(self._sources) and all(each.storage() is not None for each in (self._memory, *self._sources))

    def follows(self, changed: set[UntypedStorage]) -> bool:
        return any(source.storage() in changed for source in self._sources)

    def renew(self) -> None:
        """Into its old memory, which CUDA graphs go on reading."""
        storages: dict[_Memory, Any] = {source: source.storage() for source in self._sources}
        for step in self._steps:
            args, kwargs = tree_map_only(_View, lambda view: view.over(storages[view.memory]), step.arguments)
            results = tensors_in(step.op(*args, **kwargs))
            for memory, tensor in zip(step.results, results, strict=True):
                storages.setdefault(memory, tensor.untyped_storage())
        _as_bytes(self.storage).copy_(_as_bytes(storages[self._memory]))


class CacheRecorder(TorchDispatchMode):
    """Every operation runs as usual. Those that depend on nothing but the `sources` are also noted."""

    supports_higher_order_operators = True

    def __init__(self, sources: Iterable[UntypedStorage]) -> None:
        super().__init__()
        self._known: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        for storage in sources:
            self._known[storage] = _Memory(ref(storage), is_source=True)
        self._tape: list[_Step] = []
        self.read: WeakSet[UntypedStorage] = WeakSet()
        """The sources whose values some operation has used."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would leave its functions uncompiled in this pass."""
        return True

    def caches(self) -> list[Cache]:
        """Call it after the pass, when all that was only a step on the way has been freed."""
        found = [Cache(memory, self._tape) for memory in self._known.values() if not memory.is_source]
        return [cache for cache in found if cache.is_in_use]

    def __torch_dispatch__(
        self,
        op: Callable[..., object],
        types: Collection[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        results = tensors_in(result)
        if isinstance(op, OpOverload) and all(map(is_plain, inputs + results)):
            self._note(op, args, kwargs, inputs, results)
        return result

    def _note(
        self,
        op: OpOverload,
        args: Sequence[object],
        kwargs: dict[str, object],
        inputs: list[Tensor],
        results: list[Tensor],
    ) -> None:
        given = set(map(Tensor.untyped_storage, inputs))
        made = set(map(Tensor.untyped_storage, results)) - given
        written = set(map(Tensor.untyped_storage, written_arguments(op, args, kwargs)))
        if results and not (made or written):
            return  # a view
        if not takes_only_a_shape(op):
            self.read.update(storage for storage in given if self._is_source(storage))
        if not self._is_repeatable(op, given, written):
            for storage in written:
                if not self._is_source(storage):
                    self._known.pop(storage, None)
            return
        for storage in made:
            self._known[storage] = _Memory(ref(storage), is_blank="empty" in op.name())
        for storage in written:
            self._known[storage].is_blank = False
        arguments = tree_map_only(Tensor, self._view_of, (args, kwargs))
        reads = [self._known[storage] for storage in given]
        writes = [self._known[storage] for storage in made | written]
        of_results = [self._known[tensor.untyped_storage()] for tensor in results]
        self._tape.append(_Step(op, arguments, reads, writes, of_results))

    def _is_repeatable(self, op: OpOverload, given: set[UntypedStorage], written: set[UntypedStorage]) -> bool:
        if any(storage not in self._known for storage in given) or any(map(self._is_source, written)):
            return False
        if any(self._known[storage].is_blank for storage in given - written):
            return False
        if "c10d" in op.namespace or torch.Tag.nondeterministic_seeded in op.tags:
            return False
        # What a CUDA graph captures, it computes again at each replay.
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def _is_source(self, storage: UntypedStorage) -> bool:
        return storage in self._known and self._known[storage].is_source

    def _view_of(self, tensor: Tensor) -> _View:
        memory = self._known[tensor.untyped_storage()]
        return _View(memory, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _as_bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
