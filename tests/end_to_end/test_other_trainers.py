"""Each of verl's synchronous trainers gets our metrics, our offload with its overlaps, and `try`."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from harness import ray_head
from harness.jobs import ACTOR, MEGATRON, OFFLOADED, ROLLOUT
from harness.trials import try_command

from verl_sglang_fast.cli.demo import job, task
from verl_sglang_fast.cli.demo.run import train
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import make_checkpoint

pytestmark = [pytest.mark.stack, pytest.mark.long]

REFERENCE = [f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32"]
OVERLAPS = "come in behind scoring; the actor's optimizer state leaves behind the sync"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    make_checkpoint(tmp_path / "model", "qwen3", num_hidden_layers=2)
    task.write_prompts(tmp_path / "prompts.parquet", 64)
    return tmp_path


@pytest.mark.parametrize(
    "setting", ["trainer.use_v1=False", "algorithm.filter_groups.enable=True"], ids=["older", "dynamic sampling"]
)
def test_each_step_has_our_metrics(tmp_path, setting):
    device = default_device()
    overrides = [*job.overrides("sglang_fast", device, 3), *OFFLOADED, *REFERENCE, "trainer.total_epochs=30", setting]
    steps = train(overrides, device, tmp_path / "log")
    assert len(steps) == 3 and OVERLAPS in (tmp_path / "log").read_text()
    for step in steps:
        assert step["sglang_fast/path"] == 2
        assert 0 < step["sglang_fast/offload_s"] < step["sglang_fast/switch_s"] < step["timing_s/step"]


def test_try_submits_its_own_runs_of_a_recipe_that_generates_several_times_a_step(files):
    device = default_device()
    overrides = [*job.overrides("vllm", device, 100), *OFFLOADED, *REFERENCE, "trainer.save_freq=1"]
    overrides = [each for each in overrides if each not in job.own_ray(1)]
    overrides += [f"actor_rollout_ref.model.path={files}/model", f"trainer.default_local_dir={files}/checkpoints"]
    overrides += [f"data.{kind}_files={files}/prompts.parquet" for kind in ("train", "val")]
    python = shlex.quote(sys.executable)
    submit = f'{python} -m ray.scripts.scripts job submit --no-wait --address "http://$DASHBOARD"'
    script = f"{submit} -- {python} -m harness.own_recipe {shlex.join(overrides)}; touch after"
    head = [sys.executable, ray_head.__file__, "dashboard", "1"]
    status, (*_, our_log), report = try_command(files, device, ["bash", "-c", script], around=head)
    stock, ours = json.loads(report)["runs"]
    assert status == 0 and not (files / "after").exists() and not (files / "checkpoints").exists()
    assert (stock["steps"], ours["steps"], ours["proved_syncs"]) == (3, 3, 3)
    assert 0 < ours["offload_s"] < ours["switch_s"] and OVERLAPS in our_log and "generated 3 times" in our_log


@pytest.mark.gpu
def test_try_judges_verls_default_trainer_which_takes_stream(files):
    overrides = [
        each for each in job.overrides("sglang", "cuda", 100) if "megatron" not in each and MEGATRON not in each
    ]
    overrides += ["actor_rollout_ref.model.use_remove_padding=False", f"{ROLLOUT}.gpu_memory_utilization=0.5"]
    overrides += [
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        f"{ACTOR}.use_torch_compile=False",
    ]
    status, (_, our_log), report = try_command(
        files, "cuda", [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    )
    trial = json.loads(report)
    assert (status, trial["passed"], trial["proved"]) == (0, True, False) and "strategy=fsdp2" in trial[
        "why_not_direct"
    ]
    assert trial["runs"][1]["path"] == "stream" and "gpu_memory_utilization: 0.5 of" in our_log
