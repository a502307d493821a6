"""verl 0.5.0's real worker and SGLang's real engine, in separate processes, held to the oracle.

The oracle: sleep destroys the engine's memory, and we sync weights A, then B, then A. After each sync every
tensor equals, bit for bit, that of a fresh model loaded in one `load_weights` call, and has not moved.
"""

import json
import re
import shutil
from importlib import metadata
from statistics import median

import pytest
from harness.processes import RemoteError

from verl05.cluster import cluster
from verl05.jobs import ACTOR, FAST, MEGATRON, OURS, ROLLOUT, SGLANG, tiny_job

pytestmark = pytest.mark.stack

OLDEST = metadata.version("sglang") == "0.4.6.post5"
DROP, SMALL_BUCKETS = f"{OURS}.sleep=drop", f"{OURS}.bucket_mb={1 / 32}"  # the budget would keep so small a model
MBRIDGE = f"{MEGATRON}.use_mbridge=True"
DIRECT, STREAM = [(2, 1), (2, 0), (2, 0)], [(1, 1), (1, 1), (1, 0)]
FUSABLE = {"n_routed_experts": 256, "moe_intermediate_size": 8, "num_hidden_layers": 2}


def test_deepseek_v3_with_experts_that_would_be_fused(checkpoints):
    job = [*FAST, *tiny_job(ep=2, engine=2, offload=True), DROP, SMALL_BUCKETS]
    with cluster(checkpoints("deepseek-v3", **FUSABLE), job, 2) as ranks:
        classes = ["FastMegatronSGLangShardingManager", "MegatronSGLangShardingManager"]
        assert ranks.all("classes") == [(classes, "sglang_fast")] * 2
        assert ranks.sync_a_b_a() == DIRECT
        assert [rank["saved"] < 1024 for rank in ranks.engines] == [True] * 2

        (stayed, requests), (other_stayed, _) = ranks.all("enter_watching")
        wake, update = "ResumeMemoryOccupationReqInput", ("UpdateWeightsFromTensorReqInput", None)
        assert requests == ([(wake, None), update] if OLDEST else [(wake, ["weights"]), update, (wake, ["kv_cache"])])
        assert stayed and other_stayed

        engines, _ = ranks.all("update_with_grad", ranks.folders[1])  # the trainer holds A
        assert [(rank["wrong"], rank["fused"], rank["progress_bars"]) for rank in engines] == [([], 0, [])] * 2


def test_moonlight_generates_from_each_syncs_weights(checkpoints):
    job = [*FAST, *tiny_job(), DROP, f"{ROLLOUT}.gpu_memory_utilization=auto"]
    with cluster(checkpoints("moonlight"), job) as ranks:
        assert ranks.sync_a_b_a() == DIRECT
        answers = []
        for folder in (*ranks.folders, ranks.folders[0]):
            ranks.all("train", folder)
            ((tokens, logprobs, timing),) = ranks.all("generate", [7, 8, 9, 10])  # a stale prefix would be a hit
            answers.append((tokens, logprobs))
            assert timing["reshard"] > 0 < timing["sglang_fast/bytes"]
        assert answers[0] == answers[2] != answers[1]

        (engine,), (said,) = ranks.engines, ranks.all("messages")
        assert f"gpu_memory_utilization: {engine['fraction']:g} of" in said
        assert f"tokens x {engine['cache'] // (engine['tokens'] + 1)} bytes" in said
        assert f"{engine['weights'] / 2**30:.3f} engine weights" in said

        ranks.workers[0].call("pretend_free_memory", -(1 << 30))
        with pytest.raises(RemoteError, match=r"SyncError: rank 0: the engine's weights .*cannot wake"):
            ranks.all("enter", None)


def test_an_export_that_does_arithmetic_is_streamed_and_says_why(checkpoints):
    """The buckets are so small that they part `q_a_proj` from `kv_a_proj_with_mqa`."""
    job = [*FAST, *tiny_job(), DROP, SMALL_BUCKETS]
    with cluster(checkpoints("deepseek-v3"), job, kind="WorkerThatDoesArithmetic") as ranks:
        assert ranks.sync_a_b_a() == STREAM
        assert re.search(r"falling back from direct to stream \(.*aten\.mul", ranks.all("messages")[0])


@pytest.mark.parametrize("experts", [8, pytest.param(64, marks=pytest.mark.long)])
def test_beside_the_stock_manager(checkpoints, experts):
    """With -s it prints the figures of docs/verl-0.5.md. Stock can build Moonlight only through mbridge."""
    folders, seconds = checkpoints("moonlight", n_routed_experts=experts), {}
    stock = [*FAST, f"{ROLLOUT}.name=sglang"]
    for name, job in {"stock": stock, "stream": [*FAST, DROP, f"{OURS}.path=stream"], "direct": [*FAST, DROP]}.items():
        with cluster(folders, [*job, *tiny_job(), MBRIDGE]) as ranks:
            if name == "stock":
                assert ranks.all("classes") == [(["MegatronSGLangShardingManager", "BaseShardingManager"], "sglang")]
            else:
                assert ranks.sync_a_b_a() == (DIRECT if name == "direct" else STREAM)
            seconds[name] = median(ranks.all("enter", None)[0][1]["reshard"] for _ in range(3))
            assert (name == "stock") == (ranks.all("messages") == [""])
    print(
        f"\nreshard on SGLang {metadata.version('sglang')}, {experts} experts:",
        *(f"{name} {s:.3f} s" for name, s in seconds.items()),
    )
    assert seconds["direct"] < seconds["stock"]  # on a busy CPU, `stream` is too near stock to judge


@pytest.mark.long
def test_stock_would_fuse_that_deepseek_v3(checkpoints):
    job = [*FAST, f"{ROLLOUT}.name=sglang", *tiny_job(), MBRIDGE]
    with cluster(checkpoints("deepseek-v3", **FUSABLE), job) as ranks:
        assert ranks.all("inspect", None)[0][0]["fused"] == 1


@pytest.mark.long
@pytest.mark.skipif(OLDEST, reason="there it is refused")
def test_fusion_is_exact_when_it_is_asked_for(checkpoints):
    job = [*FAST, *tiny_job(), DROP, f"{SGLANG}.disable_shared_experts_fusion=False"]
    with cluster(checkpoints("deepseek-v3", **FUSABLE), job) as ranks:
        assert ranks.sync_a_b_a() == DIRECT and ranks.engines[0]["fused"] == 1


STAGES = f"+{MEGATRON}.override_transformer_config.num_layers_in_last_pipeline_stage=2"
VIRTUAL = f"{MEGATRON}.virtual_pipeline_model_parallel_size=2"
FROZEN = "actor_rollout_ref.model.override_config.moe_config.freeze_moe_router=True"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
LAYOUTS = {
    "tp2 pp2 ep2 to two tp2": ("deepseek-v3", {}, 4, tiny_job(tp=2, pp=2, ep=2, engine=2, offload=True)),
    "tp2 ep2 etp2 to tp4": ("moonlight", {}, 4, tiny_job(tp=2, ep=2, etp=2, engine=4)),
    "stages of 3 and 2": ("deepseek-v3", {"num_hidden_layers": 5}, 2, [*tiny_job(pp=2, engine=2), STAGES]),
    "virtual stages": ("moonlight", {"num_hidden_layers": 8}, 2, [*tiny_job(pp=2, offload=True), VIRTUAL]),
    "engine ep2": (
        "moonlight",
        {},
        2,
        [*tiny_job(ep=2, engine=2), f"{SGLANG}.enable_ep_moe=True", f"{ROLLOUT}.load_format=auto"],
    ),
    "mbridge": ("deepseek-v3", {}, 4, [*tiny_job(tp=2, pp=2, ep=2, engine=2, offload=True), MBRIDGE]),
    "qwen3 tied": ("qwen3", {"tie_word_embeddings": True}, 2, tiny_job(tp=2, etp=2, engine=2)),
    "yarn, frozen router": (
        "deepseek-v3",
        {"rope_scaling": YARN},
        1,
        [*tiny_job(offload=True), FROZEN],
    ),
    "qwen3-moe": ("qwen3-moe", {}, 2, tiny_job(tp=2, ep=2, engine=2)),
}


@pytest.mark.long
@pytest.mark.parametrize("case", LAYOUTS)
def test_layouts(checkpoints, case):
    architecture, changes, size, job = LAYOUTS[case]
    with cluster(checkpoints(architecture, **changes), [*FAST, *job, DROP, SMALL_BUCKETS], size) as ranks:
        assert ranks.sync_a_b_a() == DIRECT  # the proof holds `stream` to the same bits
        assert "not tuned" not in ranks.all("messages")[0]


@pytest.mark.long
@pytest.mark.parametrize(
    "setting", [f"{OURS}.sleep=keep", f"{OURS}.sleep=backup", f"{ROLLOUT}.free_cache_engine=False"]
)
def test_sleep_that_does_not_drop_the_weights(checkpoints, setting):
    with cluster(checkpoints("moonlight"), [*FAST, *tiny_job(), setting]) as ranks:
        assert ranks.sync_a_b_a() == DIRECT
        assert ranks.all("wake_without_sync", ranks.folders[0])[0][0]["wrong"] == []


@pytest.mark.long
def test_the_budget_counts_the_reference_and_the_critic(checkpoints):
    others = [
        *("algorithm.adv_estimator=gae", "critic.model.path=./model", "critic.load_weight=False"),
        *("critic.ppo_micro_batch_size_per_gpu=1", "critic.optim.total_training_steps=10"),
        *(f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.load_weight=False"),
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1",
    ]
    sizes = []
    for job in ([], others):
        with cluster(checkpoints("moonlight"), [*FAST, *tiny_job(), *job]) as ranks:
            assert ranks.sync_a_b_a() == DIRECT
            sizes.append(float(re.search(r"([\d.]+) trainer tensors", ranks.all("messages")[0])[1]))
    assert sizes[1] / sizes[0] == pytest.approx((18 + 18 + 2) / 18, rel=0.1)  # bytes for each parameter


def test_a_job_that_cannot_fit_stops_before_sglang_starts(checkpoints):
    job = [*FAST, *tiny_job()]
    with (
        pytest.raises(RemoteError, match="ConfigError: This job cannot fit its GPUs"),
        cluster(checkpoints("moonlight"), job, kind="WorkerOnAFullCard"),
    ):
        pass


@pytest.mark.long
def test_a_model_that_sglang_would_quantize_is_refused(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("qwen3")[0], tmp_path / "fp8")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**fields, "quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(RemoteError, match="Give the model in bf16"), cluster([folder], [*FAST, *tiny_job()]):
        pass


@pytest.mark.long
def test_an_overlapped_parameter_gather_leaves_no_shard_a_step_old(checkpoints):
    """Through verl's own converter, since with mbridge verl 0.5 ignores these settings."""
    overlap = [f"+{MEGATRON}.override_ddp_config.overlap_{what}=True" for what in ("grad_reduce", "param_gather")]
    fusions = ("moe_shared_expert_overlap", "moe_permute_fusion")
    unfused = [f"+{MEGATRON}.override_transformer_config.{name}=False" for name in fusions]
    step = [f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.ppo_micro_batch_size_per_gpu=2", f"{ACTOR}.optim.lr=1e-2"]
    with cluster(checkpoints("moonlight"), [*FAST, *tiny_job(offload=True), *overlap, *unfused, *step], 2) as ranks:
        for _ in range(2):
            (before, after), (_, others_after) = ranks.all("update_actor")
            assert before != after == others_after
