"""Checkouts of the stack: empty ones that only record a version, and edited copies of what is installed."""

import os
import shutil
import sys

from verl_sglang_fast.packages import find_package


def write(root, name, version):
    """With None for a version, it records none."""
    package = root / name.replace("-", "/")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(f"__version__ = {version!r}\n")
    if version is None:
        return
    if name == "verl":
        (package / "version").mkdir()
        (package / "version/version").write_text(f"{version}\n")
    elif name.startswith("megatron"):
        major, minor, patch = version.split(".")
        (package / "package_info.py").write_text(f"MAJOR = {major}\nMINOR = {minor}\nPATCH = {patch}\n")
    else:
        (package / "version.py").write_text(f"__version__ = {version!r}\n")


def put_first(monkeypatch, root, versions):
    """On this process's path, as if nothing had been imported yet."""
    for name, version in versions.items():
        write(root, name, version)
        monkeypatch.delitem(sys.modules, name.replace("-", "."), raising=False)
    monkeypatch.syspath_prepend(root)


def edited(root, name, edits):
    """The installed package under `root`, with each (file, old, new) applied. Its other files are links."""
    shutil.copytree(
        find_package(name).path, root / name, copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__")
    )
    for file, old, new in edits:
        path = root / name / file
        text = path.read_text()
        assert old in text, f"{file} has no {old}"
        path.unlink()
        path.write_text(text.replace(old, new))
