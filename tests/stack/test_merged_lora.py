"""Merged LoRA under the oracle, whose reference is the trainer's own merge."""

import pytest
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster
from harness.processes import call_all
from harness.standalone import standalone
from safetensors.torch import load_file

pytestmark = pytest.mark.stack

long = pytest.mark.long
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
MLA = ["linear_q_proj", "linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"]
FSDP_LORA = {"lora_rank": 8, "lora": {"merge": True}}
OUTSIDE_THE_EXPERTS = {**FSDP_LORA, "target_modules": ["o_proj"]}


def megatron(kind="stepping_ranks.Megatron", lora=(), rate=0.02, **layout):
    targets = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", *MLA]
    lora = {"type": "lora", "rank": 32, "alpha": 20, "merge": True, "target_modules": targets, **dict(lora)}
    return Train(kind=kind, model={"lora": lora}, rate=rate, **layout)


LAYOUTS = {
    "tp2 ep2": ("deepseek-v3", 2, megatron(tp=2, ep=2), Serve(2), []),
    "transformer engine's layers": ("deepseek-v3", 2, megatron("real_te.SteppingMegatron", tp=2, ep=2), Serve(2), long),
    "one rank": ("moonlight", 1, megatron(), Serve(), long),
    "dense, to two replicas": ("qwen3", 2, megatron(tp=2, etp=2), Serve(), long),
    "canonical": (
        "qwen3",
        2,
        megatron(
            tp=2,
            etp=2,
            lora={
                "type": "canonical_lora",
                "target_modules": [
                    "linear_q",
                    "linear_k",
                    "linear_v",
                    "linear_proj",
                    "linear_fc1_up",
                    "linear_fc1_gate",
                    "linear_fc2",
                ],
            },
        ),
        Serve(2),
        long,
    ),
    "offloaded stages": ("qwen3-moe", 2, megatron(pp=2, offload=True), Serve(2, ep=2), long),
    "an adapter for each expert, etp2": (
        *("moonlight", 4, megatron(tp=2, ep=2, etp=2, lora={"share_expert_adapters": False}), Serve(2), long),
    ),
}


def sync_twice(ranks, tmp_path):
    ranks.connect(bucket_mb=SMALL_BUCKET_MB)
    before = load_file(ranks.folders[0] / "model.safetensors")
    for step in "AB":
        (folder := tmp_path / step).mkdir()
        call_all(ranks.trainers, "step", 2)
        call_all(ranks.trainers, "save_next_forwards_weights", folder)
        after = load_file(folder / "model.safetensors")
        changed = [name for name in before if not before[name].equal(after[name])]
        assert any("o_proj" in name for name in changed) and not any("norm" in name for name in changed)
        before = after
        call_all(ranks.engines, "load_reference", folder)
        yield ranks.sync_expecting(folder).path


@DEVICES
@pytest.mark.parametrize("layout", [pytest.param(name, marks=case[-1]) for name, case in LAYOUTS.items()])
def test_megatron_merges_in_the_copy(checkpoints, tmp_path, layout, device):
    architecture, *sides, _ = LAYOUTS[layout]
    with cluster(checkpoints(architecture), *sides, device) as ranks:
        paths = list(sync_twice(ranks, tmp_path))
        assert (paths, ranks.trainers[0].call("warnings")) == (["direct"] * 2, [])


@long
@DEVICES
def test_deltas_carry_the_merged_weights_to_engines_apart(checkpoints, tmp_path, device):
    train = megatron("standalone_ranks.Megatron", rate=1e-5, tp=2, ep=2)
    with standalone(checkpoints("moonlight"), 2, train, 2, Serve(), device) as job:
        job.connect(path="direct", bucket_mb=1 / 4)
        assert job.update().proved
        for _ in range(2):
            call_all(job.trainers, "step", 1)
            assert job.update().changed > 0
            assert job.wrong(tmp_path) == []


@long
@pytest.mark.parametrize(
    ("architecture", "model"),
    [("qwen3", FSDP_LORA), ("qwen3-moe", OUTSIDE_THE_EXPERTS), ("moonlight", OUTSIDE_THE_EXPERTS)],
    ids=["qwen3", "qwen3-moe", "moonlight"],
)
def test_fsdp2_streams_its_merged_weights(checkpoints, tmp_path, architecture, model):
    with cluster(checkpoints(architecture), 2, Train(kind="feature_ranks.FsdpLora", model=model), Serve(2)) as ranks:
        assert list(sync_twice(ranks, tmp_path)) == ["stream"] * 2
