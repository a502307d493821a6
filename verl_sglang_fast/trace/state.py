"""The tensors that a model owns, and where they lie."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import repeat
from operator import attrgetter, eq, getitem
from typing import TypeGuard

import torch
from torch import Tensor, nn

from verl_sglang_fast.trace.object_graph import Binding, ObjectGraph

_GEOMETRY: tuple[Callable[[Tensor], object], ...] = (attrgetter("shape"), Tensor.stride, attrgetter("dtype"))


class ModelState:
    """Some of a model's tensors, looked up afresh on each use.

    Offloading moves them and `Module.to` replaces them, so this keeps the place where each is bound.
    """

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self.bindings = list(bindings)
        self.names = [binding.name for binding in self.bindings]
        self._owners = [binding.owner for binding in self.bindings]
        self._keys = [binding.key for binding in self.bindings]
        self._sharded = any(hasattr(binding.value, "_local_tensor") for binding in self.bindings)

    @classmethod
    def of(cls, graph: ObjectGraph) -> ModelState:
        """Each tensor once."""
        first: dict[int, Binding] = {}
        for binding in graph.tensors:
            first.setdefault(id(binding.value), binding)
        return cls(first.values())

    def tensors(self) -> list[Tensor]:
        """Of a DTensor, this rank's shard."""
        bound: list[Tensor] = list(map(getitem, self._owners, self._keys))
        return list(map(getattr, bound, repeat("_local_tensor"), bound)) if self._sharded else bound

    def pick(self, names: Iterable[str]) -> ModelState:
        by_name = dict(zip(self.names, self.bindings, strict=True))
        return ModelState(map(by_name.__getitem__, names))


def flat_storages(model: nn.Module) -> dict[str, Tensor]:
    """Those of a model's parameters, buffers and attributes."""
    return storages_in(ObjectGraph([model]))


def storages_in(graph: ObjectGraph) -> dict[str, Tensor]:
    """Each storage as one flat tensor, under the name of its largest tensor. Tensors alias; these do not."""
    largest: dict[torch.UntypedStorage, tuple[str, Tensor]] = {}
    for binding in graph.tensors:
        tensor = binding.value
        if not is_plain(tensor) or not tensor.numel():
            continue
        storage = tensor.untyped_storage()
        if storage not in largest or tensor.nbytes > largest[storage][1].nbytes:
            largest[storage] = binding.name, tensor
    return {
        name: torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        for storage, (name, tensor) in largest.items()
    }


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose own memory holds its values. Wrappers such as DTensor are not."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout is torch.strided
    )


def geometry(tensors: list[Tensor]) -> list[list[object]]:
    """All that a schedule assumes about some tensors."""
    return [list(map(read, tensors)) for read in _GEOMETRY]


def has_geometry(tensors: list[Tensor], expected: list[list[object]]) -> bool:
    """This runs at each sync, so it has no Python loop over the tensors and keeps nothing for the collector."""
    return all(all(map(eq, map(read, tensors), values)) for read, values in zip(_GEOMETRY, expected, strict=True))


def same_memory(value: object, tensor: Tensor) -> bool:
    """Whether `value` is that tensor in all but identity, as it is after being wrapped in a new Parameter."""
    return (
        is_plain(value)
        and (value.untyped_storage() is tensor.untyped_storage() or not (value.numel() or tensor.numel()))
        and value.storage_offset() == tensor.storage_offset()
        and (value.shape, value.stride(), value.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
    )


def byte_span(tensor: Tensor) -> range:
    """From its first byte to its last, within its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    if not tensor.numel():
        return range(start, start)
    last = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.itemsize)


def overlapping(tensors: list[Tensor]) -> list[list[int]]:
    """The positions of the tensors, in groups whose spans overlap. Each group is ordered by where they start."""
    by_storage: dict[torch.UntypedStorage, list[tuple[int, int, int]]] = {}
    for position, tensor in enumerate(tensors):
        span = byte_span(tensor)
        by_storage.setdefault(tensor.untyped_storage(), []).append((span.start, position, span.stop))
    groups: list[list[int]] = []
    for spans in by_storage.values():
        reached = 0
        for start, position, stop in sorted(spans):
            if start >= reached:
                groups.append([])
            groups[-1].append(position)
            reached = max(reached, stop)
    return groups
