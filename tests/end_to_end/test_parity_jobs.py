"""verl's features beside plain GRPO, each in a whole job under our name."""

import os
import re
from pathlib import Path

import pytest
from harness.jobs import ACTOR, MEGATRON, OURS, ROLLOUT, agent_loop, separate
from harness.other_trainer import check_our_checkpoint_engine, run_other_trainer
from harness.second_opinion import logprob_error, make_scorer, read_lines, score_error

from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import AGREEMENT, train
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS, sglang_arguments

pytestmark = pytest.mark.stack

STREAM, DIRECT = 1, 2
STEPS, SAMPLES = 3, 64
REWARD, TEACHER = "reward.reward_model.rollout", "distillation.teacher_models.teacher_model.inference"
DROP = f"{OURS}.sleep=drop"  # the budget would keep so small a model


@pytest.fixture(autouse=True)
def harness_in_every_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("WITNESSED", str(tmp_path / "witnessed"))


@pytest.fixture
def run(tmp_path):
    """Gives what verl logged at each step, and the log. `gpus` are Ray's tokens, of which the trainer takes one."""

    def run(*overrides, gpus=1):
        log = tmp_path / "log"
        steps = train([*job.overrides("sglang_fast", "cpu", STEPS), *job.own_ray(gpus), *overrides], "cpu", log)
        assert len(steps) == STEPS
        assert all(step["actor/grad_norm"] > 0 for step in steps)
        assert log.read_text().count("the engine's log-probabilities are within") == 1
        return steps, log.read_text()

    return run


def column(steps, name):
    return [step[name] for step in steps]


def small_engine(key):
    arguments = {**sglang_arguments("cpu"), "max_total_tokens": 4096}
    sizes = f"{key}.tensor_model_parallel_size=1", f"{key}.max_num_seqs=64"
    return *sizes, *(f"+{key}.engine_kwargs.sglang.{name}={value}" for name, value in arguments.items())


def reward_model(folder):
    """On the trainer's GPU, so that it sleeps between steps."""
    return (
        *("reward.reward_model.enable=True", f"reward.reward_model.model_path='{folder}'"),
        *(f"{REWARD}.name=sglang_fast", f"{REWARD}.prompt_length=64", f"{REWARD}.response_length=8"),
        *small_engine(REWARD),
    )


def teacher(loss):
    """It is the student as that starts, so the first loss is about 0 if it answers well."""
    return (
        *("distillation.enabled=True", "distillation.nnodes=1", "distillation.n_gpus_per_node=1"),
        *("distillation.teacher_models.teacher_model.model_path=./model", *small_engine(TEACHER)),
        f"distillation.distillation_loss.loss_mode={loss}",
    )


def witnessed(tmp_path):
    """For `check_samples`."""
    saving = "trainer.save_freq=1", f"trainer.default_local_dir='{tmp_path}'"
    return *agent_loop(tmp_path, "witnesses.WitnessedTurn"), *saving, f"{ACTOR}.checkpoint.save_contents=[model]"


def check_async(steps, tmp_path):
    """An asynchronous trainer learns from old samples, so after the first step its agreement says nothing."""
    assert steps[0][AGREEMENT] > 0.97
    assert max(column(steps, "training/off_policy/trajectory_staleness/max")) > 0
    return check_samples(tmp_path)


def check_samples(tmp_path):
    """The samples made after a step must fit its checkpoint, and no other. Gives the steps that have any."""
    samples, checked = read_lines(tmp_path / "witnessed"), []
    saved = {n: next(tmp_path.glob(f"global_step_{n}/**/*.safetensors")).parent for n in range(1, STEPS + 1)}
    for version in saved:
        if made := [sample for sample in samples if sample["version"] == version]:
            errors = {number: logprob_error(folder, made) for number, folder in saved.items()}
            print(f"{len(made)} samples of step {version}, against each checkpoint: {errors}")
            own = errors.pop(version)
            assert own < 0.1 and min(errors.values()) > 5 * own  # a model that has learnt the task moves little
            checked.append(version)
    assert checked
    return checked


def handed_over(log):
    return dict(re.findall(r"sglang_fast: (\S+) runs as verl's own sglang, .* because (.*)", log))


@pytest.mark.long
def test_ppo_with_a_critic_over_several_turns_and_an_engine_that_never_sleeps(run, tmp_path):
    steps, log = run(
        *("algorithm.adv_estimator=gae", "critic.model.path=./model", "critic.ppo_micro_batch_size_per_gpu=32"),
        *(f"++critic.megatron.override_transformer_config.{k}={v}" for k, v in MEGATRON_WITHOUT_FUSIONS.items()),
        *("critic.optim.lr=1e-3", "critic.megatron.param_offload=True", f"{OURS}.offload=auto"),
        *agent_loop(tmp_path, "conversation.Conversation"),
        *(f"{ROLLOUT}.multi_turn.enable=True", "data.max_response_length=12"),
        f"{ROLLOUT}.free_cache_engine=False",
    )
    assert re.search(r"auto keeps actor \(.*gradients\), critic \(.*gradients\).* on the GPU; we offload nothing", log)
    assert all(0 < step["sglang_fast/offload_s"] < step["sglang_fast/switch_s"] for step in steps)
    assert column(steps, "sglang_fast/path") == [DIRECT] * STEPS
    assert min(column(steps, AGREEMENT)) > 0.97
    assert min(column(steps, "critic/vf_loss")) > 0 < min(column(steps, "critic/grad_norm"))
    assert column(steps, "training/num_turns/min") == [6] * STEPS
    assert column(steps, "sglang_fast/wake_s") == [0] * STEPS
    assert "free_cache_engine is off" in log
    assert "Memory is neither tuned" not in log


@pytest.mark.long
def test_a_generative_reward_model_and_a_teacher_keep_their_weights(run, checkpoints, tmp_path):
    judge = checkpoints("qwen3")[0]
    steps, log = run(
        *(*reward_model(judge), *teacher("abs"), DROP),
        *("reward.reward_manager.source=importlib", "reward.reward_manager.name=Judge"),
        "reward.reward_manager.module.path=pkg://harness.witnesses",
        gpus=2,
    )
    assert column(steps, "sglang_fast/path") == [DIRECT] * STEPS
    assert min(column(steps, AGREEMENT)) > 0.97
    assert "runs as verl's own sglang" not in log and "Memory is neither tuned" not in log
    assert "no sync ever rewrites its weights" in log

    verdicts = read_lines(tmp_path / "witnessed")
    assert len(verdicts) == STEPS * SAMPLES
    for start in range(0, len(verdicts), SAMPLES):
        assert logprob_error(judge, verdicts[start : start + SAMPLES]) < 0.02
    first, *later = column(steps, "actor/distillation/loss")
    assert first < 0.05 and min(later) > 0.2


@pytest.mark.long
def test_colocate_async_with_a_discriminative_reward_model_and_a_top_k_teacher(run, tmp_path):
    make_scorer(scorer := tmp_path / "scorer")
    steps, log = run(
        *(*reward_model(scorer), *teacher("forward_kl_topk"), DROP),
        *("reward.custom_reward_function.path=null", f"trainer.rollout_data_dir='{tmp_path}'"),
        *("trainer.v1.trainer_mode=colocate_async", *witnessed(tmp_path), f"{MEGATRON}.param_offload=True"),
        gpus=2,
    )
    assert column(steps, "sglang_fast/path") == [DIRECT] * STEPS
    check_async(steps, tmp_path)
    assert handed_over(log) == {
        REWARD: "the reward model is discriminative",
        TEACHER: "the teacher gives top-k log-probabilities",
    }
    for number in range(1, STEPS + 1):
        assert score_error(scorer, read_lines(tmp_path / f"{number}.jsonl")) < 0.02
    first, *later = column(steps, "actor/distillation/overlap_ratio")
    assert first > 0.9 and max(later) < 0.8


@pytest.mark.long
def test_separate_async_with_an_engine_beside_the_trainer_too(run, tmp_path):
    """That engine sleeps until the validation at the end, which it shares with the other."""
    steps, log = run(
        *(*separate("nccl"), *witnessed(tmp_path), f"{OURS}.bucket_mb=0.125"),
        *(f"trainer.test_freq={STEPS}", f"{MEGATRON}.param_offload=True", DROP, f"{OURS}.verify_every=1"),
        gpus=2,
    )
    check_our_checkpoint_engine(steps, log, proved=1)
    apart_at_start, beside_at_start, *_, apart_at_end, beside_at_end = re.findall(r"same bits .*\(weights (\w+)\)", log)
    assert apart_at_start == beside_at_start != apart_at_end == beside_at_end
    *trained_on, validated = check_async(steps, tmp_path)
    assert trained_on and validated == STEPS


@pytest.mark.long
def test_separate_async_keeps_verls_nccl_engine_for_stream(run, tmp_path):
    steps, log = run(
        *(*separate("nccl"), *witnessed(tmp_path), f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=1"),
        f"{OURS}.bucket_mb=0.125",  # too small for `q_a_proj` and `kv_a_proj_with_mqa`, which SGLang joins
        *(f"{MEGATRON}.param_offload=True", f"{OURS}.path=stream"),
        gpus=2,
    )
    assert "keep the checkpoint engine nccl (as configured)" in log
    assert column(steps, "sglang_fast/path") == [STREAM] * STEPS
    assert min(column(steps, "sglang_fast/pause_s")) > 0
    check_async(steps, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("in_flight", ["restart", "continue"])
def test_the_fully_asynchronous_entry_point(tmp_path, in_flight):
    """It hands its replicas from one Ray actor to another."""
    steps, log = run_other_trainer(
        "fully_async_policy.fully_async_main",
        *(*job.overrides("sglang_fast", "cpu", STEPS), *job.own_ray(2), *witnessed(tmp_path)),
        *("data.train_batch_size=0", "rollout.n_gpus_per_node=1", f"rollout.total_rollout_steps={8 * STEPS}"),
        *("async_training.trigger_parameter_sync_step=1", "async_training.staleness_threshold=0.5"),
        "++ray_kwargs.ray_init.num_cpus=34",  # two of its actors ask for ten each
        f"{OURS}.in_flight={in_flight}",
        f"{ROLLOUT}.multi_turn.enable=True",  # or it would use its own agent loop
        log=tmp_path / "log",
    )
    check_our_checkpoint_engine(steps[-2:], log)
    assert "the engine's log-probabilities are within" in log  # in bypass mode, where verl compares nothing
    check_samples(tmp_path)


def test_separate_async_gets_our_checkpoint_engine_in_place_of_delta_sharded(run, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_LOGGING_LEVEL", "WARN")  # at INFO, verl's own note of `hybrid_engine=False` raises
    steps, log = run(*separate("delta_sharded"), "actor_rollout_ref.hybrid_engine=False", *witnessed(tmp_path), gpus=2)
    assert not handed_over(log)
    check_our_checkpoint_engine(steps, log)
    check_async(steps, tmp_path)


@pytest.mark.long
def test_separate_async_with_requests_that_continue(run, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_LOGGING_LEVEL", "WARN")
    steps, log = run(
        *(*separate("nccl"), "actor_rollout_ref.hybrid_engine=False", f"{OURS}.in_flight=continue"),
        *(*witnessed(tmp_path), *agent_loop(tmp_path, "witnesses.AcrossASync")),
        gpus=2,
    )
    check_our_checkpoint_engine(steps, log)
    check_samples(tmp_path)
    assert any(span["first"] < span["last"] for span in read_lines(tmp_path / "witnessed.spans"))


@pytest.mark.parametrize("decode_tp", [1, pytest.param(2, id="unlike sizes")])
@pytest.mark.long
def test_prefill_and_decode_on_engines_of_their_own_get_our_sync(run, monkeypatch, decode_tp):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "harness/without_rdma"), prepend=os.pathsep)
    split = f"{ROLLOUT}.disaggregation"
    steps, log = run(
        *(f"{split}.enabled=True", f"{split}.transfer_backend=mooncake", DROP),
        *(f"{split}.decode_tensor_model_parallel_size={decode_tp}", f"trainer.n_gpus_per_node={1 + decode_tp}"),
        *(f"{ROLLOUT}.gpu_memory_utilization=auto", "data.train_batch_size=24", f"{ACTOR}.ppo_mini_batch_size=24"),
        gpus=1 + decode_tp,
    )
    assert not handed_over(log) and column(steps, "sglang_fast/path") == [DIRECT] * STEPS
    assert "role=prefill" in log and "role=decode" in log
    assert min(column(steps, AGREEMENT)) > 0.97
