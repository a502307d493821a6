"""Run a user's own launch command up to the start of verl, or with verl's job changed for a trial."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.integrations.verl.v09.stale import CommandLine
from verl_sglang_fast.intercept import hydra_job
from verl_sglang_fast.portable.supervisor import scratch_folder, supervised, tail

_STARTING_RAY = b"ray init kwargs:"
_POLL_S = 0.2


@dataclass(frozen=True)
class UsersJob:
    """As the script gave it to verl."""

    config: DictConfig
    line: CommandLine
    cwd: Path
    """Relative paths in the config start here."""
    failure: str | None
    """Of a trial, in a few words that hold nothing of the user's."""


def run_script(
    command: Sequence[str],
    log: Path,
    trial: Mapping[str, Any] | None = None,
    watch: Callable[[], str | None] = lambda: None,
) -> UsersJob:
    """Without a `trial`, it stops where verl would start. Either way, the script's later lines never run.

    `watch` is called as it runs, and may end it by returning a failure.
    """
    if not shutil.which(command[0]):
        raise ConfigError(f"there is no program {command[0]!r}. After --, give a whole command, such as: bash run.sh")
    with scratch_folder() as name:
        job, outcome = Path(name, hydra_job.JOB), Path(name, hydra_job.OUTCOME)
        paths = [str(Path(hydra_job.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            hydra_job.ORDER: json.dumps({"folder": name, **(trial or {})}),
        }
        failure = None
        with supervised(command, env, log, Path.cwd()) as process:
            while failure is None and process.poll() is None and not outcome.exists():
                if not job.exists() and _STARTING_RAY in log.read_bytes() and not job.exists():
                    raise ConfigError(
                        "verl started without our hook, so we ended it. The script replaces PYTHONPATH, and its Python "
                        "lacks verl-sglang-fast. Install the package there (docs/install.md)."
                    )
                failure = watch()
                time.sleep(_POLL_S)
        ending = json.loads(outcome.read_text()) if outcome.exists() else None
        if not job.exists():
            raise ConfigError(_why_not_reached(command, ending, process.returncode, log))
        found = json.loads(job.read_text())
    if found["entry_point"] == "main_generation_server":
        raise ConfigError("this job only generates, so it runs as verl's own sglang and has no switch. Give an RL job.")
    failure = failure or (f"status {process.returncode}" if ending is None else ending.get("raised"))
    line = CommandLine(found["config_name"], found["overrides"])
    return UsersJob(OmegaConf.create(found["config"], flags={"struct": True}), line, Path(found["cwd"]), failure)


def _why_not_reached(command: Sequence[str], ending: dict[str, Any] | None, status: int, log: Path) -> str:
    if ending is not None:
        return (
            "the script never reaches verl here: it runs `ray job submit`, which we stopped before it submitted "
            "anything. Give the command that it submits, on a node of the cluster."
        )
    return (
        f"`{shlex.join(command)}` ended with status {status} and never reached verl's trainer here. If it hands the "
        f"job to another machine, as sbatch does, give the command that runs there. The end of its output:\n{tail(log)}"
    )
