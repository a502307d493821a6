"""One job under either rollout, on shapes that no benchmark uses. As a module, it makes the model and runs the job."""

import os
import runpy
import sys
from pathlib import Path
from statistics import median

import torch

from harness import feature_models, timed_driver
from harness.jobs import ACTOR, MEGATRON, OFFLOADED, OURS, ROLLOUT, fsdp2
from harness.several_ranks import ENGINE, use_gpus
from verl_sglang_fast.cli.bench.events import EVENTS, read_events
from verl_sglang_fast.cli.demo import job, task
from verl_sglang_fast.cli.demo.run import AGREEMENT, follow
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, make_checkpoint

STEPS = 6
MODEL = "actor_rollout_ref.model"
SAVES = [f"trainer.save_freq={STEPS}", "trainer.default_local_dir=checkpoints"]
CASES = ["fsdp2", "replicas", "draft"]

_LARGE = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "initializer_range": 0.02}
_DENSE = {
    "cpu": {"hidden_size": 192, "intermediate_size": 640, "num_hidden_layers": 6},
    "cuda": {**_LARGE, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64},
}
_EXPERTS = {
    "cpu": {"n_routed_experts": 16},
    "cuda": {**_LARGE, "n_routed_experts": 48, "moe_intermediate_size": 1280, "num_experts_per_tok": 4},
}


def _overrides(case, rollout, device):
    ranks = 2 if case == "replicas" else 1
    use_gpus(device, ranks)
    base = job.overrides(rollout, device, STEPS, ranks)
    base += [f"{ACTOR}.optim.lr=1e-5", f"{ROLLOUT}.gpu_memory_utilization=0.8", f"{ENGINE}.sleep_on_idle=True"]
    options = {"sleep": "drop"}  # these jobs could keep the engine's weights, and one that fills its cards could not
    if case == "fsdp2":
        settings = [*(each for each in base if "megatron" not in each), *fsdp2(), *SAVES]
    elif case == "replicas":
        settings = [*base, *OFFLOADED, *SAVES, f"{ROLLOUT}.tensor_model_parallel_size=1"]
    else:  # with all else that makes a switch slower. On the CPU the draft is trained, but does not run.
        settings = [*base, *OFFLOADED, f"{MODEL}.mtp.enable=True", f"{MODEL}.mtp.enable_train=True"]
        settings += [f"{MODEL}.mtp.enable_rollout={device == 'cuda'}"]
        settings += [f"+{MEGATRON}.override_transformer_config.cross_entropy_loss_fusion=False"]
        options = {"sleep": "backup", "path": "stream"}
    return settings + [f"{OURS}.{name}={value}" for name, value in options.items() if rollout != "sglang"]


def time_job(case, rollout, folder):
    """Seconds, by what they are of. The switch is the median without the first step, and without the last's resume."""
    device, times = default_device(), folder / f"{rollout}.jsonl"
    modules = ",".join(filter(None, [timed_driver.__name__, os.environ.get("VERL_USE_EXTERNAL_MODULES")]))
    command = [sys.executable, "-m", __name__, case, *_overrides(case, rollout, device)]
    variables = {"VERL_USE_EXTERNAL_MODULES": modules, EVENTS: str(times)}
    steps = follow(command, device, folder / f"{rollout}.log", variables=variables)
    calls = {}
    for event in read_events(times):
        calls.setdefault(event.what, []).append(event.seconds)
    switches = [sleep + update for sleep, update in zip(calls.pop("sleep"), calls.pop("update"), strict=True)]
    return {
        "switch": median(switches[1:-1]),
        "training": median(step["timing_s/old_log_prob"] + step["timing_s/update_actor"] for step in steps[1:]),
        "agreement": median(step[AGREEMENT] for step in steps),
        **{what: seconds for what, (seconds,) in calls.items()},
    }


if __name__ == "__main__":
    _case, _device = sys.argv.pop(1), default_device()
    if _case == "draft":
        feature_models.with_mtp(Path("model"), 0, q_lora_rank=128, **REAL_MLA_HEADS, **_EXPERTS[_device])
    else:
        with torch.device(_device):
            make_checkpoint(Path("model"), "qwen3", **_DENSE[_device])
    torch.cuda.empty_cache()
    task.write_prompts(Path("prompts.parquet"), 64)
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
