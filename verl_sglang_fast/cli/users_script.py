"""Run a user's own launch command up to the start of verl, or with verl's job changed for a trial."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.cli.log_follower import LogFollower
from verl_sglang_fast.cli.submission import Submission
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised, tail
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine
from verl_sglang_fast.intercept import hydra_job

_STARTING_RAY = "ray init kwargs:"
_POLL_S = 0.2
_TRIAL_POLL_S = 2
"""Each look takes time on the machine of the driver whose steps are being timed."""


@dataclass(frozen=True)
class Script:
    command: Sequence[str]
    cwd: Path = field(default_factory=Path.cwd)
    environment: Mapping[str, str] = field(default_factory=os.environ.copy)


class Submits(ConfigError):
    """The script hands its job to a Ray cluster."""

    def __init__(self, submission: Submission) -> None:
        super().__init__("the command that the script submits to Ray submits a job in turn. Give the inner command.")
        self.submission = submission


@dataclass(frozen=True)
class UsersJob:
    """As the script gave it to verl."""

    config: DictConfig
    line: CommandLine
    cwd: Path
    """Relative paths in the config start here."""
    variables: dict[str, str]
    """Those that say where the model is found, or how large its engine is. They may hold a token."""
    python_without_us: str | None
    """The script's Python, if it cannot import this package."""
    failure: str | None = None
    """Of a trial, in a few words that hold nothing of the user's."""

    def environment(self) -> AbstractContextManager[object]:
        """huggingface_hub reads its variables as it is imported, so its first import must be within this."""
        return mock.patch.dict(os.environ, self.variables)


def run_script(
    script: Script,
    log: Path,
    trial: Mapping[str, object] | None = None,
    watch: Callable[[], str | None] = lambda: None,
    check: Callable[[UsersJob], None] = lambda job: None,
) -> UsersJob:
    """Without a `trial`, it stops where verl would start. Either way, the script's later lines never run.

    `check` is called as soon as the job is known, and may end it by raising. `watch` is called as the script runs, and
    may end the job by returning a failure.
    """
    command = script.command
    if not shutil.which(command[0]):
        raise ConfigError(f"there is no program {command[0]!r}. After --, give a whole command, such as: bash run.sh")
    with scratch_folder() as name:
        description = Path(name, hydra_job.JOB)
        outcome = Path(name, hydra_job.OUTCOME)
        paths = [str(Path(hydra_job.__file__).parent), *filter(None, [script.environment.get("PYTHONPATH")])]
        env = {
            **script.environment,
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            hydra_job.ORDER: json.dumps({"folder": name, **(trial or {})}),
        }
        failure = None
        follower = LogFollower(log)
        with supervised(command, env, log, script.cwd) as process:

            def is_running() -> bool:
                return process.poll() is None and not outcome.exists()

            while is_running() and not description.exists():
                said_so = any(_STARTING_RAY in line for line in follower.new_lines())
                unseen = said_so or _starts_ray_unguarded(process.pid, Path(name))
                if unseen and not _wait_for(description, outcome):
                    raise ConfigError(
                        "verl started without our hook, so we ended it. The script clears its environment, or it "
                        "replaces PYTHONPATH and its Python lacks verl-sglang-fast. Keep the environment, and install "
                        "the package there (docs/install.md)."
                    )
                watch()
                time.sleep(_POLL_S)
            job = _read_job(description) if description.exists() else None
            if job is not None:
                check(job)
            while failure is None and is_running():
                failure = watch()
                time.sleep(_TRIAL_POLL_S if trial else _POLL_S)
        ending = json.loads(outcome.read_text()) if outcome.exists() else None
    if ending is not None and "submits" in ending:
        raise Submits(Submission.parse(ending["submits"], Path(ending["cwd"]), ending["environment"]))
    if job is None:
        raise ConfigError(_why_not_reached(command, ending, process.returncode, log))
    return replace(job, failure=failure or (f"status {process.returncode}" if ending is None else ending.get("raised")))


def _wait_for(*reports: Path) -> bool:
    """A guard may be about to write one. A job that has none needs several seconds more before it touches a file."""
    time.sleep(_POLL_S)
    return any(report.exists() for report in reports)


def _starts_ray_unguarded(script: int, folder: Path) -> bool:
    """Whether a process of the script that has no guard of ours has begun to talk to Ray, or to start it."""
    with suppress(psutil.Error):
        for process in psutil.Process(script).children(recursive=True):
            with suppress(psutil.Error, OSError):
                if (folder / hydra_job.GUARDED.format(process.pid)).exists() or _is_rays_own(process.cmdline()):
                    continue
                # A script's own helper may also use Ray, as to wait for nodes, but it has no need of torch.
                libraries = Path(f"/proc/{process.pid}/maps").read_bytes()
                may_be_verl = b"/ray/_raylet" in libraries and b"/libtorch" in libraries
                starts_it = any(child.name() == "gcs_server" for child in process.children())
                if may_be_verl and (starts_it or _has_rays_threads(process)):
                    return True
    return False


def _is_rays_own(words: list[str]) -> bool:
    """Its command, its daemons and its workers."""
    return any(re.search(r"^ray::|(^|/)ray$|^ray\.|-packages/ray/", word) for word in words[:3])


def _has_rays_threads(process: psutil.Process) -> bool:
    """Those by which a driver is connected to a cluster that was there before."""
    names = (path.read_text().strip() for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))
    return "worker.io" in names


def _read_job(description: Path) -> UsersJob:
    found = json.loads(description.read_text())
    if found["entry_point"] == "main_generation_server":
        raise ConfigError("this job only generates, so it runs as verl's own sglang and has no switch. Give an RL job.")
    refusals = description.with_name(hydra_job.REFUSED)
    refused = json.loads(refusals.read_text())["overrides"] if refusals.exists() else []
    return UsersJob(
        config=OmegaConf.create(found["config"], flags={"struct": True}),
        line=CommandLine(found["config_name"], found["overrides"], refused),
        cwd=Path(found["cwd"]),
        variables=found["variables"],
        python_without_us=found["python_without_us"],
    )


def _why_not_reached(command: Sequence[str], ending: dict[str, Any] | None, status: int, log: Path) -> str:
    if ending is not None and "bypasses" in ending:
        return (
            "the script starts verl in a way whose settings we cannot change, such as Hydra's --multirun or its "
            "compose(), so we stopped it before Ray. Give a command that runs one job, by a function with @hydra.main."
        )
    if ending is not None:
        return f"Hydra refuses the script's command, whatever the rollout: {ending['hydra']}"
    elsewhere = "If it hands the job to another machine, as sbatch does, give the command that runs there."
    return (
        f"`{shlex.join(command)}` ended with status {status} and never reached verl's trainer here. "
        f"{'Mend what it fails at.' if status else elsewhere} The end of its output:\n{tail(log)}"
    )
