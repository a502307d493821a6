"""`try` on whole jobs, each of which it runs twice."""

import json
from pathlib import Path

import pytest
from harness import other_trainer, published
from harness.small_recipes import ONE_RANK, recipe
from harness.trials import try_command

from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS

pytestmark = pytest.mark.stack

ASYNCHRONOUS = {
    "one_step_off_policy.main_ppo": ["hydra.searchpath=[pkg://verl.trainer.config]"],
    "fully_async_policy.fully_async_main": [
        *("data.train_batch_size=0", "rollout.total_rollout_steps=1000"),
        *("async_training.trigger_parameter_sync_step=1", "async_training.staleness_threshold=0.5"),
    ],
}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_try_runs_the_moonlight_recipe_with_offload_auto_and_leaves_the_users_files_alone(home, ranks):
    device = default_device()
    published.moonlight(home / "model", num_hidden_layers=2, **REAL_MLA_HEADS)  # SGLang's GPU kernels need those
    alone = ranks == 1 or device == "cuda"
    sizes = ONE_RANK if alone else {"GPUS_PER_NODE": 2, "PP": 1, "EP": 2, "ROLLOUT_TP": 2, "MICRO_BATCH": 8}
    users = recipe("moonlight", home, device, 100, "trainer.save_freq=1", *job.own_ray(sizes["GPUS_PER_NODE"]), **sizes)
    script = ["bash", "-c", '"$@"; touch after', "run.sh", *users]
    before = set(home.rglob("*"))
    status, (_, our_log), report = try_command(home, device, script, A_KEY="secret")
    assert "auto keeps actor (parameters, optimizer state, gradients)" in our_log
    assert status == 0 and set(home.rglob("*")) == before
    assert alone or json.loads(report)["runs"][1]["local_gb_per_s"] > 0
    assert "secret" not in report and "/" not in report
    stock, ours = json.loads(report)["runs"]
    assert (stock["steps"], stock["path"], ours["steps"], ours["proved_syncs"]) == (3, "stock", 3, 3)
    assert ours["lowest_agreement"] > 0.97 and 0 < ours["sync_s"] < ours["switch_s"] < ours["step_s"]
    assert json.loads(report)["planned_gpu_peak_gib"] > 0 < ours["gpu_peak_gib"]


@pytest.mark.long
def test_try_ends_a_run_whose_engine_has_crashed(home):
    published.moonlight(home / "model", num_hidden_layers=2)
    users = recipe("moonlight", home, "cpu", 100, *job.own_ray(1), **ONE_RANK)
    status, _, report = try_command(home, "cpu", users, SGLANG_TEST_CRASH_AFTER_STREAM_OUTPUTS="3")
    assert status == 1 and [run["failure"] for run in json.loads(report)["runs"]] == ["SGLang crashed"] * 2


@pytest.mark.long
@pytest.mark.parametrize("entry_point", ASYNCHRONOUS)
def test_try_at_an_asynchronous_entry_point(tmp_path, monkeypatch, entry_point):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    users = other_trainer.command(
        entry_point,
        *(*job.overrides("sglang", "cpu", 100), *job.own_ray(2), *ASYNCHRONOUS[entry_point]),
        *("rollout.n_gpus_per_node=1", "++ray_kwargs.ray_init.num_cpus=34"),
        "actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=harness.cpu_nccl",
    )
    status, _, report = try_command(tmp_path, "cpu", users)
    stock, ours = json.loads(report)["runs"]
    assert status == 0 and (stock["failure"], stock["path"]) == (None, "stock")
    assert stock["steps"] == ours["steps"] == 3 and ours["proved_syncs"] >= 3
    assert all(0 < run["update_weights_s"] < run["step_s"] for run in (stock, ours))
