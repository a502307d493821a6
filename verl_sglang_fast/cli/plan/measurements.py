"""What `plan` measures on the real models. It is kept on disk, since importing the stack takes most of a run."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

import verl_sglang_fast
from verl_sglang_fast.cli.plan.question import Question
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.memory.inputs import EngineFootprint, ParameterCounts
from verl_sglang_fast.packages import find_package

T = TypeVar("T")
Arguments = dict[str, Any]
"""SGLang's."""
Shape = dict[str, Any]
"""The fields of a `meta_trainer.Layout`."""

CACHE_VARIABLE = "VERL_SGLANG_FAST_CACHE"
_STACK = ("verl", "sglang", "megatron-core", "megatron-bridge", "transformers", "torch")
_SIZE_NOTHING = ("disable_cuda_graph", "mem_fraction_static")
_ANY_BATCH = 256


class Stages(msgspec.Struct):
    counts: list[ParameterCounts]
    left_out: dict[str, str]
    """The overrides with which Megatron cannot build the model here, each with the cause."""


class Traced(msgspec.Struct):
    """Bytes of one sync."""

    exported: int
    received: int | None = None
    """By one engine rank, on `direct`."""
    obstacle: str | None = None


class Builder(Protocol):
    """Each method may raise a `ConfigError`."""

    def unknown_arguments(self, names: list[str]) -> list[str]: ...

    def parameter_count(self) -> int: ...

    def stages(self, shape: Shape) -> Stages: ...

    def engine(self, arguments: Arguments) -> EngineFootprint: ...

    def trace(self, shape: Shape, arguments: Arguments | None) -> Traced:
        """Without `arguments`, only the export."""


class NotKept(Exception):
    """Only a `Builder` can answer."""


class _Kept(msgspec.Struct, Generic[T]):
    value: T | None = None
    refusal: str | None = None


class Measurements:
    """A `Builder` that answers from the disk where it can."""

    def __init__(self, question: Question, builder: Builder | None = None) -> None:
        self._builder = builder
        self._folder = _cache_folder() / "plan" / _digest(_all_that_matters(question))

    @property
    def builds(self) -> bool:
        return self._builder is not None

    def unknown_arguments(self, names: list[str]) -> list[str]:
        return self._get(list[str], "unknown_arguments", names) if names else []

    def parameter_count(self) -> int:
        return self._get(int, "parameter_count")

    def stages(self, shape: Shape) -> Stages:
        return self._get(Stages, "stages", shape)

    def engine(self, arguments: Arguments) -> EngineFootprint:
        footprint = self._get(EngineFootprint, "engine", _for_any_batch(arguments))
        if footprint.plain_cache:
            return footprint
        return self._get(EngineFootprint, "engine", arguments)  # the pool for recurrent state may follow the batch

    def trace(self, shape: Shape, arguments: Arguments | None) -> Traced:
        return self._get(Traced, "trace", shape, arguments and _for_any_batch(arguments))

    def _get(self, kind: type[T], method: str, *arguments: object) -> T:
        path = self._folder / f"{_digest([method, arguments])}.json"
        kept: _Kept[T] = _Kept()
        with suppress(OSError, msgspec.DecodeError):
            kept = msgspec.json.decode(path.read_bytes(), type=_Kept[kind])  # type: ignore[valid-type]
        if kept.value is None and self._builder is not None:  # also after a refusal, whose cause may have passed
            try:
                kept = _Kept(getattr(self._builder, method)(*arguments))
            except ConfigError as error:
                kept = _Kept(refusal=str(error))
            with suppress(OSError):  # without a cache, the next run is only slower
                self._folder.mkdir(parents=True, exist_ok=True)
                path.write_bytes(msgspec.json.encode(kept))
        if kept.value is not None:
            return kept.value
        raise NotKept if kept.refusal is None else ConfigError(kept.refusal)


def _for_any_batch(arguments: Arguments) -> Arguments:
    sizing = {name: value for name, value in arguments.items() if name not in _SIZE_NOTHING}
    return {**sizing, "max_running_requests": _ANY_BATCH}


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "verl-sglang-fast")
    return Path(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or usual)).absolute()


def _all_that_matters(question: Question) -> object:
    """Code may be edited in a checkout without a new version, so ours and the model's count by their files."""
    code = list(Path(verl_sglang_fast.__file__).parent.rglob("*.py"))
    trusted = question.spec.rollout.trust_remote_code
    if trusted:
        code += question.source.glob("*.py")
    files = sorted((str(path), path.stat().st_mtime_ns) for path in code)
    return question.fields, trusted, question.variables, [str(find_package(name)) for name in _STACK], files


def _digest(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=16).hexdigest()
