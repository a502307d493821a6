"""Sleep with the real memory saver, whose pools differ between its releases."""

import pytest
import torch
from harness import feature_models
from harness.processes import started
from harness.savers import PINNED, SAVERS, using_saver

from verl_sglang_fast.glue.sglang import scheduler
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS
from verl_sglang_fast.receiver.sleep import SleepBackup

pytestmark = pytest.mark.gpu

GRAPHS = {"disable_cuda_graph": False, "cuda_graph_max_bs": 1}
PIECEWISE = {**GRAPHS, "disable_piecewise_cuda_graph": False, "piecewise_cuda_graph_max_tokens": 32}
SMALL_CACHE = {"max_total_tokens": 256, "max_running_requests": 4}
"""It leaves the most room for other tensors in the ends of its segments."""


def serving(folder, scratch, arguments, env=None):
    return started("cuda", "harness.real_server.RealServer", "cuda", folder, scratch, arguments, env=env)


def check_sleeps(server, saver, a, b):
    """With the weights dropped and with them kept. Either way the sync runs while the KV cache is unmapped."""
    assert set(server.call("inside", "memory_saver")) == {saver}
    answers = []
    for folder, keep in ((a, False), (b, False), (a, True), (b, True), (b, False)):
        server.call("train", folder)
        server.call("switch", keep)
        answers.append(server.call("logprobs"))
    assert answers[0] == answers[2] != answers[1] == answers[3] == answers[4]
    assert server.call("inside", "saved_in_sleep")[-1] < 1 << 20
    synced = server.call("inside", "digests")
    server.call("inside", "load_in_one_call", str(b / "model.safetensors"))
    assert server.call("logprobs") == answers[-1]
    return synced, server.call("inside", "digests")


@pytest.mark.stack
@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
def test_a_model_and_its_draft_survive_every_kind_of_sleep(tmp_path, saver, trained):
    from verl.workers.config import MtpConfig

    a, b = (feature_models.with_mtp(tmp_path / str(n), n, q_lora_rank=128, **REAL_MLA_HEADS) for n in (0, 1))
    with using_saver(saver), serving(a, tmp_path, feature_models.EAGLE | GRAPHS | SMALL_CACHE) as server:
        at_launch = server.call("inside", "digests")[0]
        rollout = {"mtp": MtpConfig(enable=trained), "engine_kwargs": {"sglang": feature_models.EAGLE}}
        server.call("use", "direct", 1, rollout)
        (draft, target), (loaded_draft, loaded_target) = check_sleeps(server, saver, a, b)
    shared = {name: target[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    assert target == loaded_target and draft == (loaded_draft if trained else at_launch | shared)


@pytest.mark.stack
@pytest.mark.parametrize(
    ("saver", "arguments"), [*((saver, GRAPHS) for saver in SAVERS), (PINNED, PIECEWISE)], ids=[*SAVERS, "piecewise"]
)
def test_a_model_survives_every_kind_of_sleep(checkpoints, tmp_path, saver, arguments):
    a, b = checkpoints("deepseek-v3", q_lora_rank=128, num_hidden_layers=2, **REAL_MLA_HEADS)
    with (
        using_saver(saver),
        serving(a, tmp_path, arguments, {"TORCHDYNAMO_DISABLE": "0"} if arguments is PIECEWISE else {}) as server,
    ):
        server.call("use", "direct", 1)
        synced, loaded = check_sleeps(server, saver, a, b)
        assert (server.call("inside", "piecewise_graphs")[0] > 0) == (arguments is PIECEWISE)
    assert synced == loaded


def test_the_device_is_idle_before_sglang_unmaps_what_it_has_begun_to_copy():
    scheduler.save_before_sleep(lambda model: torch.cuda._sleep(10**9), torch.nn.Linear(4, 4, device="cuda"))
    assert torch.cuda.current_stream().query()


def test_a_cache_in_the_weights_pool_is_saved_only_if_nobody_disowns_it():
    """SGLang 0.4's memory saver keeps it there."""
    device, pool = torch.device("cuda", 0), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        model = torch.nn.Linear(64, 64, bias=False, device=device)
        cache = torch.empty(8 << 20, dtype=torch.uint8, device=device)
    assert SleepBackup(model, device, [model.weight]).nbytes >= cache.nbytes
    assert SleepBackup(model, device, [model.weight, cache]).nbytes == 0
