"""An engine that has generated on dummy weights, and is then synced, computes what a fresh one does."""

from dataclasses import replace

import pytest
import torch
from harness.cluster import Serve, Train, cluster
from harness.families import FAMILIES, NOT_UNDER_FSDP, make_family, turned_over
from harness.feature_models import rewrite
from harness.processes import call_all, started

pytestmark = pytest.mark.stack

EAGER = {"override_config": {"attn_implementation": "eager"}}
IN_CI = {("glm4_moe", "Megatron"), ("mixtral", "Fsdp"), ("deepseek_v3", "Megatron")}
NEED_A_GPU = (
    *("ernie4_5_moe", "falcon_h1", "gemma2", "gemma4_text", "gpt_oss", "minimax_m2"),
    *("nemotron_h", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
)
ALSO_WITH_CUDA_GRAPHS = ("deepseek_v3", "glm4_moe", "qwen3_moe")
NO_PASS = ("glm4_moe_lite", "glm_moe_dsa", "mimo_v2_flash")
"""SGLang 0.5.12 raises in any pass of the first. The others need DeepGEMM and FlashAttention 3."""


def cases():
    for family in FAMILIES:
        for trainer in ("Megatron", "Fsdp"):
            if family in NO_PASS or (trainer == "Fsdp" and family in NOT_UNDER_FSDP):
                continue
            if (family, trainer) == ("gemma4_text", "Megatron"):  # refused, as test_breadth shows
                continue
            if family not in NEED_A_GPU:
                yield pytest.param(family, trainer, "cpu", marks=[] if (family, trainer) in IN_CI else pytest.mark.long)
            if family in (*NEED_A_GPU, *ALSO_WITH_CUDA_GRAPHS):
                yield pytest.param(family, trainer, "cuda", marks=[pytest.mark.gpu, pytest.mark.long])


@pytest.mark.parametrize(("family", "trainer", "device"), list(cases()))
def test_a_synced_engine_has_the_logits_of_one_that_loads_the_trainers_checkpoint(tmp_path, family, trainer, device):
    folders = [make_family(tmp_path / name, family, seed, wide=device == "cuda") for seed, name in enumerate("AB")]
    its_train, its_serve = FAMILIES[family].layouts
    train = Train(kind=f"computing_ranks.{trainer}", model=EAGER)
    if trainer == "Megatron":
        train = replace(train, extra=its_train.extra, transformer=its_train.transformer)
    with cluster(folders, 1, train, Serve(kind="computing_ranks.Engine", extra=its_serve.extra), device) as ranks:
        (engine,) = ranks.engines
        seen = [engine.call("logits")]
        ranks.connect()
        for folder in folders:
            call_all(ranks.trainers, "train", folder)
            call_all(ranks.trainers, "sync")
            seen.append(engine.call("logits"))
        (saved,) = call_all(ranks.trainers, "save", tmp_path / "saved")
    if (family, trainer) == ("qwen3_vl_moe", "Fsdp"):  # transformers 5 saves its experts in a form that SGLang lacks
        rewrite(saved, turned_over)
    with started(device, "harness.computing_ranks.Runner", device, saved, its_serve.extra) as fresh:
        expected = fresh.call("logits")
    dummy, first, second = map(torch.tensor, seen)
    assert not first.equal(dummy) and not second.equal(first)
    torch.testing.assert_close(second, torch.tensor(expected), rtol=0, atol=0)
