"""Options, versions and the command line."""

import json
from importlib import metadata, util
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from verl_sglang_fast.cli import main
from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.sglang.arguments import LOADER, LOADER_WITH_DRAFT, with_our_server_args
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl09.preflight.checks import check_config
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine
from verl_sglang_fast.options import Options

OURS = "rollout.custom.sglang_fast"


def verl_config(*overrides):
    """verl's own defaults, without importing it."""
    path = Path(util.find_spec("verl").origin).parent / "trainer/config/_generated_ppo_megatron_trainer.yaml"
    return OmegaConf.merge(OmegaConf.load(path), OmegaConf.from_dotlist([f"actor_rollout_ref.{o}" for o in overrides]))


def test_defaults_take_the_fast_path():
    config = verl_config(f"{OURS}.path=direct", f"{OURS}.bucket_mb=64")
    check_config(config)
    assert Options.from_custom(config.actor_rollout_ref.rollout.custom).bucket_bytes == 64 << 20
    assert Options.from_custom({"another_plugin": 1}) == Options.from_custom(None) == Options("auto", "auto", "auto")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{OURS}.paht=direct", "paht is not an option. Did you mean path?"),
        (f"{OURS}.path=fast", "Use one of: auto, direct, stream"),
        *[(f"{OURS}.verify_every={n}", "Use a number of syncs") for n in ("-1", "1.5", "true")],
        *[(f"{OURS}.timeout_s={n}", "Use a number of seconds") for n in ("0", "long", ".inf")],
        ("rollout.engine_kwargs.sglang.enable_eplb=true", "Remove .*enable_eplb"),
        ("rollout.engine_kwargs.sglang.moe_runner_backend=aiter", "moe_runner_backend=triton"),
        (f"{OURS}.in_flight=keep", "Use one of: restart, continue"),
        (f"{OURS}.in_flight=continue", "it needs engines on GPUs of their own.*Set in_flight=restart"),
        *[(f"{OURS}.staging_mb={size}", "0 to send whole weights") for size in ("-1", "big", "true", ".nan", ".inf")],
        (f"{OURS}=direct", "it holds options"),
        *[(f"{OURS}.bucket_mb={size}", "Use a number of MiB") for size in ("0", "-1", "big", "true", ".nan", ".inf")],
        ("rollout.engine_kwargs.sglang_fast.page_size=1", "stay under .*engine_kwargs.sglang,"),
        ("rollout.pipeline_model_parallel_size=2", "pipeline_model_parallel_size=1"),
    ],
)
def test_bad_settings_name_their_remedy(override, message):
    with pytest.raises(ConfigError, match=message):
        check_config(verl_config(override))


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("rollout.checkpoint_engine.backend=nixl", "the path is stream .*nixl"),
        ("rollout.engine_kwargs.sglang.enable_dp_attention_local_control_broadcast=true", "at different passes"),
    ],
)
def test_requests_continue_only_where_a_sync_lands_between_two_passes(override, reason):
    apart = "rollout.nnodes=1", "rollout.checkpoint_engine.backend=nccl", f"{OURS}.in_flight=continue"
    check_config(verl_config(*apart))
    with pytest.raises(ConfigError, match=reason):
        check_config(verl_config(*apart, override))


@pytest.mark.parametrize(
    ("override", "refused", "reason"),
    [
        ("model.lora.rank=8", "path=direct", "LoRA is served as an adapter"),
        ("model.lora.rank=8", "sleep=drop", "LoRA is served as an adapter"),
        ("actor.megatron.override_transformer_config.fp8_param=true", "path=direct", "with fp8_param"),
        ("actor.megatron.use_megatron_fsdp=true", "path=direct", "Megatron's DDP or FSDP2"),
    ],
)
def test_a_choice_that_a_feature_rules_out_is_refused(override, refused, reason):
    check_config(verl_config(override))
    with pytest.raises(ConfigError, match=f"{refused} .*{reason}"):
        check_config(verl_config(override, f"{OURS}.{refused}"))


@pytest.mark.parametrize(
    ("override", "reason"),
    [("rollout.quantization=fp8", "both merge LoRA and quantize"), ("actor.strategy=fsdp2", "only for Megatron")],
)
def test_direct_merges_lora_from_megatron_into_bf16(override, reason):
    merged = "model.lora.rank=8", "model.lora.merge=true", f"{OURS}.path=direct"
    check_config(verl_config(*merged))
    with pytest.raises(ConfigError, match=f"path=direct .*{reason}"):
        check_config(verl_config(*merged, override))


def test_a_bad_fraction_does_not_hide_a_choice_that_is_ruled_out():
    job = verl_config("rollout.gpu_memory_utilization=most", "model.lora.rank=8", f"{OURS}.path=direct")
    with pytest.raises(ConfigError, match=r"(?s)Use a fraction.*path=direct cannot be used"):
        check_config(job)


def test_quantizing_after_the_load_is_refused(tmp_path):
    job = verl_config(f"model.path={tmp_path}", "rollout.engine_kwargs.sglang.quantization=fp8")
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(ConfigError, match=r"Set actor_rollout_ref\.rollout\.quantization=fp8 instead"):
        check_config(job)


MTP, ENGINE = ["model.mtp.enable=true", "model.mtp.enable_rollout=true"], "rollout.engine_kwargs.sglang"


@pytest.mark.parametrize(
    ("overrides", "synced"),
    [
        (MTP, True),
        ([MTP[0], f"{ENGINE}.speculative_algorithm=NEXTN"], True),
        (MTP[:1], False),
        ([f"{ENGINE}.speculative_algorithm=EAGLE"], False),
        ([*MTP, "model.mtp.speculative_algorithm=NGRAM"], False),
        ([*MTP, f"{ENGINE}.speculative_draft_model_path=another"], False),
    ],
)
def test_only_a_draft_that_the_trainer_holds_is_synced(overrides, synced):
    assert parse_job(verl_config(*overrides)).rollout.trains_draft == synced


def test_server_arguments_keep_what_the_user_chose():
    ours = [LOADER, LOADER_WITH_DRAFT]
    assert with_our_server_args({}) == {"custom_weight_loader": ours, "disable_shared_experts_fusion": True}
    assert with_our_server_args({"custom_weight_loader": ["theirs"], "disable_shared_experts_fusion": False}) == {
        "custom_weight_loader": ["theirs", *ours],
        "disable_shared_experts_fusion": False,
    }


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"verl-sglang-fast {metadata.version('verl-sglang-fast')}\n"


def test_installing_us_moves_no_other_package():
    assert not metadata.requires("verl-sglang-fast")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "cannot read"),
        ("{", "is not JSON"),
        ("[]", "has no model_type"),
        ('{"model_type": "unheard_of"}', "cannot build"),
        (json.dumps({"model_type": "qwen3", "hidden_size": 1 << 20, "num_hidden_layers": 8}), "fewer layers"),
    ],
)
def test_bench_refuses_a_bad_model_at_once(tmp_path, capsys, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert main(["bench", "--model", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("section", ["", ".fsdp_config"])
def test_ulysses_counts_under_either_of_its_keys(section):
    job, _ = compose_job(CommandLine(None, [f"actor_rollout_ref.actor{section}.ulysses_sequence_parallel_size=4"]))
    assert parse_job(job).trainer.actor.sequence_split == 4


@pytest.mark.parametrize(("strategy", "expected"), [("fsdp_turbo", (True, 4)), ("fsdp2", (False, 1))])
def test_fsdp_turbo_has_keys_of_its_own(strategy, expected):
    turbo = "actor_rollout_ref.actor.fsdp_config.turbo_config"
    overrides = [
        f"actor_rollout_ref.actor.strategy={strategy}",
        "actor_rollout_ref.model.enable_gradient_checkpointing=False",
        f"+{turbo}.memory.recompute=True",
        f"{turbo}.distributed.ulysses_parallel_size=4",
    ]
    actor = parse_job(compose_job(CommandLine(None, overrides))[0]).trainer.actor
    assert (actor.recomputes, actor.sequence_split) == expected
