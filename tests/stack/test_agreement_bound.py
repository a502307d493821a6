"""Where the default of `max_logprob_gap` lies between right and broken engines of published models."""

import pytest
from harness.processes import started
from huggingface_hub import snapshot_download

from verl_sglang_fast.options import Options

pytestmark = [pytest.mark.stack, pytest.mark.long]

BOUND = Options().max_logprob_gap


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_the_bound_is_twice_any_right_engines_gap_and_below_any_broken_ones(name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    faults = ["all weights are random", "one layer's attention is random", "queries and keys are swapped"]
    faults += ["the routers are random", "the experts are in another order"] * ("granite" in name)
    with started("cpu", "harness.faulty_engine.FaultyEngine", folder) as engine:
        right = {form: engine.call("gap", form) for form in ("bf16", "fp8")}
        broken = {fault: engine.call("gap", fault) for fault in faults}
    print(name, right, broken)
    assert 2 * max(right.values()) < BOUND < min(broken.values())
