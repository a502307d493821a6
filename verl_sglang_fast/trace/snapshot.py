"""Undo what a dry run does to Python objects."""

from __future__ import annotations

from collections import deque
from itertools import chain
from operator import is_
from typing import Any

from verl_sglang_fast.trace.object_graph import Attributes, ObjectGraph
from verl_sglang_fast.trace.state import is_plain, same_memory


class Snapshot:
    """The contents of each container of a graph, and the memory that each of its tensors points at."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._containers = [owner for owner in graph.containers if not isinstance(owner, tuple)]
        self._contents = list(map(_contents, self._containers))
        tensors = {id(binding.value): binding.value for binding in graph.tensors}
        self._data = [(tensor, tensor.data) for tensor in tensors.values() if is_plain(tensor)]

    def restore(self) -> None:
        for owner, saved in zip(self._containers, self._contents, strict=True):
            now = _contents(owner)
            if len(now) != len(saved) or not all(map(is_, now, saved)):
                _refill(owner, saved)
        for tensor, data in self._data:
            if not same_memory(tensor, data):
                tensor.data = data


def _contents(owner: Any) -> tuple[object, ...]:
    """Of a mapping, its keys and values by turns."""
    if not owner:
        return ()
    if isinstance(owner, list | set | deque):
        return tuple(owner)
    return tuple(chain.from_iterable(owner.items() if isinstance(owner, Attributes) else dict.items(owner)))


def _refill(owner: Any, saved: tuple[Any, ...]) -> None:
    if isinstance(owner, list | set | deque):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(saved)
        return
    pairs = dict(zip(saved[::2], saved[1::2], strict=True))
    if isinstance(owner, Attributes):
        for name in dict(owner.items()).keys() - pairs.keys():
            del owner[name]
    else:
        owner.clear()
    for key, value in pairs.items():
        owner[key] = value
