"""Run the user's job twice, plan it, and report."""

from __future__ import annotations

import platform
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from omegaconf import DictConfig

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.log_follower import LogFollower
from verl_sglang_fast.cli.plan.compose import as_our_job
from verl_sglang_fast.cli.plan.model import find_folder
from verl_sglang_fast.cli.plan.question import Hardware
from verl_sglang_fast.cli.plan.run import answer_to, question_about_script
from verl_sglang_fast.cli.plan.standalone import parse_trainers_side
from verl_sglang_fast.cli.submission import Submission
from verl_sglang_fast.cli.supervisor import Progress, new_log
from verl_sglang_fast.cli.trial.results import Run, Trial, card_gib, count_steps, summarise
from verl_sglang_fast.cli.users_script import Script, Submits, UsersJob, run_script
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl.path import choose_path, standalone_job
from verl_sglang_fast.glue.verl09.preflight.checks import review
from verl_sglang_fast.glue.verl09.preflight.edits import needed_edits
from verl_sglang_fast.glue.verl09.rollout.standalone import merge_lora_for_engines_apart
from verl_sglang_fast.memory.estimates import USABLE_SHARE
from verl_sglang_fast.model_folder import read_config, read_config_if_here
from verl_sglang_fast.packages import find_package

_STACK = ("verl-sglang-fast", "verl", "sglang", "torch", "megatron-core", "megatron-bridge", "ray", "transformers")
_PROGRESS = re.compile(r"\[\d+:\d\d\] (.*)")
_REPORT = re.compile(r'^{\n  "passed":.*?^}', re.MULTILINE | re.DOTALL)


def run_trial(command: Sequence[str], steps: int, as_json: bool) -> bool:
    """Returns whether our run passed."""
    progress = Progress()
    try:
        trial = _here(command, steps, progress)
    except Submits as submits:
        trial = _on_the_cluster(submits.submission, steps, progress)
    report = msgspec.json.format(msgspec.json.encode(trial)).decode()
    print(report if as_json else trial.as_text())
    print(f"A report for a bug, with no paths, variables or log lines: {_save(report)}", file=sys.stderr)
    return trial.passed


def _here(command: Sequence[str], steps: int, progress: Progress) -> Trial:
    stock, _, _ = _run(command, "sglang", steps, progress)
    ours, job, log = _run(command, ROLLOUT_NAME, steps, progress)
    proved = not ours.failure and ours.path == "direct" and ours.proved_syncs == ours.syncs
    spec = parse_trainers_side(_as_we_run_it(job))
    expected = standalone_job(spec)[1] if spec.rollout.own_nodes else choose_path(spec)
    agrees = not ours.failure and ours.path == expected.path and ours.logprob_gap is not None
    versions = {"python": platform.python_version()}
    return Trial(
        passed=proved or (agrees and expected.path != "direct"),
        proved=proved,
        why_not_direct=expected.reason,
        runs=[stock, ours],
        planned_gpu_peak_gib=_planned_peak(job, card_gib(log), progress),
        versions={**versions, **{name: getattr(find_package(name), "version", None) for name in _STACK}},
        job=_sizes(job),
    )


def _on_the_cluster(submission: Submission, steps: int, progress: Progress) -> Trial:
    """There, `try` runs what the script would have submitted."""

    def hear(line: str) -> None:
        said = _PROGRESS.match(line)
        if said:
            progress.say(said[1])

    status, log = submission.submit_ours(["try", "--steps", str(steps), "--json", "--"], progress.say, hear)
    report = _REPORT.search(log)
    if report is None:
        end = "\n".join(log.splitlines()[-25:])
        raise ConfigError(
            f"try ended on the cluster with status {status} and no report. The cluster needs verl-sglang-fast in this "
            f"version (docs/install.md). The end of the job's log:\n{end}"
        )
    return msgspec.json.decode(report[0], type=Trial)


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

    job = run_script(Script(command), log, {"rollout": rollout, "steps": steps}, watch, _check_our_run)
    text = log.read_text(errors="replace")
    return summarise(rollout, job.failure, text), job, text


def _check_our_run(job: UsersJob) -> None:
    """Stock's run holds the cluster for minutes, which would be wasted on a job that our run then refuses."""
    if job.python_without_us:
        raise ConfigError(
            f"the job's Python, {job.python_without_us}, lacks verl-sglang-fast. Install it there (docs/install.md)."
        )
    config = _as_we_run_it(job)
    spec = parse_job(config)
    fields = read_config_if_here(job.cwd / Path(spec.rollout.model_path).expanduser())
    with job.environment():
        review(config, spec, needed_edits(config, spec, job.line), fields)


def _as_we_run_it(job: UsersJob) -> DictConfig:
    config = as_our_job(job.config)
    merge_lora_for_engines_apart(config)
    return config


def _planned_peak(job: UsersJob, card: float | None, progress: Progress) -> float | None:
    if card is None:
        return None
    try:
        question = question_about_script(job, Hardware(card / USABLE_SHARE))
        phases = answer_to(question, progress).figures["phases_gib"]
    except ConfigError as error:
        progress.say(f"plan has no answer for this job: {error}")
        return None
    return float(max(sum(parts.values()) for parts in phases.values()))


def _sizes(job: UsersJob) -> dict[str, bool | int | str | None]:
    """Only numbers and names of upstream's, since the config may hold keys and private paths."""
    spec = parse_job(job.config)
    model_type = None
    with suppress(ConfigError), job.environment():
        model_type = read_config(find_folder(spec.rollout.model_path, job.cwd))["model_type"]
    assert spec.trainer is not None
    actor = spec.trainer.actor
    rollout = spec.rollout
    facts = {
        "model_type": model_type,
        "strategy": actor.strategy,
        "nodes": spec.trainer.nodes,
        "gpus_per_node": spec.trainer.gpus_per_node,
    }
    for name in ("tp", "pp", "cp", "ep", "etp", "param_offload", "optimizer_offload"):
        facts[name] = getattr(actor, name)
    for name in ("tp", "dp", "ep", "own_nodes", "quantization"):
        facts[f"rollout_{name}"] = getattr(rollout, name)
    return facts


def _save(report: str) -> Path:
    """Beside the logs. The current directory may be the job's `working_dir`, or read-only."""
    prefix = time.strftime("verl-sglang-fast-try-%Y%m%d-")
    with tempfile.NamedTemporaryFile("w", prefix=prefix, suffix=".json", delete=False) as file:
        file.write(report + "\n")
    return Path(file.name)
