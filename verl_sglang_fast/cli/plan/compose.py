"""From `main_ppo`'s command line to verl's config, without importing verl."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine, nearest_key
from verl_sglang_fast.intercept.old_overrides import compose_leniently

_COUNTS = (
    "data.train_batch_size",
    "actor_rollout_ref.actor.ppo_mini_batch_size",
    *(f"data.max_{part}_length" for part in ("prompt", "response")),
    *(f"{ROLLOUT}.{name}" for name in ("n", "max_num_seqs", "prompt_length", "response_length")),
)
_COUNTS_OR_NULL = (
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
    *(f"{ROLLOUT}.{name}" for name in ("log_prob_micro_batch_size_per_gpu", "max_model_len")),
)


def compose_job(line: CommandLine, config_path: str | None = None) -> tuple[DictConfig, CommandLine]:
    """Whatever rollout the overrides name, the result names ours. The line gains the old ones that Hydra refuses."""
    spec = importlib.util.find_spec("verl")
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "trainer" / (config_path or "config")  # as Hydra does, from main_ppo's folder
    name = line.config_name or "ppo_trainer"
    try:
        with initialize_config_dir(str(folder), version_base=None):
            try:
                job, refused = compose_leniently(functools.partial(compose, name), line.overrides)
            except ConfigCompositionException as error:
                raise ConfigError(f"{refusal(error)}{_hint(error, name, line.overrides)}") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(refusal(error)) from error
    return as_our_job(job), replace(line, refused=refused)


def as_our_job(job: DictConfig) -> DictConfig:
    """With our rollout's name, and as its entry point would change it."""
    try:
        OmegaConf.update(job, f"{ROLLOUT}.name", ROLLOUT_NAME, force_add=True)
        for key in ("nnodes", "n_gpus_per_node"):
            value = OmegaConf.select(job, f"rollout.{key}")
            if value is not None:  # at the experimental entry points
                OmegaConf.update(job, f"{ROLLOUT}.{key}", value)
    except OmegaConfBaseException as error:
        raise ConfigError(refusal(error)) from error
    return job


def check_counts(job: DictConfig) -> None:
    for key in (*_COUNTS, *_COUNTS_OR_NULL):
        value = OmegaConf.select(job, key)
        unused = key == "data.train_batch_size" and "async_training" in job  # that trainer demands a 0
        if (type(value) is not int or value < 1) and not (value is None and key in _COUNTS_OR_NULL) and not unused:
            raise ConfigError(f"{key} is {value!r}. Use a whole number of 1 or more.")


def refusal(error: Exception) -> str:
    return f"Hydra cannot apply the overrides: {str(error).strip()}"


def _hint(error: Exception, config_name: str, overrides: Sequence[str]) -> str:
    if ".megatron." in str(error) and not any(override.startswith("model_engine=") for override in overrides):
        return "\nMegatron's settings exist only with model_engine=megatron."
    unknown = re.match(r"Could not override '([\w.]+)'", str(error))
    if unknown is None:
        return ""
    groups = [each for each in overrides if "." not in each.partition("=")[0] and not each.startswith(f"{unknown[1]}=")]
    return f"\nThe nearest key that verl has is {nearest_key(compose(config_name, groups), unknown[1])}."
