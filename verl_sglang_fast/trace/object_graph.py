"""Find the tensors that a model holds, and the containers through which it holds them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from math import inf
from types import CellType, FunctionType, MemberDescriptorType, MethodType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_REGISTRIES = frozenset(("_parameters", "_buffers", "_modules"))
_SCALARS = frozenset((NoneType, bool, int, float, str, bytes))
_CLASS_STATE = (dict, list, set, Tensor, FunctionType, int, NoneType)
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"torch", __name__.partition(".")[0]}
"""Their objects, such as loggers, queues and process groups, change in other threads and hold no weights."""


class Binding(NamedTuple):
    """A place that holds a value: `owner[key]`."""

    name: str
    owner: Any
    key: Any
    parent: Binding | None
    """The place that holds the owner. None if the owner is part of a module."""

    @property
    def value(self) -> Any:
        return self.owner[self.key]


class Attributes:
    """Attributes that are in no `__dict__` of an instance, as a mapping: slots, a closure's cell, those of a class."""

    def __init__(self, holder: object, names: Iterable[str]) -> None:
        self._holder = holder
        self._names = tuple(names)

    def __getitem__(self, name: str) -> object:
        try:
            return getattr(self._holder, name)
        except (AttributeError, ValueError):  # an empty cell raises the second
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._holder, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._holder, name)

    def items(self) -> Iterator[tuple[str, object]]:
        for name in self._names:
            try:
                yield name, self[name]
            except KeyError:
                continue


class ObjectGraph:
    """A walk of models. A tensor that is held in several places has a binding for each, the most direct one first."""

    def __init__(self, models: Iterable[nn.Module], deep: bool = False) -> None:
        """It finds parameters, buffers and attributes, also in containers. `deep` adds helper objects and closures."""
        self.tensors: list[Binding] = []
        self.containers: list[Any] = []
        self.modules: list[nn.Module] = []
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._queue: deque[tuple[str, object, Binding | None, float]] = deque()
        depth = inf if deep else 0
        for position, model in enumerate(models):
            label = f"chunk {position}: " if position else ""
            self._walk_model(model, label, depth)

    def add_callable(self, function: object) -> None:
        """Add what a function holds. That ends at the first object, which may be a whole training engine."""
        self._queue.append(("", (function,), None, 1))
        self._drain()

    def _walk_model(self, model: nn.Module, label: str, depth: float) -> None:
        modules = [(label + prefix, module) for prefix, module in model.named_modules() if self._is_new(module)]
        for name, module in modules:
            self.modules.append(module)
            self.containers.append(module._modules)
            self._queue += (name, module._parameters, None, depth), (name, module._buffers, None, depth)
        self._drain(only=len(self._queue))
        # Attributes come second, because wrappers keep lists of their children's parameters.
        skipped = _REGISTRIES if depth else _MODULE_INTERNALS
        for name, module in modules:
            self._visit(name, vars(module), None, depth, skipped)
            if depth:
                self._add_class(name, type(module), depth)
        self._drain()

    def _drain(self, only: float = inf) -> None:
        while self._queue and only:
            self._visit(*self._queue.popleft())
            only -= 1

    def _visit(
        self, name: str, owner: object, parent: Binding | None, depth: float, skipped: frozenset[str] = frozenset()
    ) -> None:
        self.containers.append(owner)
        for position, (key, value) in enumerate(entries(owner)):
            kind = type(value)
            if kind in _SCALARS or (skipped and key in skipped):
                continue
            is_container = issubclass(kind, dict | list | tuple | set | deque)
            if is_container and not value:
                self.containers.append(value)
                continue
            is_tensor = issubclass(kind, Tensor)
            if not (is_container or is_tensor or depth):
                continue
            label = key if isinstance(key, str | int) else position
            binding = Binding(f"{name}.{label}".lstrip("."), owner, key, parent)
            if is_tensor:
                self._add_tensor(binding)
            if is_container and self._is_new(value):
                self._queue.append((binding.name, value, binding, depth))
            elif not is_container and depth and self._is_new(value):
                self._add_object(binding, value, depth)

    def _add_tensor(self, binding: Binding) -> None:
        """Names must be unique, and those of a class's attribute and of its instance's are the same."""
        while binding.name in self._names:
            binding = binding._replace(name=f"{binding.name}'")
        self._names.add(binding.name)
        self.tensors.append(binding)

    def _add_object(self, binding: Binding, value: Any, depth: float) -> None:
        name = binding.name
        kind: type = type(value)
        is_open = _is_open(kind)
        slots = _slots(kind)
        owners: list[object] = []
        if kind is FunctionType:
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._queue.append((f"{name}.{variable}", _cell(cell), binding, depth))
            owners = [vars(value), value.__defaults__ or (), value.__kwdefaults__ or ()]
        elif kind is MethodType:
            owners = [(value.__self__, value.__func__)]
        elif kind is partial:
            owners = [(value.func, *value.args), value.keywords]
        elif kind is SimpleNamespace:
            owners = [vars(value)]
        elif issubclass(kind, Tensor | nn.Module) or (is_open and not issubclass(kind, type)):
            depth -= 1
            owners = [Attributes(value, slots)] if slots else []
            if kind.__dictoffset__:
                owners.append(object.__getattribute__(value, "__dict__"))
            if depth:
                self._add_class(name, kind, depth)
        self._queue += ((name, owner, binding, depth) for owner in owners)

    def _add_class(self, name: str, kind: type, depth: float) -> None:
        if not self._is_new(kind):
            return
        for base in filter(_is_open, kind.__mro__):
            names = [key for key, value in vars(base).items() if issubclass(type(value), _CLASS_STATE)]
            self._queue.append((name, Attributes(base, (key for key in names if key[:2] != "__")), None, depth))

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value  # held, so that no other object can take its id
        return True


def entries(owner: Any) -> list[tuple[Any, Any]]:
    """The (key, value) pairs of a container of an `ObjectGraph`."""
    if isinstance(owner, dict):
        return list(dict.items(owner))  # a subclass may load things when it is asked
    if isinstance(owner, Attributes):
        return list(owner.items())
    return [] if isinstance(owner, set) else list(enumerate(owner))


def _cell(cell: CellType) -> Attributes:
    return Attributes(cell, ["cell_contents"])


@cache
def _is_open(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _OPAQUE_PACKAGES


@cache
def _slots(kind: type) -> tuple[str, ...]:
    names = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, value in vars(base).items() if type(value) is MemberDescriptorType]
    return tuple(names)
