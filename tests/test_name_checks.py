"""Features that verl offers only to a rollout whose name is "sglang"."""

import pytest
from harness.jobs import ACTOR, GRPO, ROLLOUT
from harness.processes import Remote

pytestmark = pytest.mark.stack

JOB = [*GRPO, f"{ACTOR}.use_dynamic_bsz=True", f"{ROLLOUT}.gpu_memory_utilization=auto"]
REWARD, TEACHER = "reward.reward_model.rollout", "distillation.teacher_models.teacher_model.inference"
REWARD_MODEL = ["reward.reward_model.enable=True", f"{REWARD}.name=sglang_fast"]
DISTILLING = [
    *("distillation.enabled=True", "distillation.nnodes=1"),
    "distillation.teacher_models.teacher_model.model_path=teacher",
]


@pytest.fixture(scope="module")
def verl():
    remote = Remote("cpu", "harness.verl_config.VerlConfig")
    try:
        remote.result()
        yield remote
    finally:
        remote.stop()


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ([], ROLLOUT, ("FastReplica", "sglang_fast", "auto")),
        ([f"{ROLLOUT}.disaggregation.enabled=True"], ROLLOUT, ("SGLangPDReplica", "sglang", 0.5)),
        ([f"{ROLLOUT}.checkpoint_engine.backend=delta_sharded"], ROLLOUT, ("SGLangReplica", "sglang", 0.5)),
        (REWARD_MODEL, REWARD, ("FastReplica", "sglang", 0.5)),
        ([*REWARD_MODEL, "reward.custom_reward_function.path=judge.py"], REWARD, ("FastReplica", "sglang_fast", 0.5)),
        (DISTILLING, TEACHER, ("FastReplica", "sglang_fast", 0.5)),
        (
            [*DISTILLING, "distillation.distillation_loss.loss_mode=forward_kl_topk"],
            TEACHER,
            ("FastReplica", "sglang", 0.5),
        ),
    ],
    ids=["plain", "disaggregated", "delta", "discriminative reward", "generative reward", "teacher", "top-k teacher"],
)
def test_only_the_engines_that_need_verls_name_get_it(verl, overrides, key, expected):
    assert verl.call("engines", [*JOB, *overrides], key) == expected


def test_video_goes_to_the_engine_as_under_verls_name(verl):
    sent = [verl.call("video_sent", name) for name in ("sglang", "sglang_fast", "vllm")]
    assert sent == [["processed"], ["processed"], ["frames"]]
