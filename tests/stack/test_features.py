"""Draft models, merged LoRA and vision under the oracle, with real trainers and real model classes."""

import pytest
from harness import feature_models
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster
from harness.processes import call_all

pytestmark = [pytest.mark.stack, pytest.mark.long]


def test_an_mtp_layer_that_is_trained_reaches_the_draft_model(tmp_path):
    from verl.workers.config import MtpConfig

    folders = [feature_models.with_mtp(tmp_path / str(seed), seed) for seed in (0, 1)]
    train = Train(ep=2, model={"mtp": MtpConfig(enable=True, enable_train=True, enable_rollout=True)})
    with cluster(folders, 2, train, Serve(2, kind="feature_ranks.DraftingEngine")) as ranks:
        ranks.check_both_paths()


MEGATRON_LORA = {"lora": {"type": "lora", "rank": 8, "merge": True}}
FSDP_LORA = {"lora_rank": 8, "lora": {"merge": True}}
OUTSIDE_THE_EXPERTS = {**FSDP_LORA, "target_modules": ["o_proj"]}


@pytest.mark.parametrize(
    ("architecture", "train"),
    [
        ("qwen3", Train(tp=2, etp=2, kind="feature_ranks.MegatronLora", model=MEGATRON_LORA)),
        ("qwen3", Train(kind="feature_ranks.FsdpLora", model=FSDP_LORA)),
        ("qwen3-moe", Train(kind="feature_ranks.FsdpLora", model=OUTSIDE_THE_EXPERTS)),
        ("moonlight", Train(kind="feature_ranks.FsdpLora", model=OUTSIDE_THE_EXPERTS)),
    ],
    ids=["megatron", "fsdp2", "fsdp2 qwen3-moe", "fsdp2 moonlight"],
)
def test_merged_lora(checkpoints, tmp_path, architecture, train):
    with cluster(checkpoints(architecture), 2, train, Serve(2)) as ranks:
        ranks.connect(bucket_mb=SMALL_BUCKET_MB)
        for step in "AB":
            (folder := tmp_path / step).mkdir()
            changed = call_all(ranks.trainers, "train_adapters", folder)[0]
            assert changed and all("_proj" in name for name in changed)
            call_all(ranks.engines, "load_reference", folder)
            assert ranks.sync_expecting(folder).path == "stream"


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
def test_a_vision_language_model_with_a_frozen_tower(tmp_path, offload):
    folders = [feature_models.vision_language(tmp_path / str(seed), seed) for seed in (0, 1)]
    with cluster(folders, 2, Train(tp=2, etp=2, offload=offload, kind="feature_ranks.FrozenTower"), Serve(2)) as ranks:
        frozen = ranks.trainers[0].call("frozen")
        assert frozen and all("visual" in name for name in frozen)
        ranks.check_both_paths()
