"""Notice that a model is no longer the one that was traced.

These checks compare objects, shapes, aliasing, the engine's addresses and any table that a dry run read. They run at
each sync, so for an unchanged model they have no Python loop over modules or tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from operator import getitem, is_, sub
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from verl_sglang_fast.trace.object_graph import Attributes, Binding, ObjectGraph, entries
from verl_sglang_fast.trace.outside import OutsideInputs
from verl_sglang_fast.trace.state import ModelState, geometry, has_geometry, is_plain, overlapping

_PLAIN_CONTAINERS = (dict, list, tuple)


class EngineWatch:
    """An engine's parameters, and all else that its loader writes, must stay where they are."""

    def __init__(self, model: nn.Module, written: Iterable[Tensor], inputs: OutsideInputs) -> None:
        self._model = model
        self._storages = set(map(Tensor.untyped_storage, written))
        graph = ObjectGraph([model], deep=True)
        self._state, self._objects = self._find(graph)
        self._additions = _Additions(model, graph)
        self._inputs = inputs
        tensors = self._state.tensors()
        self._geometry = geometry(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def intact(self) -> bool:
        """Whether all that the dry run saw is still in its place. The model may have gained more."""
        in_place = _holds(self._objects.unchanged) or self._follow_rebuilt_containers()
        return in_place and _holds(self._tensors_unchanged)

    def unchanged(self) -> bool:
        return self.intact() and not self._additions.found() and self._inputs.unchanged()

    def _find(self, graph: ObjectGraph) -> tuple[ModelState, _Objects]:
        watched = []
        for binding in graph.tensors:
            tensor = binding.value
            if is_plain(tensor) and (isinstance(tensor, nn.Parameter) or tensor.untyped_storage() in self._storages):
                watched.append(binding)
        return ModelState(watched), _Objects(graph, watched)

    def _follow_rebuilt_containers(self) -> bool:
        """Some loaders make a new dict or list of the same tensors at each load, which changes nothing."""
        state, objects = self._find(ObjectGraph([self._model], deep=True))
        if state.names != self._state.names or not objects.differ_only_in_containers(self._objects):
            return False
        self._state = state
        self._objects = objects
        self._additions.look_again()
        return True

    def _tensors_unchanged(self) -> bool:
        tensors = self._state.tensors()
        return list(map(Tensor.data_ptr, tensors)) == self._addresses and has_geometry(tensors, self._geometry)


class TrainerWatch:
    """A trainer's tensors move when it offloads, so this follows their identity, and which of them share memory.

    An export may read a source under another name, which must not come apart from it.
    """

    def __init__(self, graph: ObjectGraph, sources: ModelState, inputs: OutsideInputs) -> None:
        parameters = [binding for binding in graph.tensors if isinstance(binding.value, nn.Parameter)]
        aliases, leaders = _aliases(graph, sources)
        self._sources = sources
        self._aliases = ModelState(aliases)
        self._leaders = ModelState(leaders)
        self._objects = _Objects(graph, [*sources.bindings, *aliases], parameters)
        self._registries = _registries(graph)
        self._sizes = list(map(len, self._registries))
        self._inputs = inputs
        self._geometry = geometry(sources.tensors())
        self._alias_geometry = geometry(self._aliases.tensors())
        self._distances = self._alias_distances()

    def unchanged(self) -> bool:
        return (
            list(map(len, self._registries)) == self._sizes
            and _holds(self._objects.unchanged)
            and _holds(self._tensors_unchanged)
            and self._inputs.unchanged()
        )

    def _tensors_unchanged(self) -> bool:
        return (
            has_geometry(self._sources.tensors(), self._geometry)
            and has_geometry(self._aliases.tensors(), self._alias_geometry)
            and self._alias_distances() == self._distances
        )

    def _alias_distances(self) -> list[int]:
        return list(map(sub, *(map(Tensor.data_ptr, each.tensors()) for each in (self._aliases, self._leaders))))


class _Objects:
    """The tree of modules, the parameters and buffers that are None, and the objects on the way to some tensors."""

    def __init__(self, graph: ObjectGraph, reached: Iterable[Binding], also: Iterable[Binding] = ()) -> None:
        pointers: dict[tuple[int, object], tuple[Any, Any]] = {}
        for registry in _registries(graph):
            for key, value in registry.items():
                if not isinstance(value, Tensor):
                    pointers[id(registry), key] = registry, key
        for place in (*also, *(binding.parent for binding in reached)):
            while place is not None and (id(place.owner), place.key) not in pointers:
                pointers[id(place.owner), place.key] = place.owner, place.key
                place = place.parent
        self._owners = [owner for owner, _ in pointers.values()]
        self._keys = [key for _, key in pointers.values()]
        self._values = list(map(getitem, self._owners, self._keys))

    def unchanged(self) -> bool:
        return all(map(is_, map(getitem, self._owners, self._keys), self._values))

    def differ_only_in_containers(self, other: _Objects) -> bool:
        if self._keys != other._keys:
            return False
        for ours, theirs in zip(self._values, other._values, strict=True):
            if ours is not theirs and not (type(ours) is type(theirs) and type(ours) in _PLAIN_CONTAINERS):
                return False
        return True


class _Additions:
    """Tensors and modules that an engine gains, such as a cache that a forward pass makes and a load would renew.

    The model is walked again only if a container has changed its size, or if something has replaced a None or an
    empty container.
    """

    def __init__(self, model: nn.Module, graph: ObjectGraph) -> None:
        self._model = model
        self._modules = graph.modules
        self._names = {binding.name for binding in graph.tensors}
        self._storages = WeakSet(b.value.untyped_storage() for b in graph.tensors if is_plain(b.value))
        self._note(graph)

    def look_again(self) -> None:
        """Have `found` walk the model, since the containers that it knows may no longer be the model's."""
        self._sizes: list[int] = []

    def found(self) -> bool:
        if _holds(self._looks_the_same):
            return False
        graph = ObjectGraph([self._model], deep=True)
        if graph.modules != self._modules or any(map(self._is_new, graph.tensors)):
            return True
        self._note(graph)
        return False

    def _is_new(self, binding: Binding) -> bool:
        """Another name for known memory is not new, unless it is a parameter's, by which loaders find tensors."""
        tensor = binding.value
        if binding.name in self._names or not is_plain(tensor):
            return False
        is_parameter = binding.parent is None and isinstance(tensor, nn.Parameter)
        return is_parameter or tensor.untyped_storage() not in self._storages

    def _note(self, graph: ObjectGraph) -> None:
        self._containers = [owner for owner in graph.containers if not isinstance(owner, tuple | Attributes)]
        self._sizes = list(map(len, self._containers))
        nones = []
        empties = []
        for owner in self._containers:
            if type(owner) is not dict:
                continue
            for key, value in entries(owner):
                if value is None:
                    nones.append((owner, key))
                elif type(value) in _PLAIN_CONTAINERS and not value:
                    empties.append((owner, key))
        self._nones = [owner for owner, _ in nones], [key for _, key in nones]
        self._empties = [owner for owner, _ in empties], [key for _, key in empties]

    def _looks_the_same(self) -> bool:
        return (
            list(map(len, self._containers)) == self._sizes
            and all(map(is_, map(getitem, *self._nones), repeat(None)))
            and not any(map(len, map(getitem, *self._empties)))
        )


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (LookupError, AttributeError, TypeError):  # a place is gone, or holds no tensor
        return False


def _registries(graph: ObjectGraph) -> list[Mapping[str, object]]:
    return [registry for module in graph.modules for registry in (module._modules, module._parameters, module._buffers)]


def _aliases(graph: ObjectGraph, sources: ModelState) -> tuple[list[Binding], list[Binding]]:
    """The places that hold some of a source's memory, and that source for each."""
    # A source that is a parameter stays the same object in all its places, which is checked anyway.
    same = {id(binding.value) for binding in sources.bindings if isinstance(binding.value, nn.Parameter)}
    everything = ModelState([*sources.bindings, *(other for other in graph.tensors if id(other.value) not in same)])
    aliases = []
    leaders = []
    for group in overlapping(everything.tensors()):
        leader, *others = sorted(group)
        if leader < len(sources.bindings):
            aliases += [everything.bindings[position] for position in others]
            leaders += [everything.bindings[leader]] * len(others)
    return aliases, leaders
