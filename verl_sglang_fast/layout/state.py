"""The tensors that a model owns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, eq, getitem
from typing import Any

from torch import Tensor, nn

_GEOMETRY: tuple[Any, ...] = (attrgetter("shape"), Tensor.stride, attrgetter("dtype"))


class ModelState:
    """Parameters, buffers and plain tensor attributes, each once, looked up afresh on each use.

    Offloading moves them and `Module.to` replaces them, so this keeps the place where each is bound.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.names: list[str] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        seen: set[int] = set()
        for position, model in enumerate(models):
            for name, owner, key in bindings(model):
                if id(owner[key]) not in seen:
                    seen.add(id(owner[key]))
                    self.names.append(name if position == 0 else f"{name} (chunk {position})")
                    self._owners.append(owner)
                    self._keys.append(key)
        self._sharded = any(hasattr(tensor, "_local_tensor") for tensor in map(getitem, self._owners, self._keys))

    def tensors(self) -> list[Tensor]:
        """Of a DTensor, this rank's shard."""
        bound: list[Any] = list(map(getitem, self._owners, self._keys))
        return list(map(getattr, bound, repeat("_local_tensor"), bound)) if self._sharded else bound

    def pick(self, names: Iterable[str]) -> ModelState:
        index = {name: position for position, name in enumerate(self.names)}
        picked = ModelState([])
        picked.names, picked._sharded = list(names), self._sharded
        picked._owners = [self._owners[index[name]] for name in picked.names]
        picked._keys = [self._keys[index[name]] for name in picked.names]
        return picked


def geometry(tensors: list[Tensor]) -> list[list[Any]]:
    """All that a plan assumes about some tensors."""
    return [list(map(read, tensors)) for read in _GEOMETRY]


def has_geometry(tensors: list[Tensor], expected: list[list[Any]]) -> bool:
    """This runs at each sync, so it has no Python loop over the tensors and keeps nothing for the collector."""
    return all(all(map(eq, map(read, tensors), values)) for read, values in zip(_GEOMETRY, expected, strict=True))


def same_memory(value: Any, tensor: Tensor) -> bool:
    """Whether `value` is that tensor in all but identity, as it is after being wrapped in a new Parameter."""
    return (
        isinstance(value, Tensor)
        and (value.untyped_storage() is tensor.untyped_storage() or not (value.numel() or tensor.numel()))
        and value.storage_offset() == tensor.storage_offset()
        and geometry([value]) == geometry([tensor])
    )


@contextmanager
def keeping_addresses(model: nn.Module) -> Iterator[list[str]]:
    """Where the block binds a new tensor in place of a like one, the old one gets its values and its place back.

    CUDA graphs go on reading the old memory, and only that memory sleeps. Afterwards the list names them.
    """
    before = [(name, owner, key, owner[key], owner[key].data) for name, owner, key in bindings(model)]
    kept: list[str] = []
    yield kept
    for name, owner, key, tensor, data in before:
        new = owner[key]
        if (
            isinstance(new, Tensor)
            and not same_memory(new, data)
            and (new.shape, new.dtype) == (data.shape, data.dtype)
        ):
            tensor.data = data.copy_(new.clone())  # the new one may be a view of the old
            if new is not tensor:
                owner[key] = tensor
            kept.append(name)


def bindings(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """(name, container, key) for each tensor bound in a module, also inside lists, tuples and dicts."""
    modules = list(model.named_modules())
    for prefix, module in modules:
        for owner in (module._parameters, module._buffers):
            yield from _bound(prefix, owner, list(owner))
    for prefix, module in modules:  # last, because wrappers keep lists of their children's parameters
        attributes = vars(module)
        yield from _bound(prefix, attributes, [key for key in attributes if key not in _MODULE_INTERNALS])


_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _bound(prefix: str, owner: Any, keys: Iterable[Any], depth: int = 3) -> Iterator[tuple[str, Any, Any]]:
    for key in keys:
        value, name = owner[key], f"{prefix}.{key}".lstrip(".")
        if isinstance(value, Tensor):
            yield name, owner, key
        elif depth and isinstance(value, dict):
            yield from _bound(name, value, [key for key in value if not isinstance(key, Tensor)], depth - 1)
        elif depth and isinstance(value, list | tuple):
            yield from _bound(name, value, range(len(value)), depth - 1)
