"""The checks of one node. They need only the standard library, since the stack may be what is broken."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.doctor.exchange import check_this_host
from verl_sglang_fast.cli.doctor.findings import CHECK_TIMEOUT_S, Finding, Status, last_line
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.packages import ROCM_REFUSAL, find_package, torch_is_for_rocm, verl_has_sharding_managers

VERSIONS = "versions"
INSTALL = "Install verl-sglang-fast for this Python, or into the checkout that the job runs from (docs/install.md)."
CANNOT_START = (
    "It must start on this node, in the job's working_dir or else the directory of `ray start`. "
    "For uv, set UV_PROJECT=. before `ray start`."
)
_STACK = ("verl-sglang-fast", "verl", "sglang", "torch", "megatron-core", "megatron-bridge", "ray")
_LEAST_SHARED_GIB = 1
_FIND_ROLLOUT = f"from verl.workers.rollout.replica import RolloutReplicaRegistry as r; r._registry[{ROLLOUT_NAME!r}]"
_DOCTOR = "import sys; from verl_sglang_fast.cli import main; sys.exit(main(['doctor', '--json']))"
_HOOK_VERL_05 = (
    "import verl.workers.megatron_workers as w, verl_sglang_fast; w.ActorRolloutRefWorker._build_rollout.__wrapped__"
)


def check_node() -> Iterator[Finding]:
    yield Finding("Python", "ok", f"{platform.python_version()} at {sys.executable}")
    yield imported_verl()
    yield versions()
    yield plugin()
    yield from gpus()
    yield shared_memory(Path("/dev/shm"))


def imported_verl() -> Finding:
    verl = find_package("verl")
    if verl is None:
        remedy = "Run this with the job's Python and from the job's directory. For uv, see --py-executable."
        return Finding("verl", "failed", "this Python finds none", remedy)
    return Finding("verl", "ok", f"{verl.version or 'of unknown version'} at {verl.path}")


def versions() -> Finding:
    """Its detail has no paths, since nodes are compared by it."""
    packages = filter(None, map(find_package, _STACK))
    imported = ", ".join(f"{package.name} {package.version or 'of unknown version'}" for package in packages)
    try:
        from verl_sglang_fast.glue.verl.stack import check_stack, installed_integration

        warnings = check_stack(installed_integration())
    except ImportError as error:
        return Finding(VERSIONS, "failed", imported, f"{error}. Run this with the Python that has verl and SGLang.")
    except ConfigError as error:
        return Finding(VERSIONS, "failed", imported, str(error))
    if warnings:
        return Finding(VERSIONS, "warning", imported, f"{warnings[0]} If anything fails, try the tested releases.")
    return Finding(VERSIONS, "ok", imported)


def seams() -> Iterator[Finding]:
    """One finding for each seam, with where it was found and what needs it."""
    from verl_sglang_fast.glue.seam import CORE, VARIANT
    from verl_sglang_fast.glue.verl.stack import installed_integration

    for seam in installed_integration().seams():
        found = seam.find()
        feature = seam.feature
        if found:
            yield Finding("seam", "ok", f"{found} ({feature.name})")
        elif feature is VARIANT:
            yield Finding("seam", "ok", f"{seam} is absent ({feature.name})")
        else:
            status: Status = "failed" if feature is CORE else "warning"
            yield Finding("seam", status, f"{seam} is absent ({feature.name})", feature.without or "")


def plugin() -> Finding:
    if verl_has_sharding_managers():
        succeeded, said = _python("-c", _HOOK_VERL_05)
        if succeeded:
            return Finding("plugin", "ok", f"verl knows {ROLLOUT_NAME}, given model.external_lib=verl_sglang_fast")
        return Finding("plugin", "failed", f"verl's Megatron worker does not load it: {said}", "Repair that first.")
    succeeded, said = _python("-c", _FIND_ROLLOUT)
    if succeeded:
        return Finding("plugin", "ok", f"verl knows the rollout {ROLLOUT_NAME}")
    if not said.startswith("KeyError"):
        return Finding("plugin", "failed", f"verl does not import: {said}", "Repair verl's installation first.")
    if not any(point.name == ROLLOUT_NAME for point in metadata.entry_points(group="verl.plugins")):
        remedy = f"A bare copy of its folder is not enough. {INSTALL}"
        return Finding("plugin", "failed", "the package has no entry point here", remedy)
    remedy = f"Unset VERL_USE_EXTERNAL_PLUGINS or add {ROLLOUT_NAME} to it, and use a supported verl."
    return Finding("plugin", "failed", "verl did not load it", remedy)


def gpus() -> Iterator[Finding]:
    if torch_is_for_rocm():
        yield Finding("GPU", "failed", "this PyTorch is built for ROCm", ROCM_REFUSAL)
        return
    succeeded, said = _python("-m", f"{__package__}.ipc")
    if not succeeded:
        remedy = (
            "Two processes must be able to share a GPU's memory. Set its compute mode to Default, leave MIG off, "
            "and start the container with --ipc=host and a driver as new as PyTorch's CUDA."
        )
        yield Finding("CUDA IPC", "failed", said, remedy)
    elif said == "0":
        remedy = "If this node has GPUs, check CUDA_VISIBLE_DEVICES, the driver, and the container's --gpus."
        yield Finding("CUDA IPC", "warning", "not checked, since PyTorch finds no GPU", remedy)
    else:
        yield Finding("CUDA IPC", "ok", f"a second process read the first one's memory, on each of {said} GPU(s)")
        if int(said) > 1:
            yield check_this_host([f"cuda:{index}" for index in range(int(said))])


def shared_memory(folder: Path) -> Finding:
    remedy = (
        f"Ray, NCCL and SGLang need {_LEAST_SHARED_GIB} GiB there at the very least. Start the container with "
        f"--shm-size=64g or --ipc=host; on Kubernetes, mount an emptyDir with medium Memory at {folder}."
    )
    try:
        with tempfile.TemporaryFile(dir=folder):
            free = shutil.disk_usage(folder).free / 2**30
    except OSError as error:
        return Finding("shared memory", "failed", f"cannot write to {folder}: {error.strerror}", remedy)
    detail = f"{free:,.2f} GiB free in {folder}"
    if free < _LEAST_SHARED_GIB:
        return Finding("shared memory", "failed", detail, remedy)
    return Finding("shared memory", "ok", detail)


def check_python(py_executable: str) -> list[Finding]:
    """This machine, as another Python sees it. There is no time limit, since uv may first build its environment."""
    env = {**os.environ, "VERL_USE_UV": "0"}  # the Python is chosen now, so `uv_left_out` has nothing to say
    command = [*as_ray_starts_it(py_executable), "-"]
    done = subprocess.run(command, input=_DOCTOR, capture_output=True, text=True, env=env)
    return findings_of(done.stdout, done.stderr)


def as_ray_starts_it(py_executable: str) -> list[str]:
    """Ray pastes it into a shell command. Add a script and its arguments, or "-" for the standard input."""
    return ["bash", "-c", f'exec {py_executable} "$@"', "py_executable"]


def uv_left_out() -> list[Finding]:
    """For a run that has checked some Python other than uv's."""
    if not Path("uv.lock").is_file() or os.environ.get("VERL_USE_UV") == "0":
        return []
    remedy = 'Give --py-executable the "uv run ..." of your script, or set VERL_USE_UV=0 here and for the job.'
    return [Finding("uv", "warning", "verl's scripts would start their Python with uv in this directory", remedy)]


def findings_of(printed: str, errors: str) -> list[Finding]:
    """From what `doctor --json` wrote in another process."""
    try:
        (findings,) = json.loads(printed[printed.index("{\n") :]).values()  # a wrapper script may print first
    except ValueError:
        cause = last_line(errors, "it printed nothing")
        if re.search("No module named '?verl_sglang_fast", cause):
            return [Finding("package", "failed", cause, INSTALL)]
        return [Finding("Python", "failed", cause, CANNOT_START)]
    return [Finding(**fields) for fields in findings]


def _python(*arguments: str) -> tuple[bool, str]:
    """Whether it succeeded, and the last line of its output or of its errors."""
    try:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=CHECK_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return False, f"no answer within {CHECK_TIMEOUT_S} s"
    return not done.returncode, last_line(done.stderr if done.returncode else done.stdout, f"status {done.returncode}")
