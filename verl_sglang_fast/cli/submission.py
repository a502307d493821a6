"""A `ray job submit` of the user's script, which we stopped before it submitted anything."""

from __future__ import annotations

import json
import os
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import list2cmdline
from typing import Any
from unittest import mock

import click

from verl_sglang_fast.cli.supervisor import leaving_on_signals
from verl_sglang_fast.errors import ConfigError, describe

Say = Callable[[str], None]

_POLL_S = 2
_PYTHON = re.compile(r"(.*/)?python[\d.]*")


@dataclass(frozen=True)
class Submission:
    options: dict[str, Any]
    """Of Ray's command."""
    runtime_env: dict[str, Any]
    cwd: Path
    environment: Mapping[str, str]
    """The script's, at that point. It may hold the cluster's address and token."""

    @classmethod
    def parse(cls, words: Sequence[str], cwd: Path, environment: Mapping[str, str]) -> Submission:
        """`words` follow "submit"."""
        from ray.dashboard.modules.dashboard_sdk import parse_runtime_env_args
        from ray.dashboard.modules.job.cli import submit

        try:
            options = submit.make_context("submit", list(words), help_option_names=[]).params
            file = options["runtime_env"] and str(cwd / options["runtime_env"])
            runtime_env = parse_runtime_env_args(file, options["runtime_env_json"]) or {}
        except (click.ClickException, OSError, ValueError) as error:
            raise ConfigError(
                f"Ray would refuse the script's `ray job submit` ({error}). Correct that line."
            ) from error
        if options["working_dir"]:
            runtime_env["working_dir"] = options["working_dir"]
        return cls(options, runtime_env, cwd, environment)

    @property
    def command(self) -> list[str]:
        """Ray joins the words in this way, and gives them to a shell."""
        return ["bash", "-c", list2cmdline(self.options["entrypoint"])]

    @property
    def working_dir(self) -> Path:
        """Here. One that is an archive or a URL is taken to hold what the script's own folder does."""
        folder = self.cwd / self.runtime_env.get("working_dir", "")
        return folder if folder.is_dir() else self.cwd

    @property
    def jobs_environment(self) -> dict[str, str]:
        environment = dict(self.environment)
        for name, value in self.runtime_env.get("env_vars", {}).items():
            environment[name] = str(value)
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(self.working_dir), environment.get("PYTHONPATH")])
        )
        return environment

    def submit_ours(self, arguments: Sequence[str], say: Say, hear: Say) -> tuple[int | None, str]:
        """Submit a command of ours with `command` at its end, by the job's own Python. Returns its status and log.

        `hear` gets each line of that log. The user's job is never the entry point, so it cannot start on a cluster
        that lacks this package.
        """
        words = list(self.options["entrypoint"])
        python = next((words[: n + 1] for n, word in enumerate(words) if _PYTHON.fullmatch(word)), ["python3"])
        entry_point = f"{list2cmdline(python)} {shlex.join(['-m', 'verl_sglang_fast', *arguments, *self.command])}"
        before = Path.cwd()
        os.chdir(self.cwd)  # Ray uploads the relative paths of a runtime environment
        try:
            with mock.patch.dict(os.environ, self.environment, clear=True), leaving_on_signals():
                return self._run(entry_point, say, hear)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"the script submits its job, and Ray did not take ours ({describe(error)}). Check that the cluster is "
                "up, and its address."
            ) from error
        finally:
            os.chdir(before)

    def _run(self, entry_point: str, say: Say, hear: Say) -> tuple[int | None, str]:
        from ray.job_submission import JobSubmissionClient

        options = self.options
        headers = json.loads(options["headers"] or os.environ.get("RAY_JOB_HEADERS") or "null")
        client = JobSubmissionClient(options["address"], headers=headers, verify=options["verify"])
        placement = {}
        for name, value in options.items():
            if name.startswith("entrypoint_") and value is not None:
                placement[name] = json.loads(value) if isinstance(value, str) else value
        job = client.submit_job(entrypoint=entry_point, runtime_env=self.runtime_env, **placement)
        say(f"The script submits its job to Ray, so both runs go there, as the job {job}")
        heard = 0
        has_ended = False
        try:
            while not has_ended:
                time.sleep(_POLL_S)
                info = client.get_job_info(job)
                has_ended = info.status.is_terminal()
                log = client.get_job_logs(job)
                lines = log.split("\n")[:-1]
                for line in lines[heard:]:
                    hear(line)
                heard = len(lines)
        finally:
            if not has_ended:
                client.stop_job(job)
        return info.driver_exit_code, log or info.message or ""
