"""What a package's code does with a config, from its source. `plan` answers before verl could be imported."""

from __future__ import annotations

import ast
import re
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

_LOOKUP_METHODS = ("get", "pop", "setdefault")
_LOOKUP_FUNCTIONS = ("getattr", "hasattr", "select")


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def fields(self, class_name: str) -> set[str]:
        """A dataclass's fields, inherited ones too. Empty if the class is not here."""
        found: set[str] = set()
        for text in self._files_with(f"class {class_name}"):
            for node in _parse(text).body:
                if isinstance(node, ast.ClassDef) and node.name == class_name:
                    found.update(_last_name(line.target) for line in node.body if isinstance(line, ast.AnnAssign))
                    for base in {_last_name(base) for base in node.bases} - {"", class_name}:
                        found.update(self.fields(base))
        return found

    def owners(self, key: str) -> set[str]:
        """The names of what `key` is looked up in: "data" for `config.data.get("key")` or `config.data.key`."""
        files = {text for before in ".\"'" for text in self._files_with(before + key)}
        return {owner for text in files for owner, name in _lookups(text) if name == key}

    def _files_with(self, words: str) -> list[str]:
        """To parse all files would take seconds."""
        pattern = re.compile(rf"{re.escape(words)}\b")
        return [text for text in self._texts if words in text and pattern.search(text)]

    @cached_property
    def _texts(self) -> list[str]:
        files = [file for file in sorted(self.folder.rglob("*.py")) if file.is_file()]
        return [file.read_text(encoding="utf-8", errors="replace") for file in files]


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # then nothing imports this file
        return ast.parse("")


@cache
def _lookups(text: str) -> set[tuple[str, str]]:
    """Each key that a file looks up, after the name of its owner."""
    found: set[tuple[str, str]] = set()
    for owner, path in filter(None, map(_lookup, ast.walk(_parse(text)))):
        found.update(pairwise([_last_name(owner), *path.split(".")]))
    return found


def _lookup(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The object and the key, if `node` reads a key that it spells out."""
    match node:
        case ast.Attribute(value=owner, attr=key, ctx=ast.Load()):
            return owner, key
        case ast.Subscript(value=owner, slice=ast.Constant(value=str(key)), ctx=ast.Load()):
            return owner, key
        case ast.Compare(left=ast.Constant(value=str(key)), ops=[ast.In() | ast.NotIn()], comparators=[owner]):
            return owner, key
        case ast.Call(func=ast.Attribute(value=owner, attr=method), args=[ast.Constant(value=str(key)), *_]):
            return (owner, key) if method in _LOOKUP_METHODS else None
        case ast.Call(func=function, args=[owner, ast.Constant(value=str(key)), *_]):
            return (owner, key) if _last_name(function) in _LOOKUP_FUNCTIONS else None
    return None


def _last_name(node: ast.expr) -> str:
    if isinstance(node, ast.Name):
        return node.id
    lookup = _lookup(node)
    return lookup[1].rpartition(".")[2] if lookup else ""
