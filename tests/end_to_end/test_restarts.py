"""Whole jobs whose engines are killed, crashed and stopped. With `-s` they print how long each fault took."""

import os
import re
import sys
from math import nan
from pathlib import Path
from unittest import mock

import pytest
from harness import other_trainer
from harness.feature_models import rewrite
from harness.jobs import ACTOR, MEGATRON, OFFLOADED, OURS, ROLLOUT, agent_loop, fsdp2_with_an_adapter, separate
from harness.sabotaged_job import PROMPTS, Fault, SabotagedJob, drawn, overrides
from harness.saboteur import SLOW_S
from harness.second_opinion import read_lines
from harness.several_ranks import use_gpus

from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import AGREEMENT
from verl_sglang_fast.glue.verl09.recovery import directory
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import make_checkpoint

pytestmark = [pytest.mark.stack, pytest.mark.timeout(3600)]

HARNESS = Path(__file__).parents[1] / "harness"
DROP = [f"{OURS}.sleep=drop", *OFFLOADED]
MANY = f"{OURS}.max_restarts=100"
APART = [*separate("nccl"), "actor_rollout_ref.hybrid_engine=False"]
two_gpus = pytest.mark.skipif(default_device() == "cuda", reason="it needs two GPUs, or none")


@pytest.fixture
def run(tmp_path):
    def run(faults, *more, ranks=1, command=lambda words: words, **variables):
        device = default_device()
        words = job.command([*overrides(tmp_path, device, ranks), *more], "tiny")
        return SabotagedJob(tmp_path, device, command(words), faults, **variables)

    return run


def test_a_lone_replica_comes_back_and_the_step_goes_on(run):
    done = run([Fault("generating", "scheduler", "SIGSEGV", 5)], *DROP)
    done.check_it_survived()
    assert re.search("its last error: .*Seg", done.log)
    assert directory.NAME in read_lines(done.folder / "launches")[0]["actors"]  # or the first sync would wait for it


@pytest.mark.long
def test_a_lone_replica_beside_the_trainer(run):
    graphs = [f"{ROLLOUT}.enforce_eager={default_device() == 'cpu'}"]
    run(drawn(1, "asleep", "waking", "syncing", "generating", "starting"), *DROP, *graphs, MANY).check_it_survived()


@pytest.mark.long
def test_two_replicas_beside_the_trainer(run):
    faults = drawn(2, "generating", "syncing", "asleep", "waking", "entering", "generating")
    with mock.patch.dict(os.environ):
        use_gpus(default_device(), 2)
        run(faults, f"{ROLLOUT}.tensor_model_parallel_size=1", *DROP, MANY, ranks=2).check_it_survived()


@two_gpus
@pytest.mark.long
def test_a_replica_across_two_nodes(run):
    def on_two_nodes(words):
        return [
            sys.executable,
            str(HARNESS / "ray_head.py"),
            "a-gpu-each",
            *(w for w in words if w not in job.own_ray(2)),
        ]

    sizes = "trainer.nnodes=2", "trainer.n_gpus_per_node=1", f"{ROLLOUT}.n_gpus_per_node=1"
    faults = drawn(3, "generating", "asleep", "syncing", "entering", "waking")
    run(faults, *sizes, *DROP, MANY, ranks=2, command=on_two_nodes, ALSO="harness.nodes_as_hosts").check_it_survived()


@two_gpus
@pytest.mark.long
def test_a_lone_replica_on_a_gpu_of_its_own(run):
    faults = drawn(4, "generating", "staging", "entering", "confirming", "generating")
    run(faults, *APART, *OFFLOADED, *job.own_ray(2), MANY).check_it_survived()


@two_gpus
@pytest.mark.long
def test_weights_between_two_versions_give_their_samples_both(run, tmp_path):
    """The second fault comes before the trainer's next step, so its engine gets the same weights."""
    (tmp_path / "late_half").mkdir()
    halves = (
        *agent_loop(tmp_path / "late_half", "witnesses.HalfAreLate"),
        *("trainer.v1.separate_async.parameter_sync_step=2", "trainer.v1.separate_async.num_warmup_batches=0"),
        *(f"{ACTOR}.ppo_mini_batch_size={PROMPTS // 2}", "data.shuffle=False"),
    )
    faults = [Fault("late", "scheduler", "SIGKILL"), Fault("generating", "scheduler", "SIGKILL")]
    done = run(faults, *APART, *job.own_ray(2), *halves)
    done.check_it_survived()
    for back in done.returns:
        oldest, newest = next(turn["span"] for turn in done.turns if turn["done"] > back)
        assert newest == oldest + 1
    assert done.turns[-1]["version"]


@two_gpus
@pytest.mark.long
def test_two_replicas_on_gpus_of_their_own_whose_requests_continue(run):
    faults = drawn(5, "generating", "entering", "confirming", "staging", "generating")
    more = f"{ROLLOUT}.n_gpus_per_node=2", f"{OURS}.in_flight=continue"
    run(faults, *APART, *job.own_ray(3), *more, MANY).check_it_survived()


@two_gpus
@pytest.mark.long
def test_a_replica_that_verls_own_back_end_feeds(run):
    more = f"{OURS}.path=stream", f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=1"
    done = run(drawn(6, "syncing", "generating", "entering"), *APART, *job.own_ray(2), *more, MANY)
    done.check_it_survived(proofs=False)


@pytest.mark.long
def test_a_slow_engine_is_left_alone_and_one_that_produces_nothing_is_not(run, tmp_path):
    (tmp_path / "slow").touch()
    done = run([Fault("generating", "scheduler", "a hang")], f"+{OURS}.timeout_s=45")
    done.check_it_survived()
    assert "has produced nothing for 45 s" in done.log
    assert done.turns[0]["done"] - done.turns[0]["sent"] > SLOW_S


@two_gpus
@pytest.mark.long
def test_under_the_fully_asynchronous_entry_point(run):
    """One actor starts its replicas, and another syncs them."""
    more = (
        *("data.train_batch_size=0", "rollout.n_gpus_per_node=1", f"rollout.total_rollout_steps={8 * PROMPTS}"),
        *("async_training.trigger_parameter_sync_step=1", "async_training.staleness_threshold=0.5"),
        *(*job.own_ray(2), "++ray_kwargs.ray_init.num_cpus=34", f"{ROLLOUT}.multi_turn.enable=True"),
    )

    def fully_asynchronous(words):
        words = other_trainer.command("fully_async_policy.fully_async_main", *words[4:])
        return [*words, f"{ACTOR}.optim.total_training_steps=100"]

    done = run([Fault("generating", "scheduler", "SIGKILL", 3)], *more, command=fully_asynchronous)
    done.check_it_restarted()
    done.check_weights()


@pytest.mark.long
def test_a_new_engine_gets_the_base_weights_and_the_adapter(run, checkpoints):
    folder = checkpoints("qwen3", num_hidden_layers=2)[0]
    done = run(
        [Fault("generating", "scheduler", "SIGKILL", 3)],
        *(f"actor_rollout_ref.model.path={folder}", *fsdp2_with_an_adapter(default_device()), "trainer.save_freq=-1"),
        command=lambda words: [word for word in words if "megatron" not in word],
    )
    done.check_it_restarted()
    assert min(step[AGREEMENT] for step in done.steps) > 0.97


def check_it_ended(done, *words):
    assert done.status != 0 and all(each in done.log for each in ("the job ends", *words)), done.log[-5000:]


@pytest.mark.long
def test_past_the_limit_the_job_ends_at_once(run):
    done = run([Fault("generating", "scheduler", "SIGKILL")] * 2, f"{OURS}.max_restarts=1")
    check_it_ended(done, "has failed, and will not restart", "all 1 restarts")
    assert done.ended_at - done.strikes[-1]["time"] < 40


@two_gpus
@pytest.mark.long
def test_a_dead_trainer_rank_ends_the_job_with_its_name(run):
    done = run([Fault("training", "trainer", "SIGKILL")], f"{MEGATRON}.expert_model_parallel_size=2", ranks=2)
    assert done.status != 0 and re.search(r"trainer rank \d has died", done.log)
    assert done.ended_at - done.strikes[-1]["time"] < 40


@pytest.mark.long
def test_a_request_that_kills_each_engine_is_named(run):
    done = run([], MANY, DEADLY_REQUESTS="1")
    check_it_ended(done, "running in each of 3 crashes", "tokens that end in")


@pytest.mark.long
def test_nan_weights_end_a_job_in_the_background_after_one_restart(run, tmp_path):
    """A shell ignores SIGQUIT for such a command. The NaN makes SGLang's sampler raise."""
    make_checkpoint(tmp_path / "model", "qwen3", num_hidden_layers=2)
    rewrite(tmp_path / "model", lambda weights: weights | {"model.norm.weight": weights["model.norm.weight"] * nan})
    model = f"actor_rollout_ref.model.path={tmp_path / 'model'}"
    done = run([], model, command=lambda words: ["env", "--ignore-signal=QUIT", *words])
    check_it_ended(done, "Scheduler hit an exception", "NaNs into its model.norm.weight. No restart can cure that")
    assert done.log.count("has failed, and restarts") == 1
