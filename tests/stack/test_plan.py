"""`verl-sglang-fast plan`. tests/stack/test_recipes.py runs it on DeepSeek-V3 for 256 GPUs."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
from harness import published
from harness.jobs import ACTOR, GRPO, MEGATRON, OFFLOADED, OURS, ROLLOUT, verl_job
from harness.processes import started
from transformers import SeedOssConfig

from verl_sglang_fast.cli import main
from verl_sglang_fast.glue.verl.config import parse_job

MODEL = "actor_rollout_ref.model.path"
SHORT = {"num_hidden_layers": 4, "n_routed_experts": 16}
STAGE = f"{MEGATRON}.override_transformer_config.num_layers_in_last_pipeline_stage"


@pytest.fixture
def plan(tmp_path):
    def run(*overrides, name="Moonlight-16B", gb=80, host_gb=None, text=lambda text: text, **changes):
        config = published.config_only(tmp_path / "model", name, **changes) / "config.json"
        config.write_text(text(config.read_text()))
        with started("cpu", "harness.verl_config.VerlConfig", env={"HF_MODULES_CACHE": str(tmp_path)}) as remote:
            return remote.call("plan", gb, [f"{MODEL}={config.parent}", *overrides], host_gb)

    return run


@pytest.mark.stack
def test_a_job_that_does_not_fit_exits_1_with_a_change_that_does(tmp_path, plan):
    folder = published.config_only(tmp_path / "my model", "Moonlight-16B", num_hidden_layers=8)
    job = [*GRPO, "trainer.n_gpus_per_node=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]
    command = [sys.executable, "-m", "verl_sglang_fast", "plan", f"{MODEL}='{folder}'", "--json", *job]
    done = subprocess.run([*command, "--gpu-memory-gb", "55"], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    figures = json.loads(done.stdout)
    assert not figures["fits"] and figures["missing_bytes"] > 0
    again = subprocess.run([*command, "--gpu-memory-gb", "141", "data.max_response_length=9000"], capture_output=True)
    assert b"Importing" not in again.stderr and json.loads(again.stdout)["gpu_memory_gib"] > 139
    changed = plan(*job, *figures["fits_with"], gb=55, num_hidden_layers=8)
    assert changed["fits"] and changed["kv_cache_gib"] > 0 < changed["gpu_memory_utilization"]
    assert changed["received_gib_per_rank"] == pytest.approx(changed["engine_weights_gib"], rel=0.01)
    assert changed["stock_received_gib_per_rank"] == pytest.approx(2 * changed["engine_weights_gib"], rel=0.01)


@pytest.mark.stack
def test_older_and_newer_spellings_and_a_byte_order_mark_give_one_plan(plan):
    def newer(text):
        fields = json.loads(text)
        fields.update(dtype=fields.pop("torch_dtype"), num_local_experts=fields.pop("num_experts"))
        fields["rope_parameters"] = {"rope_type": "default", "rope_theta": fields.pop("rope_theta")}
        return "\ufeff" + json.dumps(fields)

    model = {"name": "Qwen3-30B-A3B", "num_hidden_layers": 2, "num_experts": 16}
    old, new = plan(*GRPO, **model), plan(*GRPO, text=newer, **model)
    assert (
        "byte-order mark" in new.pop("warnings")[0] and not old.pop("warnings") and old.pop("text") != new.pop("text")
    )
    assert old == new and old["path"] == "direct"


@pytest.mark.stack
@pytest.mark.parametrize(
    ("overrides", "path", "share"),
    [
        (
            [*GRPO, f"{MEGATRON}.pipeline_model_parallel_size=2", f"{MEGATRON}.virtual_pipeline_model_parallel_size=2"],
            "direct",
            1,
        ),
        ([f"{ACTOR}.strategy=fsdp2"], "direct", 1),
        ([*GRPO, f"{OURS}.path=stream", *OFFLOADED], "stream", 1),
        ([*GRPO, f"+{ROLLOUT}.quantization=fp8", f"{ROLLOUT}.tensor_model_parallel_size=1"], "direct", None),
    ],
    ids=["virtual stages", "fsdp2", "stream", "fp8"],
)
def test_other_kinds_of_job(plan, overrides, path, share):
    figures = plan(*overrides, **SHORT)
    assert (figures["fits"], figures["path"]) == (True, path), figures
    whole = figures["stock_received_gib_per_rank"]
    assert (
        figures["engine_weights_gib"] == pytest.approx(whole / 2, rel=0.02)
        if share
        else figures["engine_weights_gib"] < 0.9 * whole
    )


@pytest.mark.stack
def test_a_model_that_sglang_takes_from_transformers(tmp_path, plan):
    SeedOssConfig(num_hidden_layers=2, architectures=["SeedOssForCausalLM"], dtype="bfloat16").save_pretrained(
        tmp_path / "seed"
    )
    figures = plan(f"{ACTOR}.strategy=fsdp2", f"{ROLLOUT}.tensor_model_parallel_size=1", f"{MODEL}={tmp_path / 'seed'}")
    assert figures["engine_weights_gib"] == pytest.approx(figures["stock_received_gib_per_rank"], rel=0.01)


@pytest.mark.stack
def test_a_model_that_megatron_lacks_is_refused_with_the_releases_and_a_remedy(tmp_path, plan):
    SeedOssConfig(num_hidden_layers=2, architectures=["SeedOssForCausalLM"]).save_pretrained(tmp_path / "seed")
    message = plan(*GRPO, f"{MODEL}={tmp_path / 'seed'}")
    assert f"megatron-bridge {metadata.version('megatron-bridge')} cannot build" in message
    assert "SeedOssForCausalLM" in message and "install releases" in message and message.count("\n") == 1


@pytest.mark.stack
def test_a_remedy_under_fsdp_recomputes_and_another_trainer_is_said_to_be_counted_as_fsdp(plan):
    recomputing = "actor_rollout_ref.model.enable_gradient_checkpointing"
    job = [f"{ACTOR}.strategy=torchtitan", f"{recomputing}=False", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]
    figures = plan(*job, "data.max_response_length=16000", name="Qwen3-30B-A3B", num_experts=8, gb=60)
    assert f"{recomputing}=True" in figures["fits_with"]
    assert any("torchtitan" in warning and "as if it were FSDP" in warning for warning in figures["warnings"])


@pytest.mark.stack
def test_an_adapter_takes_one_slot_and_is_all_that_a_sync_carries(plan):
    job = [*GRPO, f"{ROLLOUT}.tensor_model_parallel_size=1", "actor_rollout_ref.model.lora.rank=16"]
    model = {"name": "Qwen3-30B-A3B", "num_hidden_layers": 2}
    one, three = plan(*job, **model), plan(*job, f"+{ROLLOUT}.engine_kwargs.sglang.max_loras_per_batch=3", **model)
    slot = (three["engine_weights_gib"] - one["engine_weights_gib"]) / 2
    experts = 2 * 128 * 16 * 3 * (2048 + 768) * 2 / 2**30
    assert experts < slot < 1.5 * experts and one["path"] == "stock" and not one["warnings"]
    assert one["received_gib_per_rank"] == pytest.approx(slot, rel=0.001)
    merged = plan(*job, "actor_rollout_ref.model.lora.merge=True", **model)
    assert merged["path"] == "direct" and not merged["warnings"]
    assert merged["received_gib_per_rank"] == pytest.approx(merged["engine_weights_gib"], rel=0.05)


@pytest.mark.stack
def test_a_short_cache_gets_layouts_that_hold_what_they_promise(plan):
    job = [*GRPO, *OFFLOADED, f"{MEGATRON}.expert_model_parallel_size=8", f"{ROLLOUT}.tensor_model_parallel_size=8"]
    job += [
        "data.max_response_length=14000",
        f"{MEGATRON}.tensor_model_parallel_size=4",
        f"{MEGATRON}.expert_tensor_parallel_size=1",
        f"{ROLLOUT}.gpu_memory_utilization=0.5",
    ]
    job += [f"{ROLLOUT}.max_num_seqs=1024"]
    model = {"num_hidden_layers": 12, "n_routed_experts": 16, "vocab_size": 8192, "gb": 48}
    model["max_position_embeddings"] = 16384
    short = plan(*job, **model)
    best = short["layouts"][0]
    assert short["gpu_memory_utilization"] == 0.5 and 2 * short["held_sequences"] < best["sequences"]
    assert short["held_sequences"] == short["kv_cache_tokens"] // (14000 + 512 + 16) < short["wanted_sequences"]
    assert " ".join(best["overrides"]) in short["text"] and len(short["layouts"]) > 1
    changed = plan(*job, *best["overrides"], **model)
    assert changed["fits"] and changed["held_sequences"] == best["sequences"]


@pytest.mark.stack
def test_a_host_that_is_too_small_fails_the_verdict_and_gets_a_remedy(plan):
    job = [*GRPO, *OFFLOADED, f"{MEGATRON}.optimizer_offload=True"]
    needed = plan(*job, **SHORT)["host_gib_per_node"]
    small = plan(*job, host_gb=needed - 1, **SHORT)
    assert (small["fits"], small["missing_for"]) == (False, "host memory")
    assert small["missing_bytes"] == pytest.approx(2**30, rel=0.001)
    assert plan(*job, *small["fits_with"], host_gb=needed - 1, **SHORT)["fits"]


@pytest.mark.stack
def test_the_models_of_a_job_are_those_that_verl_builds():
    settings = [f"{ACTOR}.use_kl_loss=True", "algorithm.use_kl_in_reward=True", "algorithm.adv_estimator=gae"]
    with started("cpu", "harness.verl_config.VerlConfig") as remote:
        for overrides in (
            [],
            *([each] for each in settings),
            ["critic.enable=True"],
            [*settings, "critic.enable=False"],
        ):
            assert parse_job(verl_job(*overrides)).trainer.roles == remote.call("roles", overrides)


APART = [
    *GRPO,
    f"{ROLLOUT}.nnodes=1",
    f"{ROLLOUT}.checkpoint_engine.backend=nccl",
    "trainer.v1.trainer_mode=separate_async",
]


@pytest.mark.stack
def test_engines_on_gpus_of_their_own_receive_what_they_keep_unless_another_back_end_feeds_them(plan):
    ours, other = plan(*APART, **SHORT), plan(*APART, f"{ROLLOUT}.checkpoint_engine.backend=nixl", **SHORT)
    assert (ours["fits"], ours["path"], ours["standalone_path"]) == (True, "direct", "direct")
    assert ours["standalone_received_gib_per_rank"] == pytest.approx(ours["standalone_engine_weights_gib"], rel=0.01)
    assert (other["path"], other["standalone_path"]) == ("direct", "stream")
    assert other["standalone_received_gib_per_rank"] == other["stock_received_gib_per_rank"]


@pytest.mark.stack
def test_the_rollouts_own_gpus_have_their_own_budget_and_remedy(plan):
    job = [
        *APART,
        "actor_rollout_ref.hybrid_engine=False",
        "trainer.nnodes=8",
        f"{MEGATRON}.expert_model_parallel_size=32",
    ]
    job += [f"{ROLLOUT}.tensor_model_parallel_size=1", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]
    small = plan(*job, gb=32)
    assert not small["fits"] and small["fits_with"] == [f"{ROLLOUT}.tensor_model_parallel_size=2"]
    assert small["phases_gib"]["generation"]["engine weights"] == 0 < small["standalone_engine_weights_gib"]


@pytest.mark.stack
def test_fp8_parameters_stream_from_a_reloaded_actor_after_one_backup(plan):
    job = [*GRPO, *OFFLOADED, f"{OURS}.sleep=drop", f"{OURS}.offload=stock"]  # so that verl moves both trainers
    fp8 = [f"+{MEGATRON}.override_transformer_config.{setting}" for setting in ("fp8=e4m3", "fp8_param=True")]
    plain, quantized = plan(*job, fp8[0], **SHORT), plan(*job, *fp8, **SHORT)
    assert (plain["path"], quantized["path"]) == ("direct", "stream") and "fp8_param" in quantized["path_reason"]
    assert plain["phases_gib"]["sync"]["trainer tensors"] == 0 < quantized["phases_gib"]["sync"]["trainer tensors"]
    backup = quantized["host_gib_per_node"] - plain["host_gib_per_node"]
    assert backup == pytest.approx(8 * plain["engine_weights_gib"], rel=0.001)


@pytest.mark.stack
def test_a_models_code_runs_only_if_it_is_trusted(plan, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    model = {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    assert "If you trust it, set actor_rollout_ref.model.trust_remote_code=True" in plan(*GRPO, **model)
    assert not (tmp_path / "ran").exists()
    plan(*GRPO, "actor_rollout_ref.model.trust_remote_code=True", **model)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{MODEL}=/no/model", "there is no folder /no/model"),
        ("trainer.nodes=2", "The nearest key that verl has is trainer.nnodes."),
        ("trainer.nnodes=1000000000", "plan takes at most 65,536"),
        (f"+{MEGATRON}.override_transformer_config.num_layers=1000000000", "plan takes at most 1,024"),
        (f"{ROLLOUT}.tensor_model_parallel_size=null", "is None. Use a whole number"),
        (f"+{STAGE}='13'", "is '13'. Use a whole number"),
        (f"+{STAGE}=", "is ''. Use a whole number"),
        (f"{ROLLOUT}.nnodes=two", "is 'two'. Use a whole number"),
        (f"++{ROLLOUT}.custom=sglang_fast", "but it holds settings"),
        (f"++{ROLLOUT}.engine_kwargs.sglang=triton", "but it holds settings"),
        (f"++{MEGATRON}.override_transformer_config=3", "but it holds settings"),
        ("data.max_prompt_length=-1", "Use a whole number"),
        ("trainer.nnodes=0", "Use a whole number"),
        (f"{ROLLOUT}.gpu_memory_utilization=80", "Use a fraction"),
        (f"{ROLLOUT}.quantization=FP8", "verl takes only fp8 or null"),
        (f"{OURS}.path=${{nothing}}", "Interpolation key 'nothing' not found"),
        (f"{ROLLOUT}.tensor_model_parallel_size=3", "does not divide the 16 attention heads. Use 2 or 4."),
        (f"{MEGATRON}.expert_model_parallel_size=5", "does not divide the 64 experts"),
        (f"{MEGATRON}.pipeline_model_parallel_size=2", "27 layers go to 2 pipeline stages"),
    ],
)
def test_bad_input_exits_2_with_its_cause(tmp_path, capsys, override, message):
    folder = published.config_only(tmp_path, "Moonlight-16B")
    assert main(["plan", "--json", *GRPO, f"{MODEL}={folder}", override]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_routed_experts": 10**9}, "n_routed_experts is 1,000,000,000, and plan takes at most 8,192"),
        ({"llm_config": {"num_hidden_layers": 10**9}}, "llm_config.num_hidden_layers is"),
        ({"num_hidden_layers": 1000, "n_routed_experts": 8000}, "layers x experts"),
        ({"quantization_config": "fp8"}, "which must hold settings"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "Save a bf16 copy"),
    ],
)
def test_a_model_that_cannot_be_planned_is_refused_at_once(tmp_path, capsys, changes, message):
    assert main(["plan", *GRPO, f"{MODEL}={published.config_only(tmp_path, 'Moonlight-16B', **changes)}"]) == 2
    assert message in capsys.readouterr().err


def test_offline_a_hub_id_comes_from_the_cache_or_the_message_says_what_to_download(tmp_path):
    cached = tmp_path / "models--some--cached"
    published.config_only(cached / "snapshots" / ("0" * 40), "Moonlight-16B")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "verl_sglang_fast", "plan", *GRPO, f"{MEGATRON}.expert_model_parallel_size=5"]
    for name, message in (("cached", "the 64 experts"), ("absent", "run `hf download some/absent config.json")):
        done = subprocess.run([*command, f"{MODEL}=some/{name}"], env=env, capture_output=True, text=True)
        assert done.returncode == 2 and message in done.stderr


@pytest.mark.stack
def test_a_remedy_moves_the_optimizer_to_the_cpu_before_it_asks_for_nodes_and_repeats_no_setting(plan):
    job = [*GRPO, *OFFLOADED, f"{MEGATRON}.optimizer_offload=True", f"{MEGATRON}.expert_model_parallel_size=8"]
    recompute = {"granularity": "full", "method": "uniform", "num_layers": 1}
    job += [f"{MEGATRON}.override_transformer_config.recompute_{name}={value}" for name, value in recompute.items()]
    remedy = " ".join(plan(*job, gb=32, num_hidden_layers=14)["fits_with"])
    assert "optimizer_cpu_offload=True" in remedy and "nnodes" not in remedy and "recompute" not in remedy


OLD_SCRIPT = {
    "--config-name=ppo_megatron_trainer": "Write model_engine=megatron",
    f"{MEGATRON}.grad_offload=True": f"gradients follow {MEGATRON}.param_offload",
    f"{ROLLOUT}.mode=sync": f"write {ROLLOUT}.mode=async",
    f"+{MEGATRON}.extra.num_layers_in_last_pipeline_stage=13": f"Write +{STAGE}=13",
    "actor_rollout_ref.model.enable_gradient_checkpointing=True": "recompute_granularity=full",
    "algorithm.adv_estimator=grpo": f"Write {ROLLOUT}.n=4",
    f"+{ROLLOUT}.engine_kwargs.sglang_fast.page_size=1": "stay under",
    f"{OURS}.bucket=1": "Did you mean bucket_mb?",
    f"{MEGATRON}.expert_model_parallel_size=3": "does not divide the 64 experts",
}


@pytest.mark.parametrize("command", ["plan", pytest.param("main_ppo", marks=pytest.mark.stack)])
def test_an_old_script_gets_each_message_once_and_all_together(tmp_path, capsys, command):
    folder = published.config_only(tmp_path, "Moonlight-16B")
    line = [
        *OLD_SCRIPT,
        f"{MODEL}={folder}",
        f"{MEGATRON}.pipeline_model_parallel_size=2",
        f"{ROLLOUT}.name=sglang_fast",
    ]
    if command == "plan":
        assert main(["plan", *line]) == 2
        said = capsys.readouterr().err
    else:
        code = "import ray, runpy; ray.init = None; runpy.run_module('verl.trainer.main_ppo', None, '__main__', True)"
        done = subprocess.run([sys.executable, "-c", code, *line], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 1
        said = done.stderr
    assert [said.count(message) for message in OLD_SCRIPT.values()] == [1] * len(OLD_SCRIPT), said
    assert "pipeline stages" not in said  # the ignored setting would have evened them


@pytest.mark.stack
def test_an_old_script_is_planned_as_it_was_meant(plan):
    old = [*list(OLD_SCRIPT)[1:5], f"{MEGATRON}.pipeline_model_parallel_size=2", f"{ACTOR}.use_dynamic_bsz=True"]
    old = [word.replace("=13", "=1") for word in old]
    recompute = {"granularity": "full", "method": "uniform", "num_layers": 1}
    today = [f"{MEGATRON}.override_transformer_config.recompute_{name}={value}" for name, value in recompute.items()]
    today += [f"+{STAGE}=1", *old[-2:]]
    meant = plan(*GRPO, *old, f"{ACTOR}.ppo_max_token_len_per_gpu=100", **SHORT)
    same = plan(*GRPO, *today, old[2], old[3], f"{ACTOR}.ppo_max_token_len_per_gpu=1024", **SHORT)
    assert meant.pop("text").endswith("With those edits, it fits.") and same.pop("text").endswith("It fits.")
    assert len(meant.pop("edits")) == 6 and not same.pop("edits") and meant == same


@pytest.mark.stack
def test_a_racks_nvlink_turns_remote_peers_into_local_ones_whose_channels_take_gpu_memory(tmp_path, plan):
    job = [*GRPO, "trainer.nnodes=4", "trainer.n_gpus_per_node=4", f"{MEGATRON}.expert_model_parallel_size=16"]
    apart = plan(*job, **SHORT)
    command = [sys.executable, "-m", "verl_sglang_fast", "plan", "--json", "--nvlink-gpus", "72"]
    rack = json.loads(subprocess.run([*command, f"{MODEL}={tmp_path / 'model'}", *job], capture_output=True).stdout)
    peers = [(each["exchange_local_peers"], each["exchange_remote_peers"]) for each in (apart, rack)]
    assert peers == [(3, 12), (15, 0)]
    for each in (apart, rack):
        buffers = each["exchange_channels"] * each["exchange_local_peers"] * 12 / 1024
        assert buffers < each["phases_gib"]["training"]["exchange"] <= buffers + 0.5
