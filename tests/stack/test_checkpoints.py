"""A checkpoint has every weight that the trainer has, and transformers loads it."""

import json
import math
import os

import pytest
import torch
from harness import published
from harness.cluster import Train
from harness.families import make_family
from harness.feature_models import rewrite
from harness.processes import RemoteError, call_all, started
from harness.releases import overlay
from harness.trainers import trainer_ranks
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM

from verl_sglang_fast import weight_files
from verl_sglang_fast.cli.plan.checkpoint_size import checkpoint_bytes
from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.errors import CheckpointError
from verl_sglang_fast.glue.verl.checkpoints.hugging_face import check_names
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine
from verl_sglang_fast.memory.inputs import ParameterCounts
from verl_sglang_fast.portable.tiny_models import make_checkpoint
from verl_sglang_fast.weight_files import read_headers, write_weights

GLM = {
    **{"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 0},
    **{"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    **{"first_k_dense_replace": 1, "num_hidden_layers": 2},
}


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.state_dict()


def with_a_third_layer(weights):
    second = {name: tensor for name, tensor in weights.items() if ".layers.1." in name}
    return weights | {name.replace(".layers.1.", ".layers.2."): tensor.clone() for name, tensor in second.items()}


@pytest.mark.stack
@pytest.mark.parametrize(
    ("architecture", "shapes", "train"),
    [
        ("qwen3", GLM, Train(pp=2)),
        ("qwen3", {"num_hidden_layers": 2, "tie_word_embeddings": True}, Train(tp=2, etp=2)),
        ("qwen3-moe", {"num_hidden_layers": 2}, Train(ep=2, extra={"vanilla_mbridge": True})),
    ],
    ids=["glm-4.5", "tied", "mbridge"],
)
def test_files_that_hold_an_untrained_layer_cost_no_trained_weight(tmp_path, architecture, shapes, train):
    make_checkpoint(tmp_path / "model", architecture, **shapes)
    trained = loaded(tmp_path / "model")
    rewrite(tmp_path / "model", with_a_third_layer, **({"num_nextn_predict_layers": 1} if shapes is GLM else {}))
    with trainer_ranks(tmp_path / "model", 2, train) as ranks:
        call_all(ranks, "checkpoint", "save", tmp_path / "saved")
        call_all(ranks, "write_small_shards")
        call_all(ranks, "checkpoint", "save", tmp_path / "saved")  # over the first, as after a crash
        call_all(ranks, "checkpoint", "load", tmp_path / "saved")
    folder = tmp_path / "saved/model/huggingface"
    assert len(list(folder.glob("*.safetensors"))) > 1 and not (folder / "model.safetensors").exists()
    torch.testing.assert_close(loaded(folder), trained, rtol=0, atol=0)


@pytest.mark.stack
def test_mbridges_own_distributed_save_passes_the_check(checkpoints, tmp_path):
    source = checkpoints("qwen3-moe")[0]
    with trainer_ranks(source, 2, Train(ep=2, extra={"vanilla_mbridge": True})) as ranks:
        call_all(ranks, "save_from_every_rank")
        call_all(ranks, "checkpoint", "save", tmp_path)
    torch.testing.assert_close(loaded(tmp_path / "model/huggingface"), loaded(source), rtol=0, atol=0)


@pytest.mark.stack
@pytest.mark.parametrize("role", ["actor", "critic"])
def test_an_fp8_deepseek_is_saved_whole_in_bf16_in_any_role(tmp_path, checkpoints, role):
    published.deepseek_v3(tmp_path / "model")
    rank = "cpu", tmp_path / "model", 0, 1, tmp_path / "store"
    with started("cpu", "harness.offload_rank.OffloadRank", *rank, env={"RANK": "0", "WORLD_SIZE": "1"}) as remote:
        remote.call("save_as", role, tmp_path / "saved")
    folder = tmp_path / "saved/model/huggingface"
    assert read_headers(folder).keys() == read_headers(checkpoints("deepseek-v3")[0]).keys()
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())


@pytest.mark.stack
def test_an_fp8_rollout_does_not_mark_the_trainers_config(checkpoints):
    with trainer_ranks(checkpoints("qwen3")[0], 1, Train()) as (rank,):
        assert rank.call("make_an_fp8_rollout") is False


ADAPTER = {"lora": {"type": "lora", "rank": 8}}
SAVES = {
    "distributed": ("Distributed", {}, {}, ["model", "optimizer", "extra"]),
    "megatron's adapter": ("Megatron", ADAPTER, {}, ["model"]),
    "fsdp2": ("Fsdp", {}, {}, ["model", "optimizer", "hf_model"]),
    "fsdp": ("Fsdp", {}, {"strategy": "fsdp"}, ["model", "optimizer"]),  # it gathers from several ranks only on GPUs
}
PLANNED = {
    "distributed": ["model_engine=megatron", "actor_rollout_ref.actor.megatron.use_dist_checkpointing=True"],
    "fsdp2": ["actor_rollout_ref.actor.strategy=fsdp2"],
}
FAULTS = {
    "distributed": {"leave_out_a_shard": "lacks decoder.*linear_proj", "cut_shards_short": r"lacks __0_\d.distcp"},
    "megatron's adapter": {"leave_out_a_shard": "lacks decoder.*linear_proj", "leave_out_a_tensor": "weights, among"},
    "fsdp2": {
        "leave_out_a_parameter": "lacks model.*o_proj",
        "cut_archives_short": "lacks model_world_size_2_rank_0.pt, or its end",
        "leave_out_a_tensor": "weights, among those of model.*o_proj",
    },
    "fsdp": {"leave_out_a_parameter": "lacks model.*o_proj"},
}


def planned_bytes(save, source, contents):
    saved = f"actor_rollout_ref.actor.checkpoint.save_contents=[{','.join(contents)}]"
    job, _ = compose_job(CommandLine(None, [*PLANNED[save], saved, "critic.enable=False"]))
    parameters = sum(math.prod(header.shape) for header in read_headers(source).values())
    return pytest.approx(checkpoint_bytes(parse_job(job), parameters, [ParameterCounts(1)]), rel=0.03)


@pytest.mark.stack
@pytest.mark.parametrize(
    "save", [name if name == "distributed" else pytest.param(name, marks=pytest.mark.long) for name in SAVES]
)
def test_a_faulty_save_raises_and_costs_no_older_checkpoint(checkpoints, tmp_path, save):
    kind, model, extra, contents = SAVES[save]
    train = Train(kind=f"saving_ranks.{kind}", model=model, extra=extra)
    source = checkpoints("qwen3", tie_word_embeddings=True, vocab_size=16384)[0]
    for number, (fault, message) in enumerate(FAULTS[save].items()):
        first, second, third = (tmp_path / f"{number}/step_{step}" for step in (1, 2, 3))
        with trainer_ranks(source, 2, train) as ranks:
            call_all(ranks, "save_only_the_last", first, contents)
            call_all(ranks, "save_only_the_last", second, contents)
            assert second.exists() and not first.exists()
            if save in PLANNED:
                assert sum(path.stat().st_size for path in second.rglob("*")) == planned_bytes(save, source, contents)
            ranks[1].start("save_only_the_last", third, contents, fault)
            with pytest.raises(RemoteError, match=f"{message}.* not marked as complete"):
                ranks[0].call("save_only_the_last", third, contents, fault)
            assert second.exists() and not (third / "ckpt_contents.json").exists()
            ranks[1].process.kill()


@pytest.mark.stack
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_fsdp_writes_the_model_and_the_optimizer_at_once_with_verls_bytes(checkpoints, tmp_path, strategy):
    train = Train(kind="saving_ranks.Fsdp", extra={"strategy": strategy})
    ours, verls = tmp_path / "ours", tmp_path / "verls"
    with trainer_ranks(checkpoints("qwen3")[0], 2, train) as ranks:
        call_all(ranks, "save_only_the_last", ours, ["model", "optimizer"], "hold_each_write_until_another_begins")
        call_all(ranks, "save_as_verl_does", verls)
    files = [path.name for path in verls.glob("*.pt")]
    assert len(files) == 4
    assert [file for file in files if (ours / file).read_bytes() != (verls / file).read_bytes()] == []


@pytest.mark.stack
@pytest.mark.long
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_fsdp_with_an_adapter_saves_a_merged_model_and_whatever_else_trains(checkpoints, tmp_path, strategy):
    source = checkpoints("qwen3")[0]
    train = Train(
        kind="saving_ranks.FsdpWithATrainedNorm",
        model={"lora_rank": 8},
        extra={"strategy": strategy, "use_orig_params": True},
    )
    with trainer_ranks(source, 1, train) as (rank,):
        expected = rank.call("train_and_score")
        rank.call("save_only_the_last", tmp_path, ["model", "hf_model"])
        assert rank.call("score") == expected
        assert rank.call("train_and_score") != expected
        rank.call("checkpoint", "load", tmp_path)
        assert rank.call("score") == expected
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface")
    torch.testing.assert_close(model(torch.arange(8)[None]).logits.float(), torch.tensor(expected), rtol=0, atol=0.1)


@pytest.mark.stack
@pytest.mark.long
def test_a_model_with_modelopts_quantizers_is_saved_by_the_bridge_and_checked(checkpoints, tmp_path):
    source = checkpoints("qwen3")[0]
    with trainer_ranks(source, 1, Train(kind="saving_ranks.Megatron")) as (rank,):
        rank.call("add_a_quantizer")
        rank.call("save_only_the_last", tmp_path / "whole", ["model"])
        with pytest.raises(RemoteError, match=r"lacks model.*o_proj.* not marked as complete"):
            rank.call("save_only_the_last", tmp_path / "faulty", ["model"], "leave_out_a_tensor")
    torch.testing.assert_close(loaded(tmp_path / "whole/model/huggingface"), loaded(source), rtol=0, atol=0)


@pytest.mark.parametrize("failing", range(3))
def test_a_shard_that_cannot_be_written_raises_and_replaces_no_older_file(tmp_path, monkeypatch, failing):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 16)
    older = {name: torch.rand(4) for name in "abc"}
    write_weights(older.items(), tmp_path)
    (tmp_path / f"shard-{failing}.part").mkdir()
    with pytest.raises(SafetensorError):
        write_weights([(name, torch.zeros(4)) for name in older], tmp_path)
    torch.testing.assert_close(dict(weight_files.read_weights(tmp_path, older)), older, rtol=0, atol=0)


def test_a_save_that_lacks_a_tensor_or_a_files_end_raises(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {}}))
    names = write_weights([("a", torch.ones(4)), ("b", torch.ones(4).to(torch.float8_e4m3fn))], tmp_path)
    check_names(tmp_path, names)
    assert "quantization_config" in (tmp_path / "config.json").read_text()
    with pytest.raises(CheckpointError, match="lacks c, so it is not marked as complete"):
        check_names(tmp_path, [*names, "c"])
    os.truncate(file := tmp_path / "model.safetensors", file.stat().st_size - 1)
    with pytest.raises(Exception, match="not fully covered"):
        check_names(tmp_path, names)


def test_fsdp_starts_from_the_files_where_another_package_supplies_the_models_code(tmp_path):
    folder = make_family(tmp_path / "model", "bailing_moe_v2", 0)
    train = Train(model={"override_config": {"attn_implementation": "eager"}})
    arguments = "cpu", folder, train, 0, 1, str(tmp_path / "store"), []
    with started("cpu", "harness.computing_ranks.FsdpBesideTheBridgeRank", *arguments) as trainer:
        assert trainer.call("unlike", folder) == []


@pytest.mark.stack
@pytest.mark.long
@pytest.mark.parametrize(("kind", "release"), [("TorchTitan", "torchtitan-0.3.0"), ("Automodel", "automodel-0.7.0")])
def test_trainers_with_checkpointers_of_their_own_save_all_or_raise(checkpoints, tmp_path, monkeypatch, kind, release):
    monkeypatch.syspath_prepend(overlay(release))
    monkeypatch.setenv("PYTHONPATH", overlay(release), prepend=os.pathsep)

    def has_weights(name, ours):
        saver.call("save", tmp_path / name / "actor", ours)
        return any(path.suffix in (".distcp", ".safetensors") for path in (tmp_path / name).rglob("*"))

    folder = checkpoints("qwen3", tie_word_embeddings=kind == "Automodel")[0]
    with started("cpu", f"harness.other_savers.{kind}", folder) as saver:
        assert has_weights("stock", ours=False) == (kind == "Automodel")
        assert has_weights("ours", ours=True)
        saver.call("hide_a_weight")
        with pytest.raises(RemoteError, match=r"CheckpointError: .* lacks [\d,]+ weights"):
            has_weights("faulty", ours=True)
