"""Each folder of the package imports only those before it in docs/design.md, and no modules form a cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import verl_sglang_fast
from verl_sglang_fast.glue.definitions import Location
from verl_sglang_fast.glue.seam import Seam
from verl_sglang_fast.glue.sglang import seams as sglang
from verl_sglang_fast.glue.verl.stack import V05, V09

PACKAGE = Path(verl_sglang_fast.__file__).parent
FOLDERS = [
    "layout",
    "trace",
    "schedule",
    "kernels",
    "transport",
    "memory",
    "offload",
    "receiver",
    "sender",
    "intercept",
    "glue",
    "portable",
    "cli",
]
UPSTREAM = ("verl", "sglang", "megatron", "torch_memory_saver")
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path):
    """Dotted names, also those that are imported inside functions, but not those that only annotations use."""
    module = ast.parse(path.read_text())
    module.body = [node for node in module.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_under(folder):
    return [(path.name, name) for path in (PACKAGE / folder).rglob("*.py") for name in imports(path)]


def test_every_folder_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_before_it(folder):
    banned = [f"{PACKAGE.name}.{later}." for later in [*FOLDERS[FOLDERS.index(folder) + 1 :], "plugin"]]
    if FOLDERS.index(folder) < FOLDERS.index("glue"):
        banned += [f"{package}." for package in (*UPSTREAM, "ray")]
    assert [(file, name) for file, name in imports_under(folder) if f"{name}.".startswith(tuple(banned))] == []


@pytest.mark.parametrize("folder", ["glue/sglang", "glue/megatron"])
def test_only_verls_glue_knows_of_verl(folder):
    banned = ("verl.", f"{PACKAGE.name}.glue.verl")
    assert [(file, name) for file, name in imports_under(folder) if name.startswith(banned)] == []


def test_no_modules_import_each_other():
    graph = {}
    for module, path in MODULES.items():
        names = {name if name in MODULES else name.rpartition(".")[0] for name in imports(path)}
        graph[module] = names & MODULES.keys()
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES) > 100


def test_all_that_the_glue_imports_from_upstream_is_a_declared_seam():
    seams: list[Seam] = [*V05.seams(), *V09.seams(), *sglang.SESSION_SEAMS]
    locations = [Location.parse(text) for seam in seams for text in seam.locations]
    declared = [".".join([location.module, *location.names, ""]) for location in locations]
    used = [*imports_under("glue"), *imports_under("cli/plan")]
    undeclared = [
        (file, name)
        for file, name in used
        if name.partition(".")[0] in UPSTREAM and not any(text.startswith(f"{name}.") for text in declared)
    ]
    assert undeclared == []
