"""The checks of one node. They need only the standard library, since the stack may be what is broken."""

from __future__ import annotations

import logging.handlers
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.log import logger

VERSIONS = "versions"
CHECK_TIMEOUT_S = 300
_STACK = ("verl-sglang-fast", "verl", "sglang", "torch", "megatron-core", "megatron-bridge", "ray")
_LEAST_SHARED_GIB = 1
_FIND_ROLLOUT = f"from verl.workers.rollout.replica import RolloutReplicaRegistry as r; r._registry[{ROLLOUT_NAME!r}]"

_HOOK_VERL_05 = (
    "import verl.workers.megatron_workers as w, verl_sglang_fast; w.ActorRolloutRefWorker._build_rollout.__wrapped__"
)


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


def check_node() -> Iterator[Finding]:
    yield versions()
    yield plugin()
    yield cuda_ipc()
    yield shared_memory(Path("/dev/shm"))


def versions() -> Finding:
    installed = ", ".join(
        f"{name} {found.version}" for name in _STACK for found in list(metadata.distributions(name=name))[:1]
    )
    warnings = logging.handlers.BufferingHandler(100)
    logger.addHandler(warnings)
    try:
        from verl_sglang_fast.versions import check_versions, imported_stack

        check_versions(stack=imported_stack())
    except ImportError as error:
        return Finding(VERSIONS, "failed", installed, f"{error}. Run this with the Python that has verl and SGLang.")
    except ConfigError as error:
        return Finding(VERSIONS, "failed", installed, str(error))
    finally:
        logger.removeHandler(warnings)
    if untested := "; ".join(record.getMessage() for record in warnings.buffer):
        return Finding(VERSIONS, "warning", installed, f"{untested}. If anything fails, try the tested releases.")
    return Finding(VERSIONS, "ok", installed)


def plugin() -> Finding:
    if any(found.version.startswith("0.5.") for found in list(metadata.distributions(name="verl"))[:1]):
        succeeded, said = _python("-c", _HOOK_VERL_05)
        if succeeded:
            return Finding("plugin", "ok", f"verl knows {ROLLOUT_NAME}, given model.external_lib=verl_sglang_fast")
        return Finding("plugin", "failed", f"verl's Megatron worker does not load it: {said}", "Repair that first.")
    if not any(point.name == ROLLOUT_NAME for point in metadata.entry_points(group="verl.plugins")):
        remedy = "Install it with pip. A folder on PYTHONPATH or in Ray's working_dir is not enough."
        return Finding("plugin", "failed", "the package has no entry point here", remedy)
    succeeded, said = _python("-c", _FIND_ROLLOUT)
    if succeeded:
        return Finding("plugin", "ok", f"verl knows the rollout {ROLLOUT_NAME}")
    if said.startswith("KeyError"):
        remedy = f"Unset VERL_USE_EXTERNAL_PLUGINS or add {ROLLOUT_NAME} to it, and use a supported verl."
        return Finding("plugin", "failed", "verl did not load it", remedy)
    return Finding("plugin", "failed", f"verl does not import: {said}", "Repair verl's installation first.")


def cuda_ipc() -> Finding:
    succeeded, said = _python("-m", f"{__package__}.ipc")
    if not succeeded:
        remedy = (
            "Two processes must be able to share a GPU's memory. Set its compute mode to Default, leave MIG off, "
            "and start the container with --ipc=host and a driver as new as PyTorch's CUDA."
        )
        return Finding("CUDA IPC", "failed", said, remedy)
    if said == "0":
        remedy = "If this node has GPUs, check CUDA_VISIBLE_DEVICES, the driver, and the container's --gpus."
        return Finding("CUDA IPC", "warning", "not checked, since PyTorch finds no GPU", remedy)
    return Finding("CUDA IPC", "ok", f"a second process read the first one's memory, on each of {said} GPU(s)")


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


def _python(*arguments: str) -> tuple[bool, str]:
    """Whether it succeeded, and the last line of its output or of its errors."""
    try:
        with tempfile.TemporaryDirectory() as empty:  # a checkout of verl in our own directory would be imported
            done = subprocess.run(
                [sys.executable, *arguments], capture_output=True, text=True, timeout=CHECK_TIMEOUT_S, cwd=empty
            )
    except subprocess.TimeoutExpired:
        return False, f"no answer within {CHECK_TIMEOUT_S} s"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else f"status {done.returncode}"
