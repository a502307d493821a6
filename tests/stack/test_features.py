"""Draft models and vision under the oracle, with real trainers and real model classes."""

import pytest
from harness import feature_models
from harness.cluster import Serve, Train, cluster

pytestmark = [pytest.mark.stack, pytest.mark.long]


def test_an_mtp_layer_that_is_trained_reaches_the_draft_model(tmp_path):
    from verl.workers.config import MtpConfig

    folders = [feature_models.with_mtp(tmp_path / str(seed), seed) for seed in (0, 1)]
    train = Train(ep=2, model={"mtp": MtpConfig(enable=True, enable_train=True, enable_rollout=True)})
    with cluster(folders, 2, train, Serve(2, kind="feature_ranks.DraftingEngine")) as ranks:
        ranks.check_both_paths()


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
def test_a_vision_language_model_with_a_frozen_tower(tmp_path, offload):
    folders = [feature_models.vision_language(tmp_path / str(seed), seed) for seed in (0, 1)]
    with cluster(folders, 2, Train(tp=2, etp=2, offload=offload, kind="feature_ranks.FrozenTower"), Serve(2)) as ranks:
        frozen = ranks.trainers[0].call("frozen")
        assert frozen and all("visual" in name for name in frozen)
        ranks.check_both_paths()
