"""Whatever the loader and the export do, each sync from degenerate weights onwards equals a plain `load_weights`."""

from collections import Counter

import pytest
import torch
from harness.drawn_models import Case, get
from harness.toy import Pair

from verl_sglang_fast.errors import SyncError


def run(case, in_inference_mode=False):
    """Returns the path of the last sync. The twin gets the same changes as the engine, and plain loads."""
    source, engine, twin = case.trainer(), case.engine(), case.engine()
    with torch.inference_mode(in_inference_mode):
        return sync_four_times(case, source, engine, twin)


def sync_four_times(case, source, engine, twin):
    def load_plainly(model):
        model.load_weights([(name, tensor.contiguous().clone()) for name, tensor in case.export(source)])

    if case.starts_loaded:
        load_plainly(engine)
        load_plainly(twin)
    pair = Pair(source, engine, case.export, path=case.path)
    beside_the_weights = [get(engine, slot).data for slot in case.targets if slot.place in ("attribute", "dict")]
    for step in range(4):
        pair.sleep_and_wake(*beside_the_weights)
        path = pair.sync().path
        load_plainly(twin)
        for slot in case.targets:
            assert torch.equal(get(engine, slot), get(twin, slot)), f"{slot.name} at step {step} of\n{case}"
        assert torch.equal(engine.derived, twin.derived), f"derived at step {step} of\n{case}"

        for slot in case.sources:
            get(source, slot).data.normal_(std=2)
        side, change = case.draw_change()
        for model in {"trainer": [source], "engine": [engine, twin], "nothing": []}[side]:
            change(model)
    return path


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.long)], ids=["quick", "long"]
)
def test_later_syncs_are_exact(seeds):
    paths = Counter()
    for seed in seeds:
        torch.manual_seed(seed)
        try:
            paths[run(Case(seed))] += 1
        except SyncError as error:
            # The one documented refusal: a collecting loader that cannot be checked, behind an untraceable export.
            assert "cannot take one layer at a time" in str(error), f"seed {seed}"
            paths["refused"] += 1
    assert paths["refused"] < len(seeds) / 20, paths
    assert min(paths["direct"], paths["stream"]) > len(seeds) / 4, paths


def test_inference_mode_changes_no_path():
    """SGLANG_ENABLE_TORCH_INFERENCE_MODE puts the scheduler in it."""
    for seed in range(50):
        paths = []
        for in_inference_mode in (False, True):
            torch.manual_seed(seed)
            paths.append(run(Case(seed), in_inference_mode))
        assert paths[0] == paths[1], f"seed {seed}"
