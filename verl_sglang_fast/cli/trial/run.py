"""Run the user's job twice, plan it, and report."""

from __future__ import annotations

import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.log_follower import LogFollower
from verl_sglang_fast.cli.plan.compose import as_our_job
from verl_sglang_fast.cli.plan.model import find_folder
from verl_sglang_fast.cli.plan.run import answer_to, question_about_script
from verl_sglang_fast.cli.supervisor import Progress, new_log
from verl_sglang_fast.cli.trial.results import Run, Trial, card_gib, count_steps, summarise
from verl_sglang_fast.cli.users_script import UsersJob, run_script
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl09.preflight.checks import review
from verl_sglang_fast.glue.verl09.preflight.stale import CommandLine
from verl_sglang_fast.memory.estimates import USABLE_SHARE
from verl_sglang_fast.model_folder import read_config, read_config_if_here
from verl_sglang_fast.packages import find_package

_STACK = ("verl-sglang-fast", "verl", "sglang", "torch", "megatron-core", "megatron-bridge", "ray", "transformers")


def run_trial(command: Sequence[str], steps: int, as_json: bool) -> bool:
    """Returns whether every sync was proved."""
    progress = Progress()
    stock, _, _ = _run(command, "sglang", steps, progress)
    ours, job, log = _run(command, ROLLOUT_NAME, steps, progress)
    proved = not ours.failure and ours.path == "direct" and ours.proved_syncs == ours.syncs
    versions = {name: package.version if (package := find_package(name)) else None for name in _STACK}
    planned = _planned_peak(job, card_gib(log), progress)
    trial = Trial(proved, [stock, ours], planned, {"python": platform.python_version(), **versions}, _sizes(job))
    report = msgspec.json.format(msgspec.json.encode(trial)).decode()
    print(report if as_json else trial.as_text())
    print(f"A report for a bug, with no paths, variables or log lines: {_save(report)}", file=sys.stderr)
    return proved


def _run(command: Sequence[str], rollout: str, steps: int, progress: Progress) -> tuple[Run, UsersJob, str]:
    log = new_log(f"try-{rollout}")
    follower = LogFollower(log)
    seen: list[str] = []
    done = 0
    progress.say(f"Running {steps} steps under {rollout}. Its log: {log}")

    def watch() -> str | None:
        nonlocal done
        seen.extend(follower.new_lines())
        logged = count_steps("\n".join(seen))
        if logged > done:
            done = logged
            progress.say(f"Step {done}")
        progress.keep_alive()
        # After the last step, a scheduler may die of the job's own end.
        return "SGLang crashed" if done < steps and follower.crash_line else None

    job = run_script(command, log, {"rollout": rollout, "steps": steps}, watch, _check_our_run)
    text = log.read_text(errors="replace")
    return summarise(rollout, job.failure, text), job, text


def _check_our_run(job: UsersJob) -> None:
    """Stock's run holds the cluster for minutes, which would be wasted on a job that our run then refuses."""
    if job.python_without_us:
        raise ConfigError(
            f"the job's Python, {job.python_without_us}, lacks verl-sglang-fast. Install it there (docs/install.md)."
        )
    config = as_our_job(job.config)
    spec = parse_job(config)
    fields = read_config_if_here(job.cwd / Path(spec.rollout.model_path).expanduser())
    with job.environment():
        review(config, spec, CommandLine(), fields)  # the job's own verl has accepted its overrides


def _planned_peak(job: UsersJob, card: float | None, progress: Progress) -> float | None:
    if card is None:
        return None
    try:
        phases = answer_to(question_about_script(job, card / USABLE_SHARE), progress).figures["phases_gib"]
    except ConfigError as error:
        progress.say(f"plan has no answer for this job: {error}")
        return None
    return float(max(sum(parts.values()) for parts in phases.values()))


def _sizes(job: UsersJob) -> dict[str, int | str | None]:
    """Only numbers and names of upstream's, since the config may hold keys and private paths."""
    spec, model_type = parse_job(job.config), None
    with suppress(ConfigError), job.environment():
        model_type = read_config(find_folder(spec.rollout.model_path, job.cwd))["model_type"]
    assert spec.trainer is not None
    actor, rollout = spec.trainer.actor, spec.rollout
    return {
        "model_type": model_type,
        "strategy": actor.strategy,
        "nodes": spec.trainer.nodes,
        "gpus_per_node": spec.trainer.gpus_per_node,
        **{
            name: getattr(actor, name) for name in ("tp", "pp", "cp", "ep", "etp", "param_offload", "optimizer_offload")
        },
        **{f"rollout_{name}": getattr(rollout, name) for name in ("tp", "dp", "ep", "own_nodes", "quantization")},
    }


def _save(report: str) -> Path:
    """Beside the logs. The current directory may be the job's `working_dir`, or read-only."""
    prefix = time.strftime("verl-sglang-fast-try-%Y%m%d-")
    with tempfile.NamedTemporaryFile("w", prefix=prefix, suffix=".json", delete=False) as file:
        file.write(report + "\n")
    return Path(file.name)
