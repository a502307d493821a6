"""verl allows engines for prefill and decode by the rollout's name, and its registry has no place for their classes.

See https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/config/rollout.py#L341 and
https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/rollout/replica.py#L404
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.seam import Function, argument_of
from verl_sglang_fast.glue.verl.names import follow

if TYPE_CHECKING:
    from verl.workers.config import RolloutConfig


def allow_under_our_name(verls_check: Function, config: RolloutConfig, *args: object, **kwargs: object) -> object:
    if follow(config, "name") != ROLLOUT_NAME or not config.disaggregation.get("enabled"):
        return verls_check(config, *args, **kwargs)
    vars(config)["name"] = "sglang"  # the config is frozen
    try:
        return verls_check(config, *args, **kwargs)
    finally:
        vars(config)["name"] = ROLLOUT_NAME


def choose_our_replica(verls_choice: Function, *args: object, **kwargs: object) -> object:
    is_ours = argument_of("rollout", verls_choice, args, kwargs) == ROLLOUT_NAME
    if not (is_ours and argument_of("disaggregation_enabled", verls_choice, args, kwargs)):
        return verls_choice(*args, **kwargs)
    verls_choice(ROLLOUT_NAME)  # which prepares SGLang's imports
    from verl_sglang_fast.glue.verl09.rollout.disaggregated import FastPDReplica

    return FastPDReplica
