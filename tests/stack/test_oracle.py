"""verl's real Megatron engine into SGLang's real models, in separate processes, held to the oracle.

The oracle: destroy the engine's memory, and sync weights A, then B, then A. After each sync every
tensor equals, bit for bit, that of a fresh engine loaded in one `load_weights` call.
"""

import shutil
from dataclasses import replace

import pytest
import torch
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster
from harness.families import FAMILIES, make_family
from harness.network import hosts
from harness.processes import RemoteError, call_all
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.stack

VIRTUAL = {"virtual_pipeline_model_parallel_size": 2}
UNEVEN = {"num_layers_in_last_pipeline_stage": 2}
PADDED = {"should_pad_vocab": True}
MBRIDGE = {"vanilla_mbridge": True}
DP_ATTENTION = {"dp_size": 2, "enable_dp_attention": True}

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2}
LAYOUTS = {
    "moonlight one rank, offloaded": ("moonlight", {}, 1, Train(offload=True), Serve()),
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
    "virtual stages": ("moonlight", {"num_hidden_layers": 8}, 2, Train(pp=2, extra=VIRTUAL, offload=True), Serve(tp=2)),
    "stages of 3 and 2": ("deepseek-v3", {"num_hidden_layers": 5}, 2, Train(pp=2, transformer=UNEVEN), Serve(tp=2)),
    "context and data replicas": ("qwen3", {}, 4, Train(extra={"context_parallel_size": 2}), Serve(tp=2)),
    "tied at pp1": ("qwen3", {"tie_word_embeddings": True}, 2, Train(tp=2, etp=2), Serve(tp=2)),
    "padded trainer": ("moonlight", {"vocab_size": 1001}, 4, Train(tp=4, ep=4, transformer=PADDED), Serve(tp=2)),
    "dp attention": ("deepseek-v3", {}, 4, Train(pp=2, ep=2), Serve(tp=4, ep=4, extra=DP_ATTENTION)),
    "mbridge deepseek": ("deepseek-v3", {}, 4, Train(tp=2, pp=2, ep=2, offload=True, extra=MBRIDGE), Serve(tp=2)),
    "mbridge qwen3-moe": ("qwen3-moe", {}, 4, Train(tp=2, ep=2, etp=2, extra=MBRIDGE), Serve(tp=2, ep=2)),
    "fsdp2 qwen3, uneven shards": ("qwen3", {"vocab_size": 501}, 4, Train(kind="trainer_rank.Fsdp"), Serve(tp=2)),
    "fsdp2 qwen3-moe": (
        "qwen3-moe",
        {},
        4,
        Train(kind="trainer_rank.Fsdp", offload=True, extra={"fsdp_size": 2}),
        Serve(tp=4),
    ),
    "fsdp2 mixtral, whose experts transformers renames": (
        "qwen3",
        MIXTRAL,
        2,
        Train(kind="trainer_rank.Fsdp"),
        Serve(),
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_both_paths_are_exact(checkpoints, case):
    architecture, changes, *layout = LAYOUTS[case]
    with cluster(checkpoints(architecture, **changes), *layout) as ranks:
        share_of_stream = ranks.check_both_paths()
    assert share_of_stream < 0.7 or ranks.engine_size == 1  # shards, not whole tensors


@pytest.mark.parametrize("fused", [False, True])
def test_shared_expert_fusion_is_off_by_default_and_exact_when_on(checkpoints, fused):
    folders = checkpoints("deepseek-v3", n_routed_experts=256, moe_intermediate_size=8, num_hidden_layers=2)
    serve = Serve(tp=2, extra={"enforce_shared_experts_fusion": True} if fused else {})
    with cluster(folders, 2, Train(ep=2), serve) as ranks:
        assert call_all(ranks.engines, "fused_shared_experts") == [int(fused)] * 2
        ranks.check_both_paths()


@st.composite
def layouts(draw):
    ranks = draw(st.sampled_from([2, 4]))

    def divisor_of(number):
        return draw(st.sampled_from([d for d in (4, 2, 1) if number % d == 0]))

    pp = divisor_of(ranks)
    ep = divisor_of(ranks // pp)
    tp, etp = min(2, divisor_of(ranks // pp)), divisor_of(ranks // pp // ep)
    engine_tp = divisor_of(ranks)
    return ranks, Train(tp, pp, ep, etp, offload=draw(st.booleans())), Serve(engine_tp, divisor_of(engine_tp))


@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.long)])
def test_drawn_layouts_and_bucket_sizes(checkpoints, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.sampled_from(["deepseek-v3", "moonlight", "qwen3-moe"]), layouts(), st.integers(16, 2048))
    def check(architecture, layout, bucket_kb):
        with cluster(checkpoints(architecture), *layout) as ranks:
            ranks.check_both_paths(bucket_kb / 1024)

    check()


def test_an_engine_over_two_hosts(checkpoints):
    """A socket's name means nothing on the other host, so a rank that paired across hosts would fail."""
    with hosts(2) as (first, second):
        placed = [first, first, second, second]
        with cluster(checkpoints("moonlight"), 4, Train(pp=2, ep=2), Serve(tp=4), hosts=placed) as ranks:
            ranks.check_both_paths()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_colocated_replicas_forward_values_on_which_the_arithmetic_is_done(tmp_path, device):
    """Gemma's norms have post-ops, which a replica must do on its own share alone."""
    folders = [make_family(tmp_path / name, "gemma2", seed) for seed, name in enumerate("AB")]
    train, serve = FAMILIES["gemma2"].layouts
    with cluster(folders, 2, replace(train, pp=1), replace(serve, tp=1), device) as ranks:
        call_all(ranks.trainers, "forward_as_in_a_large_job")
        ranks.connect(path="direct", bucket_mb=SMALL_BUCKET_MB)
        assert call_all(ranks.trainers, "forwards") == [True] * 2
        ranks.sync_a_b_a()


def test_sleep_saves_no_weights(checkpoints):
    with cluster(checkpoints("moonlight"), 1, Train(), Serve()) as ranks:
        ranks.connect()
        assert ranks.engines[0].call("kept_bytes") < 1024


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("engine_size", [1, 2], ids=["whole tensors", "slices"])
def test_offloaded_parameters_are_read_once_and_never_reloaded_or_copied_back(checkpoints, device, engine_size):
    """Two ranks want each tensor or a slice of it, so a sender that read it for each would read it twice."""
    with cluster(checkpoints("deepseek-v3"), 2, Train(pp=2, offload=True), Serve(engine_size), device) as ranks:
        ranks.connect(path="direct", bucket_mb=1 / 4)
        proving = call_all(ranks.trainers, "watched_sync")
        steady = call_all(ranks.trainers, "watched_sync")
        for seen in proving + steady:
            assert seen["stayed freed"] and not seen["copied back"]
            assert seen["held"] <= seen["read by the kernel"] + seen["read by the copy engine"] < 1.01 * seen["held"]
            assert seen["read by the copy engine"] > 0.9 * seen["held"]
        ranks.sync_a_b_a()


def test_the_host_copy_is_current_after_a_checkpoint_is_loaded(checkpoints, tmp_path):
    with cluster(checkpoints("moonlight"), 2, Train(ep=2, offload=True), Serve(tp=2)) as ranks:
        a, b = ranks.folders
        ranks.connect(path="direct")
        ranks.sync(b)
        call_all(ranks.trainers, "checkpoint", "save", tmp_path / "step")
        ranks.sync(a)
        call_all(ranks.trainers, "checkpoint", "load", tmp_path / "step")
        assert not ranks.sync_expecting(b).proved


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.long
def test_python_work_does_not_grow_with_tensors(checkpoints, offload):
    calls = []
    for experts in (8, 256):  # the same bytes
        folders = checkpoints(
            "moonlight", n_routed_experts=experts, moe_intermediate_size=2048 // experts, num_hidden_layers=2
        )
        with cluster(folders, 2, Train(ep=2, offload=offload), Serve(tp=2)) as ranks:
            ranks.connect(path="direct")
            ranks.sync_a_b_a()
            calls.append(call_all(ranks.trainers, "python_calls_in_a_sync")[0])
    assert calls[1] < calls[0] + 50


def test_router_bias_that_turns_fp32_is_traced_again_and_not_rounded(checkpoints, tmp_path):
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
        assert "rank 1: the proof found a difference in model.embed_tokens.weight" in warning


def test_an_expert_that_trains_and_that_the_export_lacks_stops_the_job(checkpoints):
    with cluster(checkpoints("qwen3-moe"), 2, Train(ep=2), Serve(tp=2, ep=2)) as ranks:
        call_all(ranks.trainers, "leave_out_of_the_export", "layers.1.mlp.experts.7.down_proj")
        with pytest.raises(RemoteError, match=r"engine's part of model.layers.1.mlp.experts.w2_weight.*linear_fc2"):
            ranks.connect()


def test_what_the_trainer_lacks_comes_from_the_files(checkpoints):
    """Megatron builds Qwen3 without these biases."""
    folder = checkpoints("qwen3", attention_bias=True)[0]
    with cluster([folder], 2, Train(tp=2), Serve(tp=2)) as ranks:
        ranks.connect()
        assert [ranks.sync_expecting(folder).path for _ in range(2)] == ["direct"] * 2
