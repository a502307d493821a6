"""Whole runs of `main_ppo` with LoRA, FP8 and an MTP layer."""

import pytest
from harness import feature_models
from harness.jobs import ACTOR, OURS, ROLLOUT

from verl_sglang_fast import PATHS_BY_CODE
from verl_sglang_fast.demo import job
from verl_sglang_fast.demo.run import AGREEMENT, train
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS, make_checkpoint

pytestmark = [pytest.mark.stack, pytest.mark.long]

MODEL = "actor_rollout_ref.model"


def run(folder, log, *overrides, path, agreement=0.97, megatron=True):
    device = default_device()
    base = [o for o in job.overrides("sglang_fast", device, steps=3) if megatron or "megatron" not in o]
    steps = train([*base, f"{MODEL}.path={folder}", *overrides], device, log)
    print([{name: step.get(name) for name in (AGREEMENT, "rollout_corr/k3_kl", "actor/kl_loss")} for step in steps])
    assert [PATHS_BY_CODE[step["sglang_fast/path"]] for step in steps] == [path] * 3
    assert min(step[AGREEMENT] for step in steps) > agreement
    assert "the trainer has nothing for" not in log.read_text()
    return steps


def test_lora_as_an_adapter(checkpoints, tmp_path):
    steps = run(
        checkpoints("qwen3", num_hidden_layers=2)[0],
        tmp_path / "log",
        *(
            f"{ACTOR}.strategy=fsdp2",
            f"{ACTOR}.use_torch_compile=False",
            f"{ACTOR}.fsdp_config.use_torch_compile=False",
        ),
        *(f"{MODEL}.use_remove_padding=False", f"+{MODEL}.override_config.attn_implementation=sdpa"),
        *(f"{MODEL}.lora_rank=16", f"{MODEL}.lora_alpha=64", f"{MODEL}.target_modules=[o_proj,down_proj]"),
        f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend={'triton' if default_device() == 'cuda' else 'torch_native'}",
        f"{ROLLOUT}.load_format=dummy",
        *(f"{ACTOR}.use_kl_loss=True", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32"),
        path="stock",
        megatron=False,
    )
    # The engine is far nearer to the trainer than the base model is, so it has the adapter.
    assert steps[-1]["actor/kl_loss"] > 20 * steps[-1]["rollout_corr/k3_kl"]


@pytest.mark.gpu
def test_fp8(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_JIT_DEEPGEMM", "0")  # its warm-up takes minutes
    make_checkpoint(tmp_path / "model", "deepseek-v3", **feature_models.FP8_SHAPES)
    overrides = f"+{ROLLOUT}.quantization=fp8", f"{ACTOR}.megatron.param_offload=True", f"{OURS}.sleep=drop"
    run(tmp_path / "model", tmp_path / "log", *overrides, path="stream", agreement=0.9)


@pytest.mark.parametrize("drafts", [pytest.param(True, marks=pytest.mark.gpu), False], ids=["drafting", "not drafting"])
def test_mtp(tmp_path, drafts):
    folder = feature_models.with_mtp(tmp_path / "model", 0, q_lora_rank=128, **REAL_MLA_HEADS)
    mtp = f"{MODEL}.mtp.enable=True", f"{MODEL}.mtp.enable_train=True", f"{MODEL}.mtp.enable_rollout={drafts}"
    without_te = f"+{ACTOR}.megatron.override_transformer_config.cross_entropy_loss_fusion=False"
    run(folder, tmp_path / "log", *mtp, without_te, f"{OURS}.sleep=drop", path="direct")
