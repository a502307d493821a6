"""FP8, draft models, merged LoRA and vision under the oracle, with real trainers and real model classes."""

import pytest
from harness import feature_models
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster
from harness.processes import RemoteError, call_all

pytestmark = [pytest.mark.stack, pytest.mark.long]


def fp8_cluster(folder):
    train = Train(ep=2, kind="feature_ranks.Fp8Trainer")
    serve = Serve(2, kind="feature_ranks.Fp8Engine", extra=feature_models.FP8_ENGINE)
    return cluster(feature_models.fp8_pair(folder), 2, train, serve)


def test_fp8_weights_arrive_with_their_scales(tmp_path):
    with fp8_cluster(tmp_path) as ranks:
        ranks.connect(bucket_mb=SMALL_BUCKET_MB)
        assert [report.path for report in ranks.sync_a_b_a()] == ["stream"] * 3
        assert max(call_all(ranks.engines, "kept_bytes")) < 2**16
        assert len(ranks.trainers[0].call("warnings")) == 1  # that it streams


@pytest.mark.parametrize(
    ("part", "error"), [("_a_proj", "the engine holds .*kv_a_proj_with_mqa.* in FP8"), ("_b_proj", "Downcasting")]
)
def test_verls_choice_of_fp8_tensors_would_be_refused(tmp_path, part, error):
    """SGLang checks the dtype only in column-parallel layers, and casts silently in the others."""
    with fp8_cluster(tmp_path) as ranks:
        call_all(ranks.trainers, "choose_as_verl_does", part)
        ranks.connect()
        with pytest.raises(RemoteError, match=error):
            call_all(ranks.trainers, "sync")
        assert ranks.engines[0].call("refuses_to_run")


def test_an_mtp_layer_that_is_trained_reaches_the_draft_model(tmp_path):
    from verl.workers.config import MtpConfig

    folders = [feature_models.with_mtp(tmp_path / str(seed), seed) for seed in (0, 1)]
    train = Train(ep=2, model={"mtp": MtpConfig(enable=True, enable_train=True, enable_rollout=True)})
    with cluster(folders, 2, train, Serve(2, kind="feature_ranks.DraftingEngine")) as ranks:
        ranks.check_both_paths()


@pytest.mark.parametrize(
    "train",
    [
        Train(
            tp=2, etp=2, kind="feature_ranks.MegatronLora", model={"lora": {"type": "lora", "rank": 8, "merge": True}}
        ),
        Train(kind="feature_ranks.FsdpLora", model={"lora_rank": 8, "lora": {"merge": True}}),
    ],
    ids=["megatron", "fsdp2"],
)
def test_merged_lora(checkpoints, tmp_path, train):
    with cluster(checkpoints("qwen3"), 2, train, Serve(2)) as ranks:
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
