"""Features that verl offers only to a rollout whose name is "sglang"."""

import pytest
from harness.jobs import ACTOR, GRPO, OURS, ROLLOUT
from harness.processes import started

pytestmark = pytest.mark.stack

JOB = [*GRPO, f"{ACTOR}.use_dynamic_bsz=True", f"{ROLLOUT}.gpu_memory_utilization=auto"]
REWARD, TEACHER = "reward.reward_model.rollout", "distillation.teacher_models.teacher_model.inference"
REWARD_MODEL = ["reward.reward_model.enable=True", f"{REWARD}.name=sglang_fast"]
DISTILLING = [
    *("distillation.enabled=True", "distillation.nnodes=1"),
    "distillation.teacher_models.teacher_model.model_path=teacher",
]
TOP_K = "distillation.distillation_loss.loss_mode=forward_kl_topk"
DELTA = f"{ROLLOUT}.checkpoint_engine.backend=delta_sharded"
OTHER_TRAINERS = [
    "verl.experimental.fully_async_policy.fully_async_main",
    "verl.experimental.one_step_off_policy.main_ppo",
]


@pytest.fixture(scope="module")
def verl():
    with started("cpu", "harness.verl_config.VerlConfig") as remote:
        yield remote


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ([], ROLLOUT, ("FastReplica", "sglang_fast", "auto")),
        ([f"{ROLLOUT}.disaggregation.enabled=True"], ROLLOUT, ("FastPDReplica", "sglang_fast", "auto")),
        ([DELTA], ROLLOUT, ("FastReplica", "sglang_fast", "auto")),
        (REWARD_MODEL, REWARD, ("FastReplica", "sglang", 0.5)),
        ([*REWARD_MODEL, "reward.custom_reward_function.path=judge.py"], REWARD, ("FastReplica", "sglang_fast", 0.5)),
        (DISTILLING, TEACHER, ("FastReplica", "sglang_fast", 0.5)),
        ([*DISTILLING, TOP_K], TEACHER, ("FastReplica", "sglang", 0.5)),
        (
            [*DISTILLING, TOP_K, f"{ROLLOUT}.name=sglang", f"{TEACHER}.name=sglang_fast"],
            TEACHER,
            ("SGLangReplica", "sglang", 0.5),
        ),
    ],
    ids=[
        *("plain", "disaggregated", "delta", "discriminative reward", "generative reward", "teacher", "top-k teacher"),
        "top-k teacher alone",
    ],
)
def test_only_the_engines_that_need_verls_name_get_it(verl, overrides, key, expected):
    assert verl.call("engines", [*JOB, *overrides], key) == expected


@pytest.mark.parametrize("module", ["verl.trainer.main_ppo", *OTHER_TRAINERS])
def test_each_trainer_checks_once_before_ray_starts(verl, module):
    assert verl.call("up_to_ray", module, JOB) == ("sglang_fast", [])
    assert verl.call("up_to_ray", module, [*JOB, DELTA]) == ("sglang_fast", [])
    name, (warning,) = verl.call("up_to_ray", module, [*JOB, DELTA, f"{OURS}.path=stream"])
    assert name == "sglang_fast" and "whole weights go through nccl, because delta_sharded" in warning
    assert "Did you mean bucket_mb?" in verl.call("up_to_ray", module, [*JOB, f"{OURS}.bucket=1"])


def test_parameters_wait_for_a_sync_unless_a_reward_model_may_need_their_gpu(verl):
    assert verl.call("waits_for_syncs", [*JOB, DELTA]) is True
    assert verl.call("waits_for_syncs", [*JOB, DELTA, *REWARD_MODEL]) is False
    for apart in ([*REWARD_MODEL, "reward.reward_model.enable_resource_pool=True"], DISTILLING):
        assert verl.call("waits_for_syncs", [*JOB, DELTA, *apart]) is True


def test_a_job_that_only_generates_is_handed_over(verl):
    name, (warning,) = verl.call("up_to_ray", "verl.trainer.main_generation_server", JOB)
    assert name == "sglang" and "gpu_memory_utilization=0.5, because this job only generates" in warning


@pytest.mark.parametrize(("overrides", "kept"), [([], False), ([TOP_K], False), ([f"{TEACHER}.name=vllm"], True)])
def test_our_teachers_are_not_sent_vllms_argument(verl, overrides, kept):
    assert ("detokenize" in verl.call("teacher_request", [*JOB, *DISTILLING, *overrides])) == kept


def test_video_goes_to_the_engine_as_under_verls_name(verl):
    sent = [verl.call("video_sent", name) for name in ("sglang", "sglang_fast", "vllm")]
    assert sent == [["processed"], ["processed"], ["frames"]]
