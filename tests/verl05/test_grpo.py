"""Whole runs of verl 0.5.0's `main_ppo`, in which only `external_lib` imports this package."""

import ipaddress
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from harness.portable.verl05 import verl05_environment

from verl05.jobs import ACTOR, FAST, MEGATRON, OURS, ROLLOUT, tiny_job
from verl_sglang_fast.cli.demo import task
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised, tail
from verl_sglang_fast.portable.tiny_models import make_checkpoint

pytestmark = [pytest.mark.stack, pytest.mark.long]

STEPS = 6
GRPO = [
    *(f"data.{split}_files=prompts.parquet" for split in ("train", "val")),
    *("data.train_batch_size=8", "data.dataloader_num_workers=0", "data.return_raw_chat=True"),
    "custom_reward_function.path=task.py",
    *(f"{ACTOR}.load_weight=True", f"{MEGATRON}.use_mbridge=True", f"{ACTOR}.optim.lr=1e-2"),
    *(f"{ACTOR}.ppo_mini_batch_size=8", f"{ACTOR}.ppo_micro_batch_size_per_gpu=32"),
    *(f"{ROLLOUT}.n=8", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=32", f"{ROLLOUT}.agent.num_workers=1"),
    *(
        f"+{MEGATRON}.override_transformer_config.{name}=False"
        for name in ("moe_shared_expert_overlap", "moe_permute_fusion")
    ),
    *("trainer.logger=[console]", f"trainer.total_training_steps={STEPS}", "trainer.val_before_train=False"),
    *("trainer.resume_mode=disable", "hydra.run.dir=hydra", f"{OURS}.sleep=drop"),
]


def addresses_in_use():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN or connection.raddr:
                    address = ipaddress.ip_address((connection.raddr or connection.laddr).ip)
                    yield getattr(address, "ipv4_mapped", None) or address


def train(folder, ranks, overrides):
    """Each step's metrics."""
    make_checkpoint(folder / "model", "deepseek-v3", num_hidden_layers=2)
    task.write_prompts(folder / "prompts.parquet", 64)
    (folder / "task.py").symlink_to(task.__file__)
    command = [sys.executable, "-m", "verl05.main_ppo", str(ranks), "--config-name=ppo_megatron_trainer"]
    log, addresses = folder / "log", set()
    with scratch_folder() as short:
        env = {**verl05_environment(), "RAY_TMPDIR": short, "TMPDIR": short}
        with supervised([*command, *overrides, f"trainer.n_gpus_per_node={ranks}"], env, log, folder) as process:
            while process.poll() is None:
                addresses.update(addresses_in_use())
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
    assert process.returncode == 0, tail(log)
    assert addresses and all(address.is_loopback for address in addresses)
    lines = re.findall(r"step:\d+ - .*", log.read_text())
    return [{name: float(value) for name, value in re.findall(r"(\S+):(-?[\d.e+-]+)", line)} for line in lines]


@pytest.mark.parametrize(("mode", "ranks"), [("sync", 1), ("async", 2)])
def test_grpo_learns_on_the_direct_path(tmp_path, mode, ranks):
    job = [*FAST, *tiny_job(ep=ranks, engine=ranks, offload=True), *GRPO, f"{ROLLOUT}.mode={mode}"]
    proves = mode == "sync"  # there, so that the loose bound below cannot hide a wrong weight
    steps = train(tmp_path, ranks, [*job, f"{OURS}.verify_every={int(proves)}"])
    assert [step["sglang_fast/path"] for step in steps] == [2] * STEPS
    # The trainer's tensors change in the first step, so the second sync is proved in either mode.
    assert [step["sglang_fast/proved"] for step in steps] == [1, 1] + [proves] * (STEPS - 2)
    assert all(step["timing_s/reshard"] >= step["sglang_fast/sync_s"] > 0 for step in steps)
    assert steps[-1]["critic/score/mean"] > steps[0]["critic/score/mean"] + 0.2
    if mode == "sync":  # verl 0.5 gets no log-probabilities from an async rollout
        differences = [step["training/rollout_probs_diff_mean"] for step in steps]
        # In the last steps, identical runs range from 0.001 to 0.024, probably by rounding in a collapsed policy.
        assert max(differences[:4]) < 0.002 and max(differences) < 0.05
