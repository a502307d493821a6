"""Folders that record a version as each project's source does. They have no metadata, and no code."""

import sys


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
