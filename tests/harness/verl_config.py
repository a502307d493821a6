"""verl's and our own handling of a job's overrides, in a process that has the stack."""

import dataclasses
import tempfile
from pathlib import Path

from megatron.core.transformer import TransformerConfig
from omegaconf import OmegaConf, open_dict
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl09.stale import CommandLine
from verl_sglang_fast.plan.compose import compose_job
from verl_sglang_fast.plan.run import question_for
from verl_sglang_fast.plan.work import make_plan


class VerlConfig:
    def ignored_keys(self, overrides):
        """Hydra refuses an unknown key unless it has a "+", and a dataclass refuses one unless it is in a free dict."""
        job = compose_job(CommandLine(None, overrides))
        validate_config(job, need_reference_policy(job), need_critic(job))
        with open_dict(ref := job.actor_rollout_ref.ref):  # verl's worker renames these for the actor's dataclass
            for key in [key for key in ref if key.startswith("log_prob_")]:
                ref[key.replace("log_prob_use", "use").replace("log_prob", "ppo")] = ref.pop(key)
        for key in ("algorithm", *(f"actor_rollout_ref.{part}" for part in ("actor", "ref", "rollout", "model"))):
            assert dataclasses.is_dataclass(omega_conf_to_dataclass(OmegaConf.select(job, key)))
        free = {
            "override_transformer_config": {field.name for field in dataclasses.fields(TransformerConfig)},
            "apply_chat_template_kwargs": {"enable_thinking"},
        }
        added = [override[1:].partition("=")[0] for override in overrides if override.startswith("+")]
        return [key for key in added if key.split(".")[-1] not in free.get(key.split(".")[-2], ())]

    def plan(self, gb, overrides):
        """The figures, or the message for bad input."""
        try:
            with tempfile.TemporaryDirectory() as scratch:
                return make_plan(question_for(CommandLine(None, overrides), None, gb), Path(scratch, "model")).figures
        except ConfigError as error:
            return str(error)
