"""verl's real Megatron engine into SGLang's real models, in separate processes, held to the oracle.

The oracle: destroy the engine's memory, and sync weights A, then B, then A. After each sync every
tensor equals, bit for bit, that of a fresh engine loaded in one `load_weights` call.
"""

import shutil

import pytest
import torch
from harness.cluster import Serve, Train, cluster
from harness.processes import RemoteError, call_all
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.stack

SMALL_BUCKET_MB = 1 / 32  # smaller than the embedding, so there are many rounds and some chunked tensors

LAYOUTS = {
    "deepseek one rank": ("deepseek-v3", {}, 1, Train(), Serve()),
    "deepseek tp2 pp2 ep2 to two tp2": ("deepseek-v3", {}, 4, Train(tp=2, pp=2, ep=2, offload=True), Serve(tp=2)),
    "deepseek tp2 ep2 etp2 to tp4 ep2": ("deepseek-v3", {}, 4, Train(tp=2, ep=2, etp=2), Serve(tp=4, ep=2)),
    "moonlight tp2 ep4 to tp2 ep2": ("moonlight", {}, 4, Train(tp=2, ep=4), Serve(tp=2, ep=2)),
    "moonlight pp2 ep2 to tp4": ("moonlight", {}, 4, Train(pp=2, ep=2, offload=True), Serve(tp=4)),
    "qwen3 tp2 pp2 to tp4 with two kv heads": ("qwen3", {}, 4, Train(tp=2, pp=2, etp=2), Serve(tp=4)),
    "qwen3 tied pp2 to tp2": ("qwen3", {"tie_word_embeddings": True}, 2, Train(pp=2), Serve(tp=2)),
    "qwen3 500 tokens to a padded engine": ("qwen3", {"vocab_size": 500}, 2, Train(tp=2, etp=2), Serve(tp=2)),
    "qwen3-moe tp2 etp2 to tp2 ep2": ("qwen3-moe", {}, 2, Train(tp=2, etp=2), Serve(tp=2, ep=2)),
    "qwen3-moe tp2 ep2 to two tp1": ("qwen3-moe", {}, 2, Train(tp=2, ep=2), Serve()),
    "qwen3-moe ep4 to tp4": ("qwen3-moe", {}, 4, Train(ep=4), Serve(tp=4)),
}


def check_both_paths(ranks):
    ranks.connect(path="direct", bucket_mb=SMALL_BUCKET_MB)
    direct = ranks.sync_a_b_a()
    assert [(report.path, report.proved) for report in direct] == [("direct", True), *[("direct", False)] * 2]
    assert max(call_all(ranks.trainers, "ring_bytes")) <= 2 * SMALL_BUCKET_MB * 2**20

    ranks.connect(path="stream", bucket_mb=SMALL_BUCKET_MB)
    stream = ranks.sync_a_b_a()
    assert [report.path for report in stream] == ["stream"] * 3
    assert call_all(ranks.trainers, "warnings") == [[]] * len(ranks.trainers)
    if ranks.engine_size > 1:
        assert direct[-1].nbytes < 0.7 * stream[-1].nbytes  # shards, not whole tensors


@pytest.mark.parametrize("case", LAYOUTS)
def test_both_paths_are_exact(checkpoints, case):
    architecture, changes, *layout = LAYOUTS[case]
    with cluster(checkpoints(architecture, **changes), *layout) as ranks:
        check_both_paths(ranks)


@pytest.mark.parametrize("fused", [False, True])
def test_shared_expert_fusion_is_off_by_default_and_exact_when_on(checkpoints, fused):
    folders = checkpoints("deepseek-v3", n_routed_experts=256, moe_intermediate_size=8, num_hidden_layers=2)
    serve = Serve(tp=2, extra={"enforce_shared_experts_fusion": True} if fused else {})
    with cluster(folders, 2, Train(ep=2), serve) as ranks:
        assert call_all(ranks.engines, "fused_shared_experts") == [int(fused)] * 2
        check_both_paths(ranks)


def test_learning_leaves_the_trainer_offloaded_and_sleep_saves_no_weights(checkpoints):
    with cluster(checkpoints("moonlight"), 1, Train(offload=True), Serve()) as ranks:
        ranks.connect()
        assert ranks.trainers[0].call("is_offloaded")
        assert ranks.engines[0].call("kept_bytes") < 1024
        assert ranks.sync(ranks.folders[1]).path == "direct"


def test_router_bias_that_turns_fp32_is_planned_again_and_not_rounded(checkpoints, tmp_path):
    a, b = checkpoints("deepseek-v3")
    fine = shutil.copytree(b, tmp_path / "fine")
    weights = load_file(b / "model.safetensors")
    for name in weights:
        if name.endswith("e_score_correction_bias"):
            weights[name] = 7 + 0.001 * torch.arange(len(weights[name]))
    save_file(weights, fine / "model.safetensors")
    with cluster([a, fine], 2, Train(ep=2), Serve(tp=2)) as ranks:
        call_all(ranks.trainers, "cast_router_bias", torch.bfloat16)
        ranks.connect(path="direct")
        ranks.sync(a)
        call_all(ranks.trainers, "cast_router_bias", torch.float32)
        assert [ranks.sync(folder).proved for folder in (fine, a, fine)] == [True, False, False]


def test_a_late_receiver_does_not_have_its_slot_overwritten(checkpoints):
    with cluster(checkpoints("qwen3"), 2, Train(pp=2), Serve(tp=2)) as ranks:
        ranks.connect(path="direct", bucket_mb=1 / 16)
        ranks.sync(ranks.folders[0])
        ranks.engines[1].call("scatter_late", 0.2)
        assert not ranks.sync(ranks.folders[1]).proved


def test_a_failed_proof_on_one_rank_puts_all_on_stream_with_right_weights(checkpoints):
    with cluster(checkpoints("qwen3"), 2, Train(pp=2), Serve(tp=2)) as ranks:
        ranks.connect(bucket_mb=SMALL_BUCKET_MB)
        ranks.engines[1].call("skip_a_round")
        assert [report.path for report in ranks.sync_a_b_a()] == ["stream"] * 3
        (warning,) = ranks.trainers[0].call("warnings")
        assert "rank 1: the first-sync proof found a difference in model.embed_tokens.weight" in warning


def test_a_loader_error_on_one_rank_is_raised_on_all(checkpoints):
    with cluster(checkpoints("qwen3"), 2, Train(tp=2, etp=2), Serve(tp=2)) as ranks:
        ranks.connect(path="stream", bucket_mb=SMALL_BUCKET_MB)
        ranks.engines[1].call("break_loader")
        for trainer in ranks.trainers:
            trainer.start("sync")
        for trainer in ranks.trainers:
            with pytest.raises(RemoteError, match="SyncError: rank 1: the engine failed: KeyError: 'no such weight'"):
                trainer.result()


@pytest.mark.gpu
def test_gpu_engine_reads_a_resident_trainer_in_place(checkpoints):
    with cluster(checkpoints("deepseek-v3"), 1, Train(), Serve(), "cuda") as ranks:
        check_both_paths(ranks)
        ranks.connect(path="direct")
        ranks.sync_a_b_a()
        assert ranks.trainers[0].call("ring_bytes") == 0


@pytest.mark.gpu
def test_gpu_expandable_segments_go_through_the_ring(checkpoints):
    with cluster(checkpoints("moonlight"), 1, Train(offload=True, expandable=True), Serve(), "cuda") as ranks:
        ranks.connect(path="direct", bucket_mb=SMALL_BUCKET_MB)
        ranks.sync_a_b_a()
        assert ranks.trainers[0].call("ring_bytes") > 0


@pytest.mark.gpu
def test_gpu_four_nccl_ranks(checkpoints):
    with cluster(checkpoints("deepseek-v3"), 4, Train(tp=2, pp=2, ep=2), Serve(tp=4, ep=2), "cuda") as ranks:
        check_both_paths(ranks)
