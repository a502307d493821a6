"""Run a function when a module is imported, without importing it now."""

from __future__ import annotations

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]

_before: dict[str, list[Hook]] = defaultdict(list)
_after: dict[str, list[Hook]] = defaultdict(list)


def after_import(*names: str) -> Callable[[Hook], Hook]:
    """Call the decorated function with each named module once its code has run; at once if it has."""

    def register(hook: Hook) -> Hook:
        for name in names:
            if name in sys.modules:
                hook(sys.modules[name])
            else:
                _watch(_after, name, hook)
        return hook

    return register


def before_import(*names: str) -> Callable[[Hook], Hook]:
    """Call the decorated function with each named module while it is still empty."""

    def register(hook: Hook) -> Hook:
        for name in names:
            _watch(_before, name, hook)
        return hook

    return register


def _watch(hooks: dict[str, list[Hook]], name: str, hook: Hook) -> None:
    hooks[name].append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _HookedLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        for hook in _before.get(name, ()):
            hook(module)
        self._loader.exec_module(module)
        for hook in _after.get(name, ()):
            hook(module)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._searching or (name not in _before and name not in _after):
            return None
        self._searching.add(name)  # the search below comes back to this finder
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _HookedLoader(spec.loader)
        return spec


_finder = _Finder()
