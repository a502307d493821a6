"""Check the overrides at once, then have another process build the models."""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_sglang_fast.cli.log_follower import LogFollower, progress_in
from verl_sglang_fast.cli.plan.answer import make_plan
from verl_sglang_fast.cli.plan.compose import as_our_job, check_counts, compose_job, refusal
from verl_sglang_fast.cli.plan.limits import beyond_limits
from verl_sglang_fast.cli.plan.measurements import Measurements, NotKept
from verl_sglang_fast.cli.plan.model import find_folder
from verl_sglang_fast.cli.plan.question import ANSWER, QUESTION, Hardware, Plan, Question
from verl_sglang_fast.cli.plan.standalone import parse_trainers_side
from verl_sglang_fast.cli.supervisor import Progress, scratch_folder, supervised, tail
from verl_sglang_fast.cli.users_script import Script, Submits, UsersJob, run_script
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.seam import PLAN, TUNING
from verl_sglang_fast.glue.verl.stack import V09, check_stack, features_of
from verl_sglang_fast.glue.verl09.preflight.checks import review, sizing_variables
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine, Edit, keep_a_typed_fraction, needed_edits
from verl_sglang_fast.glue.verl09.rollout.standalone import merge_lora_for_engines_apart
from verl_sglang_fast.model_folder import read_config
from verl_sglang_fast.portable.environment import portable_environment


def run_plan(job: CommandLine | Sequence[str], config_path: str | None, hardware: Hardware, as_json: bool) -> bool:
    """`job` is Hydra's arguments, or the user's own launch command. Returns whether it fits."""
    progress = Progress()
    if isinstance(job, CommandLine):
        question = question_for(job, config_path, hardware)
    else:
        question = question_about_script(job_of_script(job, progress), hardware)
    answer = answer_to(question, progress)
    print(json.dumps(answer.figures, indent=2) if as_json else answer.text)
    return bool(answer.figures["fits"])


def job_of_script(command: Sequence[str], progress: Progress) -> UsersJob:
    progress.say("Running the script up to the start of verl")
    with scratch_folder() as name:
        log = Path(name, "log")
        log.touch()
        try:
            return run_script(Script(command), log, watch=progress.keep_alive)
        except Submits as submits:
            progress.say("It submits its job to Ray, so that command runs here, up to the start of verl")
            submission = submits.submission
        script = Script(submission.command, submission.working_dir, submission.jobs_environment)
        return run_script(script, log, watch=progress.keep_alive)


def answer_to(question: Question, progress: Progress) -> Plan:
    with suppress(NotKept, ConfigError):  # a refusal is worked out anew, since its cause may have passed
        return make_plan(question, Measurements(question))
    progress.say("Importing the stack, to build the trainer and the engine without memory")
    with scratch_folder() as name:
        folder = Path(name)
        log = folder / "log"
        (folder / QUESTION).write_bytes(pickle.dumps(question))
        env = {**portable_environment("cpu"), "CUDA_VISIBLE_DEVICES": "", "TMPDIR": name, "HF_MODULES_CACHE": name}
        env.update(question.variables)
        follower = LogFollower(log)
        with supervised([sys.executable, "-m", f"{__package__}.work"], env, log, folder) as process:
            for lines in follower.follow(lambda: process.poll() is None):
                for stage in progress_in(lines):
                    progress.say(stage)
        if not (folder / ANSWER).exists():  # not status 1, which would say that the job does not fit
            raise ConfigError(f"plan could not work this job out. The end of its log:\n{tail(log)}")
        answer: Plan | ConfigError = pickle.loads((folder / ANSWER).read_bytes())
    if isinstance(answer, ConfigError):
        raise answer
    return answer


def question_for(line: CommandLine, config_path: str | None, hardware: Hardware) -> Question:
    return _question(*compose_job(line, config_path), hardware, Path())


def question_about_script(job: UsersJob, hardware: Hardware) -> Question:
    with job.environment():
        return _question(as_our_job(job.config), job.line, hardware, job.cwd)


def _question(config: DictConfig, line: CommandLine, hardware: Hardware, cwd: Path) -> Question:
    try:
        check_counts(config)
        merge_lora_for_engines_apart(config)
        keep_a_typed_fraction(config, line)
        edits = needed_edits(config, parse_trainers_side(config), line)
        for edit in edits:
            for key, value in edit.meant.items():
                OmegaConf.update(config, key, value, force_add=True)
        return _checked(config, [edit.message for edit in edits], hardware, cwd)
    except OmegaConfBaseException as error:
        raise ConfigError(refusal(error)) from error


def _checked(config: DictConfig, edits: list[str], hardware: Hardware, cwd: Path) -> Question:
    spec = parse_trainers_side(config)
    made = [Edit(message) for message in edits]  # a refusal lists them too
    stack_warnings = check_stack(V09, features_of(spec) | {TUNING, PLAN})
    try:
        source = find_folder(spec.rollout.model_path, cwd, spec.rollout.trust_remote_code)
        fields = read_config(source)
    except ConfigError as unread:
        try:
            review(config, spec, made, {})
        except ConfigError as others:
            raise ConfigError(f"{unread}\n{others}") from unread
        raise
    too_large = beyond_limits(spec, fields)
    if too_large:
        raise ConfigError.listing(too_large)
    if (fields.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        raise ConfigError(
            f"{source.name} is published in MXFP4, in which SGLang would hold it, and the trainer's weights cannot be "
            "loaded into that. Save a bf16 copy, with transformers' Mxfp4Config(dequantize=True), and train that. "
            "To plan it first, give a config.json without quantization_config."
        )
    warnings = [*stack_warnings, *(each for each in review(config, spec, made, fields) if each not in edits)]
    if (source / "config.json").read_bytes().startswith(b"\xef\xbb\xbf"):
        warnings.append("config.json starts with a byte-order mark, which transformers refuses. Save it without one.")
    if config.reward.reward_model.enable:
        warnings.append("Reward models are not counted here.")
    return Question(spec, source, fields, hardware, edits, warnings, sizing_variables(config))
