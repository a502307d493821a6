"""A checkout of verl that launches through uv. Its extras link to our stack, so nothing is downloaded."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from verl_sglang_fast.packages import find_package

ROOT = Path(__file__).parents[2]
UV_RUN = "uv run --frozen --all-packages --extra sglang --extra megatron"
_WHEEL = "stack-1-py3-none-any.whl"

# Nothing installs this verl, so it has no metadata.
_PYPROJECT = f"""
[project]
name = "checkout"
version = "1"
requires-python = ">=3.12"
optional-dependencies = {{ sglang = ["stack"], megatron = [], vllm = [] }}

[tool.uv]
package = false
sources = {{ stack = {{ path = "{_WHEEL}" }} }}
"""
_SCRIPT = """
uv_run="uv run --frozen --all-packages --extra ${{INFER_BACKEND:-vllm}} --extra megatron"
$uv_run python3 -m verl.trainer.main_ppo {settings} \\
  actor_rollout_ref.rollout.name="${{INFER_BACKEND:-vllm}}" actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \\
  ray_kwargs.ray_init.runtime_env.py_executable="$uv_run" "$@"
"""


def variables(folder):
    """For every command. The package is built with our setuptools."""
    return {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "UV_CACHE_DIR": str(folder / "cache"),
        "UV_PROJECT": ".",  # as the page says. A worker's uv would else take this repository, which holds our Ray.
        "UV_PROJECT_ENVIRONMENT": ".venv",  # whatever the user has set, since a test runs `uv sync`
        "UV_PYTHON": sys.executable,
        "UV_OFFLINE": "1",
        "UV_NO_BUILD_ISOLATION": "1",
    }


def make(folder, script, settings):
    """Returns the checkout, whose `script` runs a job with these settings, and a clone of this repository."""
    checkout, clone = folder / "checkout", folder / "clone"
    shutil.copytree(find_package("verl").path, checkout / "verl")
    (checkout / "pyproject.toml").write_text(_PYPROJECT)
    (checkout / ".gitignore").write_text(".venv\n__pycache__\n")
    (checkout / script).parent.mkdir(parents=True)
    (checkout / script).write_text(_SCRIPT.format(settings=shlex.join(settings)))
    _write_wheel(checkout / _WHEEL, _stack_without_verl_or_us(folder / "stack"))
    subprocess.run(["uv", "lock", "--quiet"], cwd=checkout, env=os.environ | variables(folder), check=True)

    shutil.copytree(ROOT / "verl_sglang_fast", clone / "verl_sglang_fast", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    return checkout, clone


def _stack_without_verl_or_us(site):
    site.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in ("verl", "pip") and "verl_sglang_fast" not in entry.name:
            (site / entry.name).symlink_to(entry)
    return site


def _write_wheel(path, site):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("stack.pth", f"import site; site.addsitedir({str(site)!r})\n")
        wheel.writestr("stack-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: stack\nVersion: 1\n")
        wheel.writestr("stack-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("stack-1.dist-info/RECORD", "")
