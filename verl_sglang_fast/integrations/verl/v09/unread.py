"""Keys that were added with "+" or "++", which Hydra takes without a word, and that verl never reads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

import yaml  # type: ignore[import-untyped]
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.integrations.verl.v09.config_reads import Source
from verl_sglang_fast.options import PREFIX
from verl_sglang_fast.packages import find_package

Key = tuple[str, ...]

# verl hands these sections on whole, so their keys are for another library to judge, or are names of the user's choice.
_FREE = re.compile(r"override_\w+|(?!ray_)\w+_kwargs|\w+_nsight_options|ray_init|transfer_queue|teacher_models")
_CONFIG_VARIABLE = re.compile(r"conf|cfg")
_INTERPOLATION = re.compile(r"\$\{(?:[\w.]+:)?[\s'\"]*(\.*)(\w[\w.]*)")


class Unread(NamedTuple):
    key: str
    likely: str | None

    @property
    def message(self) -> str:
        advice = f"Did you mean {self.likely}?" if self.likely else "Remove it, unless code of your own reads it."
        return f"verl never reads {self.key}. {advice}"


def unread_keys(job: DictConfig, overrides: Sequence[str]) -> Iterator[Unread]:
    added = list(dict.fromkeys(_added_keys(overrides)))
    if not added:
        return
    values = dict(_leaves(OmegaConf.to_container(job, resolve=False)))
    schema = _Schema(values, added)
    interpolated = set(_interpolated([*values.items(), *(((), override) for override in overrides)]))
    for key in added:
        if key not in values:  # a config group, one of Hydra's own settings, or a key that verl has since moved
            continue
        stray = schema.stray_part(key)
        if stray and not any(_within(used, stray) and _within(key, used) for used in interpolated):
            yield Unread(".".join(key), schema.likely_spelling(key, stray))


def is_verls_key(key: str) -> bool:
    """Whether the installed verl's own YAML files have it."""
    return tuple(key.split(".")) in _default_keys()


class _Schema:
    """The keys that verl knows, from its YAML files, its dataclasses and the look-ups in its code."""

    def __init__(self, values: dict[Key, object], added: list[Key]) -> None:
        self._values = values
        self._verls = _with_sections(_default_keys())
        self._known = self._verls | _with_sections(key for key in values if key not in added)

    def stray_part(self, key: Key) -> Key | None:
        """`key` up to its first name that verl does not know, if it has one."""
        for depth, name in enumerate(key):
            section = key[:depth]
            if (*section, name) not in self._known:
                return None if self._is_free(section) or self._is_read(section, name) else (*section, name)
        return None

    def likely_spelling(self, key: Key, stray: Key) -> str | None:
        """A near name in the same section, or the same name in another one."""
        section, name, rest = stray[:-1], stray[-1], key[len(stray) :]
        if name == ROLLOUT_NAME:
            return ".".join((PREFIX, *rest))
        siblings = self._children(section) | self._fields(section)
        candidates = [(*section, near, *rest) for near in get_close_matches(name, siblings, cutoff=0.75)]
        candidates += [(*known, *rest) for known in self._known if known[-1] == name]
        candidates = [candidate for candidate in candidates if self.stray_part(candidate) is None]
        if candidates:  # of equals, the first in verl's files, where the actor leads
            return ".".join(max(candidates, key=lambda other: (other in self._known, len({*other} & {*key}))))
        if key[-1] in _transformer_fields():
            role = "critic" if key[0] == "critic" else f"actor_rollout_ref.{'ref' if 'ref' in key else 'actor'}"
            return f"{role}.megatron.override_transformer_config.{key[-1]}"
        return None

    def _is_free(self, section: Key) -> bool:
        if any(_FREE.fullmatch(name) for name in section):
            return True
        # Else it is free if verl gives it no keys: it is empty by default, or comes from the user's own YAML file.
        return not any(known[:-1] == section for known in self._verls)

    def _is_read(self, section: Key, name: str) -> bool:
        if name in self._fields(section):
            return True
        owners = _source("verl").owners(name)
        if section and any(re.fullmatch(rf"_?{section[-1]}(_config|_cfg)?", owner) for owner in owners):
            return True
        if not any(_CONFIG_VARIABLE.search(owner) for owner in owners):
            return False
        # Code calls many things just `config`. If another of them has this key, that explains the look-up.
        return not any(known[-1] == name for known in self._verls) and name not in _transformer_fields()

    def _children(self, section: Key) -> set[str]:
        return {known[-1] for known in self._known if known[:-1] == section}

    def _fields(self, section: Key) -> set[str]:
        target = self._values.get((*section, "_target_"))
        return _source("verl").fields(str(target).rpartition(".")[2]) if target else set()


def _added_keys(overrides: Sequence[str]) -> Iterator[Key]:
    for override in OverridesParser.create().parse_overrides([text for text in overrides if text.startswith("+")]):
        for key, _ in _leaves(override.value(), tuple(override.key_or_group.split("."))):
            yield key


def _leaves(node: object, key: Key = ()) -> Iterator[tuple[Key, object]]:
    if isinstance(node, dict) and node:
        for name, child in node.items():
            yield from _leaves(child, (*key, str(name)))
    else:
        yield key, node


def _interpolated(values: Iterable[tuple[Key, object]]) -> Iterator[Key]:
    for key, value in values:
        for dots, path in _INTERPOLATION.findall(str(value)):
            start = key[: -len(dots)] if dots else ()
            yield (*start, *path.split("."))


def _within(key: Key, section: Key) -> bool:
    return key[: len(section)] == section


def _with_sections(keys: Iterable[Key]) -> dict[Key, None]:
    """As an ordered set."""
    return dict.fromkeys(key[:depth] for key in keys for depth in range(1, len(key) + 1))


@cache
def _default_keys() -> list[Key]:
    """verl ships its defaults composed, in one file for each training engine."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    files = sorted(_source("verl").folder.glob("trainer/config/_generated_*.yaml"))
    return [key for file in files for key, _ in _leaves(yaml.load(file.read_bytes(), loader))]


@cache
def _transformer_fields() -> set[str]:
    return _source("megatron-core").fields("TransformerConfig") if find_package("megatron-core") else set()


@cache
def _source(name: str) -> Source:
    package = find_package(name)
    assert package is not None
    return Source(package.path)
