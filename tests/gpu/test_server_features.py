"""Whole SGLang servers with FP8 or a draft model, and through a thousand real sleeps."""

import shutil
import statistics
from contextlib import contextmanager

import pytest
from harness import feature_models
from harness.feature_models import EAGLE
from harness.processes import PATIENCE_S, started
from harness.savers import SAVERS, using_saver

from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS

pytestmark = [pytest.mark.gpu, pytest.mark.stack, pytest.mark.long]

GRAPHS = {"disable_cuda_graph": False, "cuda_graph_max_bs": 1}


@contextmanager
def serving(folder, scratch, env=None, timeout_s=PATIENCE_S, **arguments):
    device = default_device()
    scratch.mkdir(exist_ok=True)
    server = "harness.real_server.RealServer", device, folder, scratch, arguments
    with started(device, *server, env=env, timeout_s=timeout_s) as remote:
        yield remote


def switch_to(server, folder):
    server.call("train", folder)
    server.call("sync", True)
    return server.call("inside", "digests")


@pytest.mark.parametrize("marlin", [False, True], ids=["MLA", "repacked for Marlin"])
def test_fp8_gives_the_logits_of_a_fresh_load(tmp_path, marlin):
    a, b = feature_models.fp8_pair(tmp_path, dense=marlin)
    published = shutil.copytree(b, tmp_path / "published")
    feature_models.rewrite(
        published, lambda weights: dict(feature_models.in_fp8((n, t.cuda()) for n, t in weights.items()))
    )
    without_a_long_warm_up, engine = {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"}, feature_models.FP8_ENGINE | GRAPHS
    env = {**without_a_long_warm_up, "SGLANG_FORCE_FP8_MARLIN": str(int(marlin))}
    timeout_s = 900 if marlin else PATIENCE_S  # its kernel takes minutes to compile
    with serving(a, tmp_path / "synced", env, timeout_s, **engine) as server:
        server.call("use", "direct", 1, {"quantization": "fp8"})
        switch_to(server, a)
        old = server.call("logprobs")
        synced, new = switch_to(server, b), server.call("logprobs")
    with serving(published, tmp_path / "fresh", env, load_format="auto", **engine) as server:
        assert server.call("inside", "digests") == synced
        assert old != new == server.call("logprobs")


@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
def test_a_draft_model_is_updated_only_if_the_trainer_holds_it(tmp_path, trained):
    from verl.workers.config import MtpConfig

    a, b = (feature_models.with_mtp(tmp_path / str(n), n, q_lora_rank=128, **REAL_MLA_HEADS) for n in (0, 1))
    with serving(a, tmp_path, **EAGLE, **GRAPHS) as server:
        at_launch = server.call("inside", "digests")[0]
        rollout = {"mtp": MtpConfig(enable=trained), "engine_kwargs": {"sglang": EAGLE}}
        for path in ("stream", "direct"):
            server.call("use", path, 1, rollout)
            switch_to(server, a)
            old = server.call("logprobs")
            (draft, target), new = switch_to(server, b), server.call("logprobs")
            assert old != new
        server.call("inside", "load_in_one_call", str(b / "model.safetensors"))
        loaded_draft, loaded_target = server.call("inside", "digests")
        assert target == loaded_target and new == server.call("logprobs")
    shared = {name: target[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    assert loaded_draft != at_launch | shared
    assert draft == (loaded_draft if trained else at_launch | shared)


@pytest.mark.parametrize("saver", SAVERS)
def test_soak_with_the_real_memory_saver(checkpoints, tmp_path, saver):
    a, b = checkpoints("deepseek-v3", q_lora_rank=128, **REAL_MLA_HEADS)
    with using_saver(saver), serving(a, tmp_path) as server:
        server.call("use", "direct", 1)
        server.call("timed_switches", 20)
        before = server.call("holdings")
        times = [seconds for _ in range(4) for seconds in server.call("timed_switches", 250)]
        after = server.call("holdings")
        switch_to(server, b)
        assert server.call("against_one_call") == []
    first, last = statistics.median(times[:250]), statistics.median(times[-250:])
    growth = [late.pop("host") - early.pop("host") for early, late in zip(before, after, strict=True)]
    print(f"\n1000 switches: {first * 1000:.1f} ms at first, {last * 1000:.1f} ms at last; host bytes grew by {growth}")
    assert after == before and max(growth) < 16 << 20 and last < 2 * first
