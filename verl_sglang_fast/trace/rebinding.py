"""Follow code that binds new tensors in a model, and give their values to the old memory where that is possible."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from verl_sglang_fast.trace.object_graph import Binding, ObjectGraph
from verl_sglang_fast.trace.state import is_plain, overlapping, same_memory


class _Bound(NamedTuple):
    binding: Binding
    tensor: Tensor
    data: Tensor
    """The memory that the tensor pointed at when it was found."""

    @property
    def indirectness(self) -> int:
        """0 for a module's parameter, 1 for its buffer or attribute, 2 for what a container or a helper holds."""
        if self.binding.parent is not None:
            return 2
        return 0 if isinstance(self.tensor, nn.Parameter) else 1


class Bindings:
    """What each name in a model is bound to at one moment."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._modules = graph.modules
        plain = (binding for binding in graph.tensors if is_plain(binding.value))
        self._bound = {binding.name: _Bound(binding, binding.value, binding.value.data) for binding in plain}

    def rebound(self, later: Bindings) -> list[str]:
        """What has other memory by then, or is gone. A new name for old memory is no change: it needs no copy."""
        old = {bound.data.untyped_storage() for bound in self._bound.values()}
        changed = [name for name in self._bound if name not in later._bound or self._has_moved(name, later)]
        added = (name for name in later._bound if name not in self._bound)
        changed += [name for name in added if later._bound[name].data.untyped_storage() not in old]
        known = set(map(id, self._modules))
        return changed + [f"a new {type(module).__name__}" for module in later._modules if id(module) not in known]

    def copy_back(self, later: Bindings) -> list[str]:
        """Where a like tensor has taken an old one's place, the old one gets its values and its place back.

        CUDA graphs go on reading the old memory, and only that memory sleeps. Returns their names.
        """
        names = [name for name in self._bound if name in later._bound and self._is_replaced_by_like(name, later)]
        while names and (blocked := self._still_in_use(names, later)):
            names = [name for name in names if name not in blocked]
        old = {self._bound[name].data.untyped_storage() for name in names}
        # A new tensor may be a view of an old one, or another old one, as after a swap.
        values = []
        for name in names:
            value = later._bound[name].data
            values.append(value.clone() if value.untyped_storage() in old else value)
        for name, value in zip(names, values, strict=True):
            _, tensor, data = self._bound[name]
            place, new, _ = later._bound[name]
            tensor.data = data.copy_(value)
            if new is not tensor:
                place.owner[place.key] = tensor
        return names

    def _has_moved(self, name: str, later: Bindings) -> bool:
        return not same_memory(later._bound[name].data, self._bound[name].data)

    def _is_replaced_by_like(self, name: str, later: Bindings) -> bool:
        old = self._bound[name]
        new = later._bound[name]
        return (
            self._has_moved(name, later)
            and (new.data.shape, new.data.dtype) == (old.data.shape, old.data.dtype)
            and 0 not in old.data.stride()
            and (new.tensor is old.tensor or not isinstance(new.binding.owner, tuple))
        )

    def _still_in_use(self, names: list[str], later: Bindings) -> set[str]:
        """Those whose old memory has to hold other values, because the code has untied two tensors."""
        copying = set(names)
        others = [name for name in later._bound if name not in copying]
        memory = [self._bound[name].data for name in names]
        memory += [later._bound[name].data for name in others]
        blocked: set[str] = set()
        for group in overlapping(memory):
            rebound = [names[position] for position in group if position < len(names)]
            staying = [others[position - len(names)] for position in group if position >= len(names)]
            if rebound and not self._follow_one_tensor(rebound, staying, later):
                blocked.update(rebound)
        return blocked

    def _follow_one_tensor(self, rebound: list[str], staying: list[str], later: Bindings) -> bool:
        """Whether all these names stand for one tensor. An alias in a list follows its parameter; a peer does not."""
        for earlier, name in pairwise(rebound):
            if not all(same_memory(each._bound[name].data, each._bound[earlier].data) for each in (self, later)):
                return False
        most_direct = min(self._bound[name].indirectness for name in rebound)
        return all(
            name in self._bound and not self._has_moved(name, later) and self._bound[name].indirectness > most_direct
            for name in staying
        )


def bindings_of(model: nn.Module) -> Bindings:
    return Bindings(ObjectGraph([model], deep=True))
