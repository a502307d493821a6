"""Each folder of the package imports only what its place in docs/how-it-works.md allows."""

import ast
from pathlib import Path

import pytest

import verl_sglang_fast

PACKAGE = Path(verl_sglang_fast.__file__).parent
ROOMS = ["layout", "transport", "memory", "receiver", "sender", "glue", "portable", "demo", "bench", "plan", "doctor"]
STACK = {"verl", "ray", "sglang", "megatron"}


def imports(room):
    for path in (PACKAGE / room).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, f"{prefix}{alias.name}.".split(".")) for alias in node.names)


def test_every_folder_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ROOMS)


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_those_before_it(room):
    later = {*ROOMS[ROOMS.index(room) + 1 :], "cli", "plugin"}
    foreign = STACK if ROOMS.index(room) < ROOMS.index("glue") else set()
    wrong = [
        (file, parts[:2])
        for file, parts in imports(room)
        if parts[0] in foreign or (parts[0] == PACKAGE.name and parts[1] in later)
    ]
    assert wrong == []
