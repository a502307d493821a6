"""verl 0.5.0's real config."""

from importlib import util
from pathlib import Path

import hydra

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MEGATRON, OURS, SGLANG = f"{ACTOR}.megatron", f"+{ROLLOUT}.custom.sglang_fast", f"+{ROLLOUT}.engine_kwargs.sglang"
FAST = [f"{ROLLOUT}.name=sglang_fast", "actor_rollout_ref.model.external_lib=verl_sglang_fast"]


def compose(overrides, name="ppo_megatron_trainer"):
    folder = Path(util.find_spec("verl").origin).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose(name, overrides)


def tiny_job(tp=1, pp=1, ep=1, etp=1, engine=1, offload=False):
    """For a model in the working directory's `model`. verl can load a DeepSeek-V3 only through mbridge."""
    settings = {
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref.model.path": "./model",
        "data.max_prompt_length": 16,
        "data.max_response_length": 8,
        f"{ACTOR}.load_weight": False,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1,
        f"{ACTOR}.optim.total_training_steps": 10,
        f"{MEGATRON}.tensor_model_parallel_size": tp,
        f"{MEGATRON}.pipeline_model_parallel_size": pp,
        f"{MEGATRON}.expert_model_parallel_size": ep,
        f"{MEGATRON}.expert_tensor_parallel_size": etp,
        f"{MEGATRON}.param_offload": offload,
        f"+{MEGATRON}.override_transformer_config.persist_layer_norm": False,
        f"{ROLLOUT}.tensor_model_parallel_size": engine,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 1,
        f"{ROLLOUT}.calculate_log_probs": True,
    }
    return [f"{name}={value}" for name, value in settings.items()]
