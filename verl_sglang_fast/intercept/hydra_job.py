"""Runs in the user's process, in place of Hydra's `run_job`. It reports through files in the order's folder.

When it has reported, it waits to be ended. Otherwise the rest of the script would run, and might move checkpoints.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from omegaconf import DictConfig

ORDER = "VERL_SGLANG_FAST_INTERCEPT"
"""The variable that holds the order, as JSON: a folder, and for `try` a rollout and a number of steps."""
JOB = "job.json"
REFUSED = "refused.json"
OUTCOME = "outcome.json"
GUARDED = "guarded-{}"
"""A file for each process in which Ray cannot start the user's own job, by its id."""

_FORWARDING_S = 2
"""For Ray to print its workers' last lines, which hold the last step."""
_ROLLOUT = "actor_rollout_ref.rollout"
_OF_THE_PROCESS = ("${oc.env:", "${hydra:", "${now:")
_OF_THE_MODEL = ("HF_", "HUGGINGFACE_", "SGLANG_FP8_IGNORED_LAYERS", "SGLANG_SHARED_EXPERT_TP1")
"""Variables that start with these say where the model is found, or how large its engine is."""
_QUIET = {
    "trainer.save_freq": -1,
    "trainer.resume_mode": "disable",
    "trainer.resume_from_path": None,
    "trainer.default_hdfs_dir": None,
    "trainer.rollout_data_dir": None,
    "trainer.validation_data_dir": None,
    "trainer.logger": ["console"],
    "trainer.val_before_train": False,
    "trainer.val_only": False,
    "trainer.test_freq": -1,
    "trainer.critic_warmup": 0,
    "rollout.test_freq": -1,
    "global_profiler.steps": None,
    "ray_kwargs.timeline_json_file": None,
    f"{_ROLLOUT}.trace.backend": None,
    f"{_ROLLOUT}.prometheus.enable": False,
    f"{_ROLLOUT}.calculate_log_probs": True,
    # A warm-up that is longer than the run would stop Megatron.
    "actor_rollout_ref.actor.optim.lr_warmup_steps": -1,
    "critic.optim.lr_warmup_steps": -1,
}
"""With these, a trial reads and writes no checkpoint, dump or logger of the user's. A job need not have them all."""


def stop_a_submission(arguments: Sequence[str]) -> None:
    """`ray job submit` would start the real job, on a machine where we cannot stop it."""
    is_ray = any(os.path.basename(word) in ("ray", "ray.scripts.scripts") for word in arguments[:3])
    if ORDER in os.environ and is_ray and "job" in arguments and "submit" in arguments:
        words = list(arguments[arguments.index("submit") + 1 :])
        environment = {name: value for name, value in os.environ.items() if name != ORDER}
        submission = {"submits": words, "cwd": os.getcwd(), "environment": environment}
        _report_and_wait(json.loads(os.environ[ORDER]), submission)


def guard_ray(ray: Any) -> None:
    """A job that has not come through `run_job` would start with the user's own checkpoints and loggers."""
    if ORDER not in os.environ or hasattr(ray.init, "guarded"):
        return
    rays_init = ray.init

    @functools.wraps(rays_init)
    def init(*args: object, **kwargs: object) -> object:
        if ORDER in os.environ and "verl" in sys.modules:  # `run_job` takes the order away
            _report_and_wait(json.loads(os.environ[ORDER]), {"bypasses": True})
        return rays_init(*args, **kwargs)

    vars(init)["guarded"] = True
    ray.init = init
    with suppress(OSError):  # on another machine, which `_write` reports
        Path(json.loads(os.environ[ORDER])["folder"], GUARDED.format(os.getpid())).touch()


def compose_config(
    leniently: Callable[..., tuple[DictConfig, list[str]]],
    hydras_compose: Callable[..., DictConfig],
    *args: object,
    **kwargs: object,
) -> DictConfig:
    """`leniently` is `old_overrides.compose_call_leniently`."""
    if ORDER not in os.environ:
        return hydras_compose(*args, **kwargs)
    from hydra.errors import ConfigCompositionException, MissingConfigException

    order = json.loads(os.environ[ORDER])
    try:
        config, refused = leniently(hydras_compose, args, kwargs, any_key=True)
    except (ConfigCompositionException, MissingConfigException) as error:
        _report_and_wait(order, {"hydra": str(error)})
    if refused:
        _write(order, REFUSED, {"overrides": refused})
    return config


def run_job(hydras_run: Callable[..., JobReturn], *args: object, **kwargs: Any) -> JobReturn:
    config = kwargs.get("config")
    if ORDER not in os.environ or config is None or "actor_rollout_ref" not in config:
        return hydras_run(*args, **kwargs)
    order = json.loads(os.environ.pop(ORDER))  # both of our hooks may be here, and only the first must act
    _write(order, JOB, _describe(config))
    cannot_run = Path(order["folder"], REFUSED).exists() or config.hydra.job.name == "main_generation_server"
    if "rollout" not in order or cannot_run:
        _report_and_wait(order, {})
    try:
        change_for_trial(config, order["rollout"], order["steps"], order["folder"])
        hydras_run(*args, **kwargs).return_value  # noqa: B018  (it raises what the job raised)
        outcome = {}
    except Exception as error:
        traceback.print_exc()
        outcome = {"raised": type(getattr(error, "cause", None) or error).__name__}
    if "ray" in sys.modules:
        time.sleep(_FORWARDING_S)
        sys.modules["ray"].shutdown()
    _report_and_wait(order, outcome)


def change_for_trial(config: DictConfig, rollout: str, steps: int, folder: str) -> None:
    from omegaconf import OmegaConf

    def select(key: str, default: object = None) -> Any:
        return OmegaConf.select(config, key, default=default, throw_on_resolution_failure=False)

    changes = {
        **_QUIET,
        **{f"skip.{name}.enable": False for name in select("skip") or () if not name.startswith("_")},
        "trainer.total_training_steps": steps,
        "trainer.default_local_dir": os.path.join(folder, "checkpoints"),
        "hydra.run.dir": os.path.join(folder, "hydra"),
        f"{_ROLLOUT}.name": rollout,
    }
    if "async_training" in config:  # it counts prompts, and never logs its last step
        batches = select("async_training.require_batches", 1) * select("async_training.trigger_parameter_sync_step", 1)
        prompts = batches * select("actor_rollout_ref.actor.ppo_mini_batch_size")
        changes["rollout.total_rollout_steps"] = (steps + 1) * prompts
    if rollout == "sglang":
        teachers = (
            f"distillation.teacher_models.{name}.inference" for name in select("distillation.teacher_models") or ()
        )
        for key in (_ROLLOUT, "reward.reward_model.rollout", *teachers):
            if select(f"{key}.name") == "sglang_fast":
                changes[f"{key}.name"] = rollout
            if select(f"{key}.gpu_memory_utilization", 0) in ("auto", None):
                changes[f"{key}.gpu_memory_utilization"] = 0.5  # verl's default
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        if name in (select(section) or {}).keys():  # noqa: SIM118  (`in` alone is false for a value that is missing)
            OmegaConf.update(config, key, value, merge=False)
    if rollout != "sglang":
        OmegaConf.update(config, f"{_ROLLOUT}.custom.sglang_fast.verify_every", 1, force_add=True)


def _describe(config: DictConfig) -> dict[str, object]:
    from omegaconf import OmegaConf

    def portable(key: str, value: object) -> object:
        """Other interpolations stay, so that a remedy reaches the settings that follow the one that it changes."""
        if isinstance(value, dict):
            return {name: portable(f"{key}.{name}", each) for name, each in value.items()}
        if isinstance(value, list):
            return [portable(f"{key}.{number}", each) for number, each in enumerate(value)]
        if isinstance(value, str) and any(sign in value for sign in _OF_THE_PROCESS):
            return OmegaConf.select(config, key, throw_on_resolution_failure=False)
        return value

    sections: Any = OmegaConf.to_container(config)
    hydra = sections.pop("hydra")
    package = importlib.util.find_spec("verl_sglang_fast")
    settings = {name: portable(name, section) for name, section in sections.items()}
    variables = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_MODEL)}
    return {
        "config": settings,
        "config_name": hydra["job"]["config_name"],
        "entry_point": hydra["job"]["name"],
        "overrides": hydra["overrides"]["task"],
        "cwd": os.getcwd(),
        "variables": variables,
        "python_without_us": None if package and package.origin else sys.executable,
    }


def _report_and_wait(order: dict[str, Any], outcome: Mapping[str, object]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    _write(order, OUTCOME, outcome)
    threading.Event().wait()
    raise AssertionError("nothing sets that event")


def _write(order: dict[str, Any], name: str, value: Mapping[str, object]) -> None:
    unfinished = Path(order["folder"], f"{name}.part")
    try:
        unfinished.write_text(json.dumps(value, default=str))
        unfinished.rename(unfinished.with_name(name))
    except OSError as error:
        # Not an exception, which `site` would print and pass over.
        print(
            f"verl-sglang-fast: run this command on the machine where verl starts ({error}).",
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)
