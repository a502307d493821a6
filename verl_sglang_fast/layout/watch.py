"""Notice that a model is no longer the one that was traced.

These checks run at each sync, so they have no Python loop over modules or tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import repeat
from operator import getitem, is_, sub
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from verl_sglang_fast.layout.object_graph import Attributes, Binding, ObjectGraph, entries
from verl_sglang_fast.layout.outside import OutsideInputs
from verl_sglang_fast.layout.state import ModelState, geometry, has_geometry, is_plain, overlapping


class EngineWatch:
    """An engine's parameters, and all else that its loader writes, must stay where they are."""

    def __init__(self, model: nn.Module, written: Iterable[Tensor], inputs: OutsideInputs) -> None:
        graph, storages = ObjectGraph([model], deep=True), set(map(Tensor.untyped_storage, written))
        self._state = ModelState(
            binding
            for binding in graph.tensors
            if is_plain(tensor := binding.value)
            if isinstance(tensor, nn.Parameter) or tensor.untyped_storage() in storages
        )
        self._objects = _Objects(graph, self._state.bindings)
        self._additions = _Additions(model, graph)
        self._inputs = inputs
        tensors = self._state.tensors()
        self._geometry, self._addresses = geometry(tensors), list(map(Tensor.data_ptr, tensors))

    def intact(self) -> bool:
        """Whether all that the dry run saw is still in its place. The model may have gained more."""
        return _holds(self._objects.unchanged) and _holds(self._tensors_unchanged)

    def unchanged(self) -> bool:
        return self.intact() and not self._additions.found() and self._inputs.unchanged()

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
        self._sources, self._aliases, self._leaders = sources, ModelState(aliases), ModelState(leaders)
        self._objects = _Objects(graph, [*sources.bindings, *aliases], parameters)
        self._registries = _registries(graph)
        self._sizes = list(map(len, self._registries))
        self._inputs = inputs
        self._geometry = geometry(sources.tensors())
        self._alias_geometry, self._distances = geometry(self._aliases.tensors()), self._alias_distances()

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
        pointers: dict[tuple[int, Any], tuple[Any, Any]] = {}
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


class _Additions:
    """Tensors and modules that an engine gains, such as a cache that a forward pass makes and a load would renew.

    The model is walked again only if a container has changed its size, or a None has been replaced.
    """

    def __init__(self, model: nn.Module, graph: ObjectGraph) -> None:
        self._model = model
        self._modules = graph.modules
        self._names = {binding.name for binding in graph.tensors}
        self._storages = WeakSet(b.value.untyped_storage() for b in graph.tensors if is_plain(b.value))
        self._note(graph)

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
        dicts = (owner for owner in self._containers if type(owner) is dict)
        empty = [(owner, key) for owner in dicts for key, value in entries(owner) if value is None]
        self._owners, self._keys = [owner for owner, _ in empty], [key for _, key in empty]

    def _looks_the_same(self) -> bool:
        still_empty = map(is_, map(getitem, self._owners, self._keys), repeat(None))
        return list(map(len, self._containers)) == self._sizes and all(still_empty)


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (LookupError, AttributeError, TypeError):  # a place is gone, or holds no tensor
        return False


def _registries(graph: ObjectGraph) -> list[dict[str, Any]]:
    return [registry for module in graph.modules for registry in (module._modules, module._parameters, module._buffers)]


def _aliases(graph: ObjectGraph, sources: ModelState) -> tuple[list[Binding], list[Binding]]:
    """The places that hold some of a source's memory, and that source for each."""
    # A source that is a parameter stays the same object in all its places, which is checked anyway.
    same = {id(binding.value) for binding in sources.bindings if isinstance(binding.value, nn.Parameter)}
    everything = ModelState([*sources.bindings, *(other for other in graph.tensors if id(other.value) not in same)])
    aliases, leaders = [], []
    for group in overlapping(everything.tensors()):
        leader, *others = sorted(group)
        if leader < len(sources.bindings):
            aliases += [everything.bindings[position] for position in others]
            leaders += [everything.bindings[leader]] * len(others)
    return aliases, leaders
