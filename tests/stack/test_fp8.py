"""FP8 engines, and back ends that rearrange weights, under the oracle."""

from dataclasses import replace

import pytest
import torch
from harness import feature_models
from harness.cluster import Serve, Train, cluster
from harness.feature_models import DEEPSEEK, ODD_EXPERTS
from harness.processes import call_all

pytestmark = pytest.mark.stack

BUCKET_MB = 1 / 8
FP8 = Serve(kind="fp8_ranks.Fp8Engine", extra=feature_models.FP8_ENGINE)
NARROW_HEADS = (
    "qwen3-moe",
    {
        "num_hidden_layers": 2,
        "head_dim": 64,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 256,
    },
)
"""Megatron interleaves the heads, and a block is two of them."""
EIGHT_HEADS = (
    ODD_EXPERTS[0],
    ODD_EXPERTS[1] | {"num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 512},
)
"""Each of four engine ranks then holds whole blocks."""

long = pytest.mark.long
LAYOUTS = {
    "blocks across ranks, offloaded": (ODD_EXPERTS, 2, Train(tp=2, etp=2, offload=True), {"tp": 2, "ep": 2}, []),
    "interleaved heads": (NARROW_HEADS, 2, Train(ep=2), {"tp": 2}, []),
    "tp2 pp2 ep2 to two tp2": (DEEPSEEK, 4, Train(tp=2, pp=2, ep=2), {"tp": 2}, long),
    "blocks across ranks to tp4 ep4": (EIGHT_HEADS, 4, Train(tp=2, ep=2, etp=2), {"tp": 4, "ep": 4}, long),
    "fsdp2, offloaded": (NARROW_HEADS, 4, Train(kind="trainer_rank.Fsdp", offload=True), {"tp": 2}, long),
    "one rank": (DEEPSEEK, 1, Train(), {}, long),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [pytest.param(name, marks=case[-1]) for name, case in LAYOUTS.items()])
def test_both_paths_give_verls_codes_and_scales(checkpoints, layout, device):
    (architecture, changes), count, train, serve, _ = LAYOUTS[layout]
    folders = checkpoints(architecture, **changes)
    with cluster(folders, count, replace(train, quantizes=True), replace(FP8, **serve), device) as ranks:
        ranks.check_both_paths(BUCKET_MB)
        assert ranks.engines[0].call("count_in_fp8") > 20
        assert max(call_all(ranks.engines, "kept_bytes")) < 2**16


@long
def test_an_export_that_cannot_be_traced_is_quantized_as_the_checkpoint_would_be(checkpoints):
    train = Train(ep=2, quantizes=True, traced=False)
    with cluster(checkpoints(DEEPSEEK[0], **DEEPSEEK[1]), 2, train, replace(FP8, tp=2)) as ranks:
        ranks.connect(bucket_mb=BUCKET_MB)
        assert [report.path for report in ranks.sync_a_b_a()] == ["stream"] * 3


def test_experts_that_are_rearranged_for_blackwell_end_up_as_after_a_fresh_load(checkpoints):
    folders = checkpoints(DEEPSEEK[0], **DEEPSEEK[1])
    with cluster(folders, 2, Train(ep=2), Serve(2, kind="fp8_ranks.TrtllmEngine")) as ranks:
        assert len(ranks.engines[0].call("shape_of_experts")) == 4
        ranks.check_both_paths(BUCKET_MB)


@long
def test_matrices_that_are_packed_for_marlin_end_up_as_after_a_fresh_load(tmp_path):
    folders = feature_models.fp8_pair(tmp_path, dense=True)
    with cluster(folders, 1, Train(quantizes=True), replace(FP8, kind="fp8_ranks.MarlinEngine")) as ranks:
        assert ranks.engines[0].call("dtype_of_a_matrix") == torch.int32
        ranks.check_both_paths(BUCKET_MB)
