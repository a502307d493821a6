"""Whether an installed package defines a name, read from its source.

Importing SGLang takes many seconds, and fails on a driver that has no GPU. Parsing a few of its files does neither.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from verl_sglang_fast.packages import module_file

_LOCATION = re.compile(r"([\w.]+)(?::([\w.]+)(?:\((\w+)\))?)?")
_MOST_HOPS = 8
"""Of imports and base classes that are followed. It also ends a cycle of them."""


class Location(NamedTuple):
    """Written as `module`, `module:name`, `module:Class.member` or `module:function(parameter)`."""

    module: str
    names: tuple[str, ...] = ()
    parameter: str | None = None

    @classmethod
    def parse(cls, text: str) -> Location:
        match = _LOCATION.fullmatch(text)
        if match is None:
            raise ValueError(f"{text!r} is not a location")
        module, names, parameter = match.groups()
        return cls(module, tuple(names.split(".")) if names else (), parameter)


class _Definition(NamedTuple):
    module: str
    node: ast.AST | None
    """None for something that we cannot look into, such as a name from a compiled module."""


def is_defined(location: Location) -> bool:
    if not location.names:
        return module_file(location.module) is not None
    found = _in_module(location.module, location.names[0], _MOST_HOPS)
    for name in location.names[1:]:
        found = found and _in_class(found, name, _MOST_HOPS)
    if found is None:
        return False
    return location.parameter is None or location.parameter in _parameters(found.node)


def required_imports(module: str, package: str) -> Iterator[Location]:
    """What `module` imports from `package` at its top, outside any `try` or `if`."""
    for statement in _statements(module):
        if isinstance(statement, ast.Import):
            wanted = [Location(alias.name) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            wanted = [Location(_imported_module(module, statement), (alias.name,)) for alias in statement.names]
        else:
            continue
        yield from (location for location in wanted if location.module.partition(".")[0] == package)


def _in_module(module: str, name: str, hops: int) -> _Definition | None:
    if hops == 0:
        return None
    statements = list(_flattened(_statements(module)))
    for statement in statements:
        if name in _bound_by(statement):
            return _Definition(module, statement)
    for statement in statements:
        found = _through_import(module, statement, name, hops)
        if found:
            return found
    if module_file(f"{module}.{name}") or _is_lazy(statements, name):
        return _Definition(module, None)
    return None


def _through_import(module: str, statement: ast.stmt, name: str, hops: int) -> _Definition | None:
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return None
    for alias in statement.names:
        if (alias.asname or alias.name) not in (name, "*"):
            continue
        if isinstance(statement, ast.Import):
            return _Definition(module, None)
        found = _in_module(_imported_module(module, statement), name if alias.name == "*" else alias.name, hops - 1)
        if alias.name != "*":  # the name is bound here, whether or not we can see to what
            return found or _Definition(module, None)
        if found:
            return found
    return None


def _in_class(owner: _Definition, name: str, hops: int) -> _Definition | None:
    if hops == 0 or not isinstance(owner.node, ast.ClassDef):
        return None
    for statement in _flattened(owner.node.body):
        if name in _bound_by(statement):
            return _Definition(owner.module, statement)
    if name in _instance_attributes(owner.node):
        return _Definition(owner.module, None)
    for base in owner.node.bases:
        parent = _in_module(owner.module, base.id, hops - 1) if isinstance(base, ast.Name) else None
        found = parent and _in_class(parent, name, hops - 1)
        if found:
            return found
    return None


@cache
def _instance_attributes(node: ast.ClassDef) -> set[str]:
    found = set()
    for part in ast.walk(node):
        match part:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                found.add(name)
    return found


def _bound_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Assign(targets=targets):
            parts = (part for target in targets for part in ast.walk(target))
            return [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    return []


def _parameters(node: ast.AST | None) -> list[str]:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return []
    return [argument.arg for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]


def _is_lazy(statements: list[ast.stmt], name: str) -> bool:
    """Whether the module has a `__getattr__`, and spells that name somewhere."""
    if not any("__getattr__" in _bound_by(statement) for statement in statements):
        return False
    parts = (part for statement in statements for part in ast.walk(statement))
    return any(isinstance(part, ast.Constant) and part.value == name for part in parts)


def _flattened(statements: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    """With those inside `if`, `try` and `with`."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _flattened(list(ast.iter_child_nodes(statement)))
        elif isinstance(statement, ast.stmt):
            yield statement


def _imported_module(importer: str, statement: ast.ImportFrom) -> str:
    file = module_file(importer)
    package = importer if file and file.name == "__init__.py" else importer.rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package)


def _statements(module: str) -> list[ast.stmt]:
    file = module_file(module)
    return _parse(file) if file else []


@cache
def _parse(file: Path) -> list[ast.stmt]:
    try:
        return ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError):  # then it cannot be imported either
        return []
