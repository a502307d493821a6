"""A LoRA adapter on its way to a real SGLang server."""

import pytest
from harness.processes import RemoteError, started

from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS

pytestmark = pytest.mark.stack

SERVED = "q_proj k_proj v_proj o_proj down_proj"


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    device, folder = default_device(), checkpoints("qwen3", num_hidden_layers=2)[0]
    arguments = tmp_path_factory.mktemp("server"), {"lora_target_modules": SERVED.split()}
    with started(device, "harness.adapter_server.AdapterServer", device, folder, *arguments) as remote:
        yield remote


def test_each_adapter_computes_as_after_sglangs_own_request(server):
    found = []
    for how, seed in [("send", 0), ("send", 1), ("send_by_handles", 0), ("send_by_handles", 1), ("send", 0)]:
        server.call("give", how, seed, SERVED)
        found.append(server.call("logprobs"))
    assert found[0] == found[2] == found[4] != found[1] == found[3]


@pytest.mark.parametrize(
    ("architecture", "shapes"),
    [
        pytest.param("qwen3", {"num_hidden_layers": 2}, marks=pytest.mark.long),
        pytest.param("moonlight", {**REAL_MLA_HEADS, "moe_intermediate_size": 128}, marks=pytest.mark.gpu),
    ],
    ids=["dense", "experts"],
)
def test_an_engine_generates_as_transformers_does_with_the_adapter_merged(checkpoints, tmp_path, architecture, shapes):
    device, folder = default_device(), checkpoints(architecture, **shapes)[0]
    arguments = tmp_path, {"disable_shared_experts_fusion": True}
    with started(device, "harness.adapter_server.AdapterServer", device, folder, *arguments) as server:
        server.call("give", "send", 0)
        with_it, without = (server.call("error_against_transformers", merges) for merges in (True, False))
    print(with_it, without)
    assert with_it < 0.1 and 5 * with_it < without


def test_a_request_that_was_aborted_in_the_queue_does_not_hold_up_the_next_adapter(server):
    server.call("give", "send", 0, SERVED)
    assert min(server.call("abort_in_the_queue")) == 0
    server.start("give", "send", 1, SERVED)
    server.result(30)


@pytest.mark.parametrize("layer", ["layers.1.mlp.gate", "layers.1.mlp.experts.0.down_proj", "visual.blocks.0.qkv"])
def test_an_adapter_of_which_sglang_would_leave_out_a_part_is_refused(server, layer):
    with pytest.raises(RemoteError, match=rf"no layer for .*{layer}.*lora\.merge=True"):
        server.call("give_only", f"model.{layer}")
