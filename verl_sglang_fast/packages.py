"""Which copy of a package this process imports, and its version, without importing it.

Installed metadata cannot say: a checkout has none, and it may hide an installed copy of another release.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import runpy
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_MODULES = {"megatron-core": "megatron.core", "megatron-bridge": "megatron.bridge"}
_OFTEN_CHECKOUTS = ("verl", "sglang", "megatron/core", "megatron/bridge")
_VERSION_LINE = re.compile(r"""^(?:(?:__version__|version) = )+["'](.+?)["']""", re.MULTILINE)
_MEGATRON_LINE = re.compile(r"""^(MAJOR|MINOR|PATCH|PRE_RELEASE) = ["']?([\w.]*)""", re.MULTILINE)

ROCM_REFUSAL = (
    "sglang_fast needs NVIDIA GPUs, since it hands weights over by CUDA IPC and NCCL, and this PyTorch is built for "
    "ROCm. Set actor_rollout_ref.rollout.name=sglang."
)


class Package(NamedTuple):
    name: str
    version: str | None
    """None for a copy that does not record it, such as a checkout of SGLang that was never built."""
    path: Path

    def __str__(self) -> str:
        return f"{self.name} {self.version or 'of unknown version'} at {self.path}"


def find_package(name: str) -> Package | None:
    """`name` is the distribution's, as pip takes it. None if it cannot be imported."""
    module = _MODULES.get(name, name.replace("-", "_"))
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):  # no parent package, or a mock in sys.modules
        return None
    if spec is None or spec.origin is None:  # a mere folder of that name is found as a namespace
        return None
    path = Path(spec.origin).absolute().parent
    return Package(name, _version_in_source(path) or _version_in_metadata(name, path, module), path)


def module_file(module: str) -> Path | None:
    """The source of a module of verl, SGLang or another package of the stack. Nothing is imported."""
    top, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    for folder in spec.submodule_search_locations or ():  # Megatron's packages share a namespace
        path = Path(folder, *inner)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def torch_is_for_rocm() -> bool:
    """Without importing it. Not every such build says so in its version."""
    file = module_file("torch.version")
    return file is not None and bool(runpy.run_path(str(file)).get("hip"))


def verl_has_sharding_managers() -> bool:
    """Whether verl syncs through a sharding manager, as 0.5 does. That decides which of our two integrations runs."""
    return module_file("verl.workers.sharding_manager.megatron_sglang") is not None


def verl_loads_plugins() -> bool:
    """Whether verl reads our entry point, as it does from 0.9."""
    file = module_file("verl")
    return file is not None and "verl.plugins" in _read(file)


def import_as_a_job_would() -> None:
    """Have this command and its children, which start in other folders, import what a job started here would.

    A job is `python -m ...`, which puts the current directory first. An installed command does not.
    """
    folders = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if any(Path(package, "__init__.py").is_file() for package in _OFTEN_CHECKOUTS):
        folders.insert(0, os.getcwd())
        sys.path.insert(0, os.getcwd())
    if folders:
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))


def _version_in_source(path: Path) -> str | None:
    version = _read(path / "version" / "version").strip()
    if version:  # verl
        return version
    parts = dict(_MEGATRON_LINE.findall(_read(path / "package_info.py")))
    if {"MAJOR", "MINOR", "PATCH"} <= parts.keys():
        return f"{parts['MAJOR']}.{parts['MINOR']}.{parts['PATCH']}{parts.get('PRE_RELEASE', '')}"
    for file in ("_version.py", "version.py"):
        line = _VERSION_LINE.search(_read(path / file))
        if line:
            return line[1]
    return None


def _version_in_metadata(name: str, path: Path, module: str) -> str | None:
    """Only metadata that belongs to this copy: it lies beside it, or it is an editable install of its folder."""
    root = path.parents[module.count(".")]
    for distribution in metadata.distributions(name=name, path=[str(root)]):
        return distribution.version
    folders = [folder.as_uri() for folder in path.resolve().parents]
    for distribution in metadata.distributions(name=name):
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable") and source["url"] in folders:
            return distribution.version
    return None


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
