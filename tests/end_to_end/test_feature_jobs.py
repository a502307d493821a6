"""Whole runs of `main_ppo` with LoRA, FP8, an MTP layer and router replay."""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from harness import feature_models
from harness.jobs import ACTOR, MEGATRON, OFFLOADED, OURS, ROLLOUT, agent_loop, fsdp2_with_an_adapter, separate
from harness.second_opinion import logprob_error, read_lines

from verl_sglang_fast import PATHS_BY_CODE
from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import AGREEMENT, train
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, make_checkpoint

pytestmark = [pytest.mark.stack, pytest.mark.long]

MODEL = "actor_rollout_ref.model"
MERGED = [
    f"{MODEL}.lora.{each}" for each in ("rank=32", "alpha=128", "merge=True", "target_modules=[linear_proj,linear_fc2]")
]


def run(folder, log, *overrides, path, agreement=0.97, megatron=True, ranks=1):
    device = default_device()
    base = [o for o in job.overrides("sglang_fast", device, 3, ranks) if megatron or "megatron" not in o]
    steps = train([*base, f"{MODEL}.path={folder}", *overrides], device, log)
    print([{name: step.get(name) for name in (AGREEMENT, "rollout_corr/k3_kl", "actor/kl_loss")} for step in steps])
    assert [PATHS_BY_CODE[step["sglang_fast/path"]] for step in steps] == [path] * 3
    assert min(step[AGREEMENT] for step in steps) > agreement
    assert not re.search("the trainer lacks|nothing has a value for", log.read_text())
    return steps


def train_an_adapter(checkpoints, log, *overrides, ranks=1, agreement=0.97):
    steps = run(
        checkpoints("qwen3", num_hidden_layers=2)[0],
        log,
        *fsdp2_with_an_adapter(default_device()),
        *(f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32"),
        *overrides,
        path="stock",
        agreement=agreement,
        megatron=False,
        ranks=ranks,
    )
    return steps


def check_the_engine_has_it(steps):
    """It is then far nearer to the trainer than the base model is."""
    assert steps[-1]["actor/kl_loss"] > 20 * steps[-1]["rollout_corr/k3_kl"]


def test_lora_as_an_adapter(checkpoints, tmp_path):
    check_the_engine_has_it(train_an_adapter(checkpoints, tmp_path / "log"))


@pytest.mark.skipif(default_device() == "cuda", reason="it needs two GPUs, or none")
def test_an_adapter_reaches_both_ranks_of_an_engine(checkpoints, tmp_path):
    """Each rank holds half of both layers, so one without the adapter would leave out half of its effect."""
    check_the_engine_has_it(train_an_adapter(checkpoints, tmp_path / "log", ranks=2))


@pytest.mark.skipif(default_device() == "cuda", reason="it needs two GPUs, or none")
def test_an_adapter_reaches_an_engine_on_a_gpu_of_its_own(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("WITNESSED", str(tmp_path / "witnessed"))
    apart = *separate("nccl"), *agent_loop(tmp_path, "witnesses.WitnessedTurn"), *job.own_ray(2)
    train_an_adapter(checkpoints, tmp_path / "log", *apart, agreement=-1)  # it learns from older samples
    assert "model.lora.merge=True" not in (tmp_path / "log").read_text()
    samples, base = read_lines(tmp_path / "witnessed"), checkpoints("qwen3", num_hidden_layers=2)[0]
    from_the_base = [
        logprob_error(base, [sample for sample in samples if sample["version"] == version])
        for version in sorted({sample["version"] for sample in samples})
    ]
    assert from_the_base[0] < 0.1 and from_the_base[-1] > 5 * from_the_base[0]


def test_an_adapter_from_megatron(checkpoints, tmp_path):
    backend = "triton" if default_device() == "cuda" else "torch_native"
    steps = run(
        checkpoints("qwen3", num_hidden_layers=2)[0],
        tmp_path / "log",
        *(f"{MODEL}.lora.rank=16", f"{MODEL}.lora.alpha=64", f"{OURS}.offload=auto"),
        f"{MODEL}.lora.target_modules=[linear_proj,linear_fc2]",  # a stand-in gives no norm's output
        *(f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend={backend}", f"{ROLLOUT}.load_format=dummy"),
        *(f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32"),
        path="stock",
    )
    check_the_engine_has_it(steps)


@pytest.mark.parametrize("offload", [OFFLOADED, [f"{OURS}.offload=auto"], []], ids=["offloaded", "auto", "resident"])
def test_lora_merged_from_megatron(checkpoints, tmp_path, offload):
    steps = run(
        checkpoints("qwen3", num_hidden_layers=2)[0],
        tmp_path / "log",
        *(*MERGED, *offload, f"{OURS}.sleep=drop", f"{OURS}.verify_every=2"),
        *(f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32"),
        path="direct",
    )
    check_the_engine_has_it(steps)


@pytest.mark.skipif(default_device() == "cuda", reason="it needs two GPUs, or none")
def test_merged_lora_reaches_an_engine_on_a_gpu_of_its_own_by_deltas(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    apart = *separate("nccl"), *job.own_ray(2), f"{ACTOR}.optim.lr=1e-6"
    steps = run(checkpoints("qwen3", num_hidden_layers=2)[0], tmp_path / "log", *MERGED, *apart, path="direct")
    assert steps[-1]["sglang_fast/delta"] and "falling back" not in (tmp_path / "log").read_text()


@pytest.mark.skipif(default_device() == "cuda", reason="it needs two GPUs, or none")
def test_an_offloaded_actor_stays_on_the_device_for_its_deltas(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "harness.sync_probe")
    monkeypatch.setenv("RAY_DEDUP_LOGS", "0")
    apart = *separate("nccl"), *job.own_ray(2), f"{ACTOR}.optim.lr=1e-6"
    reference = f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32"
    log = tmp_path / "log"
    steps = run(checkpoints("qwen3", num_hidden_layers=2)[0], log, *OFFLOADED, *apart, *reference, path="direct")
    assert all(step["sglang_fast/delta"] for step in steps)
    assert re.findall("on the device: (.*)", log.read_text()) == 2 * ["False, then False"] + 2 * ["True, then False"]


@torch.no_grad()
def share_of_routes_as_in_transformers(folder, samples):
    """For each layer that has experts, by its number."""
    model, chosen = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            found = chosen[number] = []
            layer.mlp.experts.register_forward_pre_hook(lambda _, inputs, found=found: found.append(inputs[1]))
    for sample in samples:
        model(torch.tensor([sample["tokens"][:-1]]))  # the engine never runs the last token
    routes = torch.cat([torch.tensor(sample["routes"]) for sample in samples]).sort().values
    return {n: (torch.cat(found).sort().values == routes[:, n]).float().mean().item() for n, found in chosen.items()}


@pytest.mark.parametrize(("architecture", "skip_tokenizer_init"), [("deepseek-v3", True), ("moonlight", False)])
def test_router_replay(checkpoints, tmp_path, monkeypatch, architecture, skip_tokenizer_init):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("WITNESSED", str(tmp_path / "witnessed"))
    (loops := tmp_path / "loops.yaml").write_text("- {name: ours, _target_: harness.witnesses.WitnessedRoutes}")
    shapes = {"moe_intermediate_size": 512}  # wide experts make a false route count
    shapes["q_lora_rank"] = 128 if architecture == "deepseek-v3" else None
    folder = checkpoints(architecture, num_hidden_layers=3, **shapes, **REAL_MLA_HEADS)[0]
    first, falsified, last = run(
        folder,
        tmp_path / "log",
        *(f"{ROLLOUT}.enable_rollout_routing_replay=True", f"{MEGATRON}.router_replay.mode=R3"),
        *(f"{ROLLOUT}.agent.agent_loop_config_path='{loops}'", f"{ROLLOUT}.agent.default_agent_loop=ours"),
        *(f"++{ROLLOUT}.skip_tokenizer_init={skip_tokenizer_init}", f"{OURS}.sleep=drop", f"{ACTOR}.optim.lr=1e-3"),
        path="direct",
        agreement=-1,  # checked below, step by step
    )
    untrained = [sample for sample in read_lines(tmp_path / "witnessed") if sample["version"] == 0]
    shares = share_of_routes_as_in_transformers(folder, untrained)
    print(shares)
    assert len(untrained) == 64 and list(shares) == [1, 2]  # the first layer is dense
    assert min(shares.values()) > 0.9  # rounding sends the odd token to another expert
    for step in first, last:
        assert step[AGREEMENT] > 0.99 and step["actor/grad_norm"] > 0
        # The trainer follows the routes that it is given: false ones take it far from the engine.
        assert falsified["rollout_corr/k3_kl"] > 20 * step["rollout_corr/k3_kl"]


@pytest.mark.gpu
def test_fp8(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_JIT_DEEPGEMM", "0")  # its warm-up takes minutes
    make_checkpoint(tmp_path / "model", "deepseek-v3", **feature_models.FP8_SHAPES)
    overrides = f"+{ROLLOUT}.quantization=fp8", f"{ACTOR}.megatron.param_offload=True", f"{OURS}.sleep=drop"
    run(tmp_path / "model", tmp_path / "log", *overrides, path="direct", agreement=0.9)


@pytest.mark.parametrize("drafts", [pytest.param(True, marks=pytest.mark.gpu), False], ids=["drafting", "not drafting"])
def test_mtp(tmp_path, drafts):
    folder = feature_models.with_mtp(tmp_path / "model", 0, q_lora_rank=128, **REAL_MLA_HEADS)
    mtp = f"{MODEL}.mtp.enable=True", f"{MODEL}.mtp.enable_train=True", f"{MODEL}.mtp.enable_rollout={drafts}"
    without_te = f"+{ACTOR}.megatron.override_transformer_config.cross_entropy_loss_fusion=False"
    run(folder, tmp_path / "log", *mtp, without_te, f"{OURS}.sleep=drop", path="direct")
