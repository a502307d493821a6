"""Check a job and settle its config, on the driver."""

from __future__ import annotations

import os

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl.names import ROLLOUT, is_ours
from verl_sglang_fast.glue.verl09 import variables
from verl_sglang_fast.glue.verl09.preflight.checks import check_config
from verl_sglang_fast.glue.verl09.preflight.stock_fallback import fall_back_where_needed
from verl_sglang_fast.glue.verl09.rollout.standalone import choose_backend, merge_lora_for_engines_apart
from verl_sglang_fast.glue.verl09.trainer.offload_mode import trainers_mode


def prepare(config: DictConfig) -> None:
    """For a job in which some engine is ours."""
    for_workers = {variables.JOB: "1"}
    if is_ours(config, ROLLOUT):
        merge_lora_for_engines_apart(config)
        check_config(config, quiet_about_stack=variables.JOB in os.environ)
        choose_backend(config)
        job = parse_job(config)
        for_workers[variables.ENGINE_VENDOR] = variables.vendor_for(trainers_mode(job))
        if config.actor_rollout_ref.model.trust_remote_code:
            for_workers[variables.TRUSTS_CODE] = "1"
    fall_back_where_needed(config)
    for name, value in for_workers.items():
        OmegaConf.update(config, f"{variables.SECTION}.{name}", value, force_add=True)
