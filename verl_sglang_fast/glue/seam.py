"""A seam is one thing in verl, SGLang or Megatron that we depend on. Each integration lists its own in `seams`.

Every process that imports verl imports this module, so it must import nothing heavy.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.definitions import Location, is_defined
from verl_sglang_fast.import_hooks import after_import

Function = Callable[..., Any]


@dataclass(frozen=True)
class Feature:
    name: str
    without: str | None = None
    """What happens in its place. None means that a job which uses it is refused."""


CORE = Feature("every job")
VARIANT = Feature("only some releases", "we use what the others have")
"""For a seam by which we tell releases apart. Its absence is no loss."""
MEGATRON = Feature("a Megatron trainer")
FSDP = Feature("an FSDP trainer")
LORA = Feature("a LoRA adapter")
FP8 = Feature("an FP8 rollout")
DRAFT = Feature("a trained draft model")
ROUTER_REPLAY = Feature("router replay")
STANDALONE = Feature("engines on GPUs of their own")
DISAGGREGATION = Feature("engines for prefill and for decode")
OFFLOAD = Feature("our offload of the trainer", "verl offloads it, as its flags say")
TUNING = Feature("memory tuning")
PLAN = Feature("the plan command")


@dataclass(frozen=True)
class Seam:
    feature: Feature
    locations: tuple[str, ...]
    """Where it may live. The first that exists counts."""

    def __str__(self) -> str:
        return " or ".join(self.locations)

    def find(self) -> str | None:
        """Where it lives in the installed code, if anywhere."""
        return _first_defined(self.locations)

    @property
    def exists(self) -> bool:
        return self.find() is not None

    def dotted_name(self) -> str:
        module, names, _ = self._location()
        return ".".join((module, *names))

    def get(self) -> Any:
        return getattr(*self._owner_and_name())

    def set(self, value: object) -> None:
        setattr(*self._owner_and_name(), value)

    @contextmanager
    def replaced(self, value: object) -> Iterator[None]:
        owner, name = self._owner_and_name()
        with replaced(owner, name, value):
            yield

    def wrapped(self, wrapper: Function) -> AbstractContextManager[None]:
        """As `wrap`, within a block."""
        return self.replaced(_wrapped(self.get(), wrapper))

    def wrap(self, wrapper: Function) -> Function:
        """A decorator. Once the function's module is imported, calls go to `wrapper`, with the original first.

        This runs in jobs that are not ours too, so a missing function is left for `check_stack` to report.
        """
        for location in map(Location.parse, self.locations):
            after_import(location.module)(functools.partial(_wrap_if_present, location.names, wrapper))
        return wrapper

    def _location(self) -> Location:
        found = self.find()
        if found is None:
            raise ConfigError(f"the installed code lacks {self}, which {self.feature.name} needs.")
        return Location.parse(found)

    def _owner_and_name(self) -> tuple[object, str]:
        module, names, _ = self._location()
        return functools.reduce(getattr, names[:-1], import_module(module)), names[-1]


class SeamTable(list[Seam]):
    def add(self, feature: Feature, *locations: str) -> Seam:
        """One seam, which may live in any of these."""
        self.append(Seam(feature, locations))
        return self[-1]

    def add_all(self, feature: Feature, owner: str, names: str) -> None:
        """A seam for each name in `owner`, which is a module or a `module:Class`."""
        separator = "." if ":" in owner else ":"
        for name in names.split():
            self.add(feature, f"{owner}{separator}{name}")


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, that attribute has another value."""
    original = inspect.getattr_static(owner, name)  # a classmethod must go back as one
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def argument_of(name: str, function: Function, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    """What a call gives that parameter. None if the function has no such parameter."""
    try:
        return inspect.signature(function).bind(*args, **kwargs).arguments.get(name)
    except TypeError:  # the call itself is about to say so
        return None


@functools.cache
def _first_defined(locations: tuple[str, ...]) -> str | None:
    for text in locations:
        location = Location.parse(text)
        if _is_loaded(location) or is_defined(location):
            return text
    return None


def _is_loaded(location: Location) -> bool:
    """To read a module's source instead takes milliseconds, which a first save or sync would wait for."""
    found: object = sys.modules.get(location.module)
    for name in location.names:
        found = None if found is None else inspect.getattr_static(found, name, None)
    return found is not None and location.parameter is None


def _wrap_if_present(names: tuple[str, ...], wrapper: Function, module: object) -> None:
    owner = module
    for name in names[:-1]:
        owner = getattr(owner, name, None)
    original = inspect.getattr_static(owner, names[-1], None)
    if inspect.isfunction(original):
        setattr(owner, names[-1], _wrapped(original, wrapper))


def _wrapped(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    return wrapped
