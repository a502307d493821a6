"""Install the package as a user would, outside the checkout, into an environment that has the stack."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.stack

ROOT = Path(__file__).parents[2]
PIP = ["-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-index", "--no-build-isolation"]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(how, tmp_path):
    """Returns the new environment's `bin`."""
    source, prefix = tmp_path / "source", tmp_path / "env"
    shutil.copytree(ROOT / "verl_sglang_fast", source / "verl_sglang_fast", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(prefix, symlinks=True)
    (site,) = prefix.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "verl_sglang_fast" not in entry.name:
            (site / entry.name).symlink_to(entry)

    if how == "wheel":
        run(sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *step, cwd=source)
        wanted = f"git+{source.as_uri()}"
    run(prefix / "bin/python", *PIP, "install", *OFFLINE, wanted, cwd=tmp_path)
    assert modules(site / "verl_sglang_fast") == modules(ROOT / "verl_sglang_fast")
    shutil.rmtree(source)
    return prefix / "bin"


def modules(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


def test_the_wheel_is_whole_and_registers_the_plugin(tmp_path):
    commands = install("wheel", tmp_path)
    where = run(commands / "python", "-c", "import verl_sglang_fast as v; print(v.__file__)", cwd=tmp_path)
    assert where.startswith(str(tmp_path))
    assert "ok      plugin" in run(commands / "verl-sglang-fast", "doctor", cwd=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(how, tmp_path):
    assert run(install(how, tmp_path) / "verl-sglang-fast", "demo", "--steps", "2", cwd=tmp_path).count("direct") == 2
