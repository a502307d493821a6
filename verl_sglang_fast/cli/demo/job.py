"""The demo's training job. Run as a module, it makes the model and the prompts and then becomes `main_ppo`."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from verl_sglang_fast.cli.demo import capitals, fit, task
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS, default_device, sglang_arguments

_PROMPTS_PER_STEP = 8
_ACTOR = "actor_rollout_ref.actor"
_ROLLOUT = "actor_rollout_ref.rollout"


def overrides(rollout: str, device: str, steps: int, ranks: int = 1) -> list[str]:
    """Hydra overrides for a job whose working directory holds its files.

    Only relative paths appear, since Hydra would parse the commas and quotes in others.
    """
    settings = {
        "model_engine": "megatron",
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref.model.path": "./model",
        "data.train_files": "prompts.parquet",
        "data.val_files": "prompts.parquet",
        "data.max_prompt_length": 16,
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu": 32,
        f"{_ROLLOUT}.name": rollout,
        f"{_ROLLOUT}.n": 8,
        f"{_ROLLOUT}.tensor_model_parallel_size": ranks,
        f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu": 32,
        "trainer.nnodes": 1,
        "trainer.n_gpus_per_node": ranks,
        "trainer.save_freq": -1,
        "trainer.resume_mode": "disable",
    }
    return [f"{name}={value}" for name, value in settings.items()] + shrinking(device, steps) + own_ray(ranks)


def for_pretrained(prompt_tokens: int, hidden_size: int) -> list[str]:
    """Overrides to follow those above, for a pretrained model and its task."""
    settings = {
        "data.train_batch_size": len(capitals.CAPITALS),
        "data.max_prompt_length": prompt_tokens + 8,  # verl may add a few of its own
        "data.max_response_length": capitals.RESPONSE_TOKENS,
        "+data.apply_chat_template_kwargs.enable_thinking": False,  # a thought would fill the whole response
        "reward.custom_reward_function.path": f"pkg://{capitals.__name__}",
        f"{_ACTOR}.ppo_mini_batch_size": len(capitals.CAPITALS),
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu": fit.MICRO_BATCH,
        f"{_ACTOR}.optim.lr": f"{0.03 / hidden_size:.2e}",  # a step of Adam moves a wider layer's output further
        f"{_ROLLOUT}.n": 4,
        f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu": fit.MICRO_BATCH,
    }
    return [f"{name}={value}" for name, value in settings.items()]


def shrinking(device: str, steps: int) -> list[str]:
    """Overrides that turn any GRPO job into a few quick steps of the toy task, on the portable stack."""
    engine = {**sglang_arguments(device), "max_total_tokens": 4096}
    settings = {
        "data.train_batch_size": _PROMPTS_PER_STEP,
        "data.max_response_length": task.RESPONSE_TOKENS,
        "data.dataloader_num_workers": 0,
        "reward.custom_reward_function.path": f"pkg://{task.__name__}",
        "reward.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        f"{_ACTOR}.ppo_mini_batch_size": _PROMPTS_PER_STEP,
        f"{_ACTOR}.optim.lr": 1e-2,
        **{f"++{_ACTOR}.megatron.override_transformer_config.{k}": v for k, v in MEGATRON_WITHOUT_FUSIONS.items()},
        f"{_ROLLOUT}.calculate_log_probs": True,
        f"{_ROLLOUT}.agent.num_workers": 1,
        f"{_ROLLOUT}.max_num_seqs": 64,
        f"{_ROLLOUT}.enforce_eager": True,
        **{f"+{_ROLLOUT}.engine_kwargs.sglang.{name}": value for name, value in engine.items()},
        "trainer.device": device,
        "trainer.logger": "[console,file]",
        "trainer.total_training_steps": steps,
        "trainer.total_epochs": steps,
        "trainer.val_before_train": False,
        "trainer.test_freq": -1,
        "hydra.run.dir": "hydra",
    }
    return [f"{name}={value}" for name, value in settings.items()]


def own_ray(ranks: int) -> list[str]:
    """Overrides with which the job starts a Ray of its own, on loopback."""
    return [f"++ray_kwargs.ray_init.{name}={value}" for name, value in ray_arguments(ranks).items()]


def ray_arguments(ranks: int) -> dict[str, object]:
    """For `ray.init`. Its CPUs and GPUs are only tokens that its actors ask for."""
    return {
        "address": "local",
        "num_cpus": 6 + 3 * ranks,
        "num_gpus": ranks,
        "_node_ip_address": "127.0.0.1",
        "include_dashboard": False,
        "object_store_memory": 200 << 20,
    }


def command(hydra_overrides: list[str], model: str) -> list[str]:
    """`model` is "tiny", or "wide" for the first four layers of Moonlight-16B with a small vocabulary."""
    return [sys.executable, "-m", __name__, model, *hydra_overrides]


def _make_model(kind: str) -> None:
    import torch

    from verl_sglang_fast.portable.published_models import PUBLISHED
    from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, make_checkpoint

    if kind == "tiny":
        make_checkpoint(Path("model"), "deepseek-v3", num_hidden_layers=2, q_lora_rank=128, **REAL_MLA_HEADS)
    else:
        shapes = {**PUBLISHED["Moonlight-16B"], "num_hidden_layers": 4, "vocab_size": 512, "initializer_range": 0.02}
        with torch.device(default_device()):
            make_checkpoint(Path("model"), "moonlight", **shapes)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    _make_model(sys.argv.pop(1))
    task.write_prompts(Path("prompts.parquet"), 8 * _PROMPTS_PER_STEP)
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
