"""verl's real config."""

from pathlib import Path

from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.integrations.verl.v09.stale import CommandLine

RECIPES = Path(__file__).parents[2] / "recipes"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MEGATRON, OURS = f"{ACTOR}.megatron", f"+{ROLLOUT}.custom.sglang_fast"
OFFLOADED = [f"{MEGATRON}.param_offload=True", f"{MEGATRON}.optimizer_offload=True"]
GRPO = ["model_engine=megatron", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4"]


def verl_job(*overrides):
    return compose_job(CommandLine(None, [*GRPO, *overrides]))
