"""Transformer Engine's own layers, which every user trains with. On the CPU they run no forward."""

import shutil

import pytest
import torch
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster
from harness.families import make_family
from harness.processes import call_all
from harness.stand_ins import differences
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.stack

REAL = "real_te.Megatron"
LAYOUTS = {
    "deepseek-v3": (4, {"tp": 2, "pp": 2, "ep": 2}, Serve(tp=2)),
    "moonlight": (2, {"tp": 2, "ep": 2}, Serve(tp=2, ep=2)),
    "qwen3-moe": (2, {"tp": 2, "etp": 2}, Serve(tp=2)),
}
FP8 = {
    "transformer": {"fp8": "e4m3", "fp8_recipe": "blockwise", "fp8_param": True},
    "extra": {"override_ddp_config": {"fp8_param_gather": True}},
}
either_place = pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])


@either_place
@pytest.mark.parametrize("architecture", LAYOUTS)
def test_both_paths_are_exact(checkpoints, architecture, offload):
    size, parallel, serve = LAYOUTS[architecture]
    with cluster(checkpoints(architecture), size, Train(**parallel, offload=offload, kind=REAL), serve) as ranks:
        for layers in call_all(ranks.trainers, "layers_from", "transformer_engine.pytorch"):
            assert layers >= {"Linear", "LayerNormLinear", "GroupedLinear", "RMSNorm", "DotProductAttention"}
        ranks.check_both_paths()


@pytest.mark.parametrize(
    ("family", "size", "train"),
    [
        ("deepseek_v3", 1, Train()),
        ("deepseek_v3", 2, Train(tp=2, ep=2)),
        ("qwen3_moe", 2, Train(tp=2, etp=2, transformer={"moe_grouped_gemm": False})),
        ("gpt_oss", 1, Train()),
        ("gpt_oss", 2, Train(tp=2, ep=2)),
    ],
    ids=["one rank", "mla", "experts one by one", "biases and sinks on one rank", "biases and sinks"],
)
def test_the_stand_ins_have_the_real_layers_parameters(tmp_path, family, size, train):
    found = differences(make_family(tmp_path, family, 0), size, train)
    assert not found, "\n".join(found)


def exact_in_fp8(folders, scratch):
    """Copies whose matrices survive being quantized, so that the checkpoint is still the oracle."""
    copies = [shutil.copytree(folder, scratch / folder.name) for folder in folders]
    for copy in copies:
        weights = load_file(copy / "model.safetensors")
        for tensor in weights.values():
            if tensor.dim() == 2:
                tensor.copy_(tensor.to(torch.float8_e4m3fn))
        save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copies


@either_place
def test_fp8_parameters_are_exact_by_stream(checkpoints, tmp_path, offload):
    """The vocabulary is padded, which only our export undoes."""
    folders = exact_in_fp8(checkpoints("qwen3", vocab_size=501), tmp_path)
    train = Train(tp=2, etp=2, offload=offload, kind=REAL, **FP8)
    train.transformer = {**train.transformer, "should_pad_vocab": True}
    with cluster(folders, 2, train, Serve(tp=2)) as ranks:
        assert "Float8BlockwiseQTensor" in ranks.trainers[0].call("parameter_classes")
        ranks.connect(bucket_mb=SMALL_BUCKET_MB)
        assert [report.path for report in ranks.sync_a_b_a()] == ["stream"] * 3
        (warning,) = ranks.trainers[0].call("warnings")
    assert "linear_proj.weight is a Float8BlockwiseQTensor" in warning


def test_a_stage_with_only_plain_parameters_streams_with_the_others(checkpoints, tmp_path):
    train = Train(pp=2, offload=True, kind=REAL, **FP8)
    wide = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 2, "num_layers_at_end_in_bf16": 0}
    train.transformer = {**train.transformer, **wide}
    with cluster(exact_in_fp8(checkpoints("qwen3"), tmp_path), 2, train, Serve(tp=2)) as ranks:
        assert call_all(ranks.trainers, "parameter_classes") == [{"Parameter"}, {"Parameter", "Float8BlockwiseQTensor"}]
        ranks.connect()
        assert [report.path for report in ranks.sync_a_b_a()] == ["stream"] * 3
        (warning,) = ranks.trainers[0].call("warnings")
    assert "Float8BlockwiseQTensor" in warning
