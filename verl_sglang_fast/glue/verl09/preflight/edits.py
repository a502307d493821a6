"""The edits that a job's script needs: of settings that verl 0.9 refuses, fails on later, or silently ignores."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.glue.verl.config import TYPED_FRACTION
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import DEFAULT_FRACTION, ROLES, JobSpec, TrainerSpec
from verl_sglang_fast.intercept.old_overrides import key_of, respelt, why_removed

_OLD_CONFIG = "ppo_megatron_trainer"
_EXTRAS = {f"{role}.megatron.extra": role for role in ROLES.values()}
_EXTRAS["actor_rollout_ref.megatron.extra"] = ROLES["actor"]


@dataclass(frozen=True)
class CommandLine:
    """What the composed config no longer shows."""

    config_name: str | None = None
    overrides: Sequence[str] = ()
    refused: Sequence[str] = ()
    """By Hydra. The config was composed in spite of them."""

    def sets(self, key: str) -> bool:
        return key in map(key_of, self.overrides)


@dataclass(frozen=True)
class Edit:
    message: str
    fatal: bool = False
    """The job cannot start without it."""
    meant: dict[str, object] = field(default_factory=dict)
    """The settings that it makes."""


def keep_a_typed_fraction(config: DictConfig, line: CommandLine) -> None:
    key = f"{ROLLOUT}.gpu_memory_utilization"
    if line.sets(key) and OmegaConf.select(config, key) == DEFAULT_FRACTION:
        if OmegaConf.select(config, f"{ROLLOUT}.custom") is None:
            OmegaConf.update(config, f"{ROLLOUT}.custom", {}, force_add=True)
        OmegaConf.update(config, f"{ROLLOUT}.{TYPED_FRACTION}", True, force_add=True)


def needed_edits(config: DictConfig, spec: JobSpec, line: CommandLine) -> list[Edit]:
    assert spec.trainer is not None
    return [
        *_refused_by_hydra(config, line),
        *_old_settings(config, spec.trainer, line),
        *_for_sglang(spec),
        *_short_token_limits(spec, spec.trainer),
    ]


def nearest_key(config: DictConfig, key: str) -> str:
    return difflib.get_close_matches(key, list(_keys(OmegaConf.to_container(config))), n=1, cutoff=0)[0]


def _keys(section: object, prefix: str = "") -> Iterator[str]:
    if not isinstance(section, dict):
        return
    for name, value in section.items():
        if value and isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _refused_by_hydra(config: DictConfig, line: CommandLine) -> Iterator[Edit]:
    for override in dict.fromkeys(line.refused):
        key = key_of(override)
        today = respelt(override)
        why = why_removed(override)
        if today:
            message = f"verl refuses {override}. Write {today}."
        elif why:
            message = f"{key} no longer exists. Remove it: {why}."
        else:
            message = f"verl has no {key}. Remove it, unless you mean {nearest_key(config, key)}."
        yield Edit(message, fatal=True)


def _old_settings(config: DictConfig, trainer: TrainerSpec, line: CommandLine) -> Iterator[Edit]:
    if config.actor_rollout_ref.rollout.mode == "sync":
        message = f"{ROLLOUT}.mode=sync no longer exists. Remove it, or write {ROLLOUT}.mode=async."
        yield Edit(message, fatal=True, meant={f"{ROLLOUT}.mode": "async"})
    for extra, role in _EXTRAS.items():
        settings = OmegaConf.select(config, extra)
        if not OmegaConf.is_dict(settings):
            continue
        for name, value in settings.items():
            today = f"{role}.megatron.override_transformer_config.{name}"
            if OmegaConf.select(config, today) is None:
                yield Edit(f"{extra}.{name} is ignored. Write +{today}={value}.", meant={today: value})
    for section, role in (("actor_rollout_ref.model", "actor"), ("critic.model", "critic")):
        key = f"{section}.enable_gradient_checkpointing"
        model = trainer.models[role]
        chosen = model.transformer.get("recompute_granularity")
        if (
            role in trainer.roles
            and model.is_megatron
            and not chosen
            and line.sets(key)
            and OmegaConf.select(config, key)
        ):
            recompute = f"{ROLES[role]}.megatron.override_transformer_config.recompute"
            meant = {f"{recompute}_granularity": "full", f"{recompute}_method": "uniform", f"{recompute}_num_layers": 1}
            overrides = " ".join(f"{name}={value}" for name, value in meant.items())
            yield Edit(f"{key} is ignored by Megatron. To recompute activations, write {overrides}.", meant=meant)
    if (line.config_name or "").removesuffix(".yaml") == _OLD_CONFIG:
        yield Edit(f"--config-name={_OLD_CONFIG} is deprecated. Write model_engine=megatron.")


def _for_sglang(spec: JobSpec) -> Iterator[Edit]:
    """As a script for vLLM has them."""
    rollout = spec.rollout
    if rollout.dp > rollout.attention_groups and "attn_dp_size" not in rollout.sglang_arguments:
        key = f"{ROLLOUT}.engine_kwargs.sglang.enable_dp_attention"
        yield Edit(
            f"With {ROLLOUT}.data_parallel_size={rollout.dp}, SGLang would start that many whole engines, on GPUs that "
            f"it does not have. Write ++{key}=True.",
            fatal=True,
            meant={key: True},
        )


def _short_token_limits(spec: JobSpec, trainer: TrainerSpec) -> Iterator[Edit]:
    longest = min(spec.rollout.sequence_length, spec.rollout.max_model_len or spec.rollout.sequence_length)
    for prefix, (model, batch) in trainer.micro_batches.items():
        key = f"{prefix}_max_token_len_per_gpu"
        least = ceil(longest / model.sequence_split)
        if batch.dynamic and batch.max_tokens and batch.max_tokens < least:
            yield Edit(
                f"verl stops at the first sequence of over {int(batch.max_tokens * model.sequence_split):,} tokens, "
                f"and this job allows {longest:,}. Write {key}={least}.",
                meant={key: least},
            )
