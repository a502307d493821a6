"""What must happen inside Hydra, before any of verl's code sees the job."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from verl_sglang_fast.glue.seam import Function, argument_of
from verl_sglang_fast.glue.verl.names import ROLLOUT, follow, is_ours
from verl_sglang_fast.intercept.old_overrides import compose_call_leniently

if TYPE_CHECKING:
    from omegaconf import DictConfig


def explain_removed_settings(hydras_compose: Callable[..., DictConfig], *args: object, **kwargs: object) -> DictConfig:
    """Hydra would stop at the first setting that verl has removed, and advise adding it back with a "+".

    See https://hydra.cc/docs/advanced/override_grammar/basic/
    """
    config, refused = compose_call_leniently(hydras_compose, args, kwargs)
    if refused:
        from verl_sglang_fast.glue.verl09.preflight.checks import check_config
        from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine

        name = argument_of("config_name", hydras_compose, args, kwargs)
        overrides = argument_of("overrides", hydras_compose, args, kwargs)
        check_config(config, CommandLine(name, overrides, refused))
    return config


def hand_over_generation(hydras_run: Function, *args: object, **kwargs: object) -> object:
    """This entry point calls none of verl's functions between Hydra and Ray.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/trainer/main_generation_server.py
    """
    config = argument_of("config", hydras_run, args, kwargs)
    if follow(config, "hydra.job.name") == "main_generation_server" and is_ours(config, ROLLOUT):
        from verl_sglang_fast.glue.verl09.preflight.stock_fallback import fall_back_for_generation

        fall_back_for_generation(config)
    return hydras_run(*args, **kwargs)
