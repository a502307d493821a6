"""A whole SGLang server: its HTTP door, its sleep, its prefix cache and, on a GPU, its CUDA graphs."""

import pytest
from harness.cluster import Serve, Train, cluster
from harness.processes import RemoteError, started
from harness.standalone import join

from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def folders(checkpoints):
    # q_a_proj is then 1 MiB, so that with buckets of 1 MiB it travels without kv_a_proj_with_mqa.
    return checkpoints("deepseek-v3", q_lora_rank=4096, num_hidden_layers=2, **REAL_MLA_HEADS)


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    device = default_device()
    graphs = {"disable_cuda_graph": False, "cuda_graph_max_bs": 1} if device == "cuda" else {}
    scratch = tmp_path_factory.mktemp("server")
    with started(device, "harness.real_server.RealServer", device, folders[0], scratch, graphs) as remote:
        yield remote


@pytest.mark.parametrize("path", ["stock", "stream", "direct"])
def test_a_bucket_boundary_between_q_a_and_kv_a_corrupts_stock_and_not_us(server, folders, path):
    fused = [f"model.layers.{layer}.self_attn.fused_qkv_a_proj_with_mqa.weight" for layer in (0, 1)]
    server.call("use", path, 1)
    for folder in folders:
        server.call("train", folder)
        server.call("sync", False)
    assert server.call("against_one_call") == (fused if path == "stock" else [])


@pytest.mark.parametrize("sleep", [False, True], ids=["awake", "after a sleep"])
@pytest.mark.parametrize("path", ["stream", "direct"])
def test_generation_uses_the_new_weights(server, folders, path, sleep):
    """Only kv_b_proj changes, which the engine reads through tensors that it derives from it."""
    server.call("use", path, 1)
    server.call("train", folders[0])
    server.call("sync", sleep)
    old = server.call("logprobs")
    server.call("train", folders[1], "kv_b_proj")
    server.call("sync", sleep)
    new = server.call("logprobs")
    assert server.call("against_one_call") == []
    assert old != new == server.call("logprobs")


def test_an_image_is_embedded_anew_after_a_sync(server):
    for path, is_kept in (("stock", True), ("direct", False)):
        server.call("use", path, 1)
        server.call("inside", "embed_an_image")
        server.call("sync", False)
        assert server.call("inside", "embed_an_image") == [is_kept]


def test_neither_generation_nor_sleep_makes_the_engine_look_changed(server):
    server.call("use", "direct", 1)
    assert server.call("sync", True).proved
    server.call("logprobs")
    assert not server.call("sync", True).proved


def test_sleep_waits_for_a_busy_scheduler(server):
    server.call("use", "direct", 1)
    assert server.call("sleep_while_generating") == "length"


def test_the_proof_does_not_read_a_sleeping_cache_that_the_model_can_reach(server):
    server.call("inside", "let_a_helper_hold_the_cache")
    server.call("use", "direct", 1)
    assert server.call("sync", True).proved


@pytest.mark.skipif(default_device() == "cuda", reason="its two processes would need a GPU each")
def test_a_request_that_a_sync_cuts_off_resumes_on_the_new_weights_with_no_stale_prefix(server, folders, tmp_path):
    """Through our checkpoint engine, and with the KV cache awake, as under free_cache_engine=False."""
    rank = "cpu", folders[0], Train(), 0, 1, tmp_path / "store", []
    with started("cpu", "harness.standalone_ranks.MegatronRank", *rank, env={"MASTER_ADDR": "127.0.0.1"}) as trainer:

        def sync(folder):
            trainer.call("train", folder)
            trainer.start("sync")
            assert server.call("receive").path == "direct"
            trainer.result()

        for remote in trainer, server:
            remote.call("make_engine", "sglang_fast", remote is trainer)
            remote.call("attach")
        join([trainer], [server])
        sync(folders[0])
        prompt = list(range(10, 40))
        server.call("generate", prompt, 1)
        first_half = server.call("cut_off", prompt)
        assert first_half["ended"] == "abort" and first_half["pairs"] and first_half["cached"]
        sync(folders[1])
        server.call("go_on")
    so_far = prompt + [token for _, token in first_half["pairs"]]
    second_half = server.call("generate", so_far, 4)
    server.call("train", folders[1])
    assert server.call("against_one_call") == []
    assert second_half["cached"] == 0 and second_half == server.call("generate", so_far, 4)


def test_the_scheduler_knows_which_model_is_the_target(server):
    assert server.call("inside", "is_the_noted_target") == [True]


@pytest.mark.long
def test_a_sync_that_takes_over_a_minute_is_applied_once(checkpoints, tmp_path):
    """verl's own client would send it again."""
    device, folder = default_device(), checkpoints("qwen3")[0]
    with started(device, "harness.real_server.RealServer", device, folder, tmp_path, {}) as slow:
        slow.call("use", "direct", 1)
        slow.call("inside", "delay_syncs", 65)
        slow.call("sync", True)
        assert slow.call("inside", "delayed_syncs") == [1]


def test_a_sleep_that_bypasses_our_hooks_is_an_error(checkpoints):
    with cluster(checkpoints("qwen3"), 1, Train(), Serve()) as ranks:
        ranks.connect()
        ranks.sync(ranks.folders[0])
        with pytest.raises(RemoteError, match="slept without sglang_fast's save and restore"):
            ranks.trainers[0].call("sync", True)  # the engine has not heard of any sleep
        assert ranks.engines[0].call("refuses_to_run")
