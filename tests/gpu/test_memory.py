"""The budget against a real card. These need the whole GPU, of 80 GB or more; run them with -s to see the figures."""

import re
import threading
from dataclasses import dataclass

import pytest
import torch
from harness.jobs import ACTOR, OFFLOADED, ROLLOUT
from harness.processes import started

from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import AGREEMENT, train
from verl_sglang_fast.cli.supervisor import Failed
from verl_sglang_fast.memory.job import GIB

pytestmark = [pytest.mark.gpu, pytest.mark.stack, pytest.mark.long]

# 2.5B parameters and 512 KiB of KV cache a token, so that a batch which is quick to train on overfills the card.
SHAPES = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 4096,
    "initializer_range": 0.02,
}
SEQUENCES, PROMPT, RESPONSE = 256, 1024, 32
OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|cannot wake|cannot fit|ALLOC_FAILED")


SERVED = {
    "Moonlight-16B": {},
    "Qwen3-30B-A3B": {},
    "hybrid": {"num_hidden_layers": 48, "num_experts": 64},  # Qwen3-Next-80B with an eighth of its experts
    "windowed": {"num_hidden_layers": 24, "num_local_experts": 32},  # gpt-oss-20b
}


@pytest.mark.parametrize("name", SERVED)
def test_the_prediction_is_what_sglang_allocates(name, tmp_path):
    with started("cuda", "harness.sized_server.SizedServer", name, tmp_path, SERVED[name]) as remote:
        predicted, allocated = remote.call("predicted_and_allocated")
    print(f"\n{name}: predicted {predicted}, allocated {allocated}")
    assert predicted == pytest.approx(allocated, rel=0.02)


def test_dp_attention_multiplies_mlas_cache_as_predicted(tmp_path):
    held = []
    for groups in (1, 2):
        (scratch := tmp_path / str(groups)).mkdir()
        with started("cuda", "harness.sized_server.SizedServer", "Moonlight-16B", scratch) as remote:
            predicted, allocated = remote.call("two_ranks", groups)
        print(f"\nFinding: {groups} groups: predicted {predicted}, allocated {allocated}")
        assert predicted == pytest.approx(allocated, rel=0.02)
        held.append(groups * allocated["tokens"])
    assert held[1] > 1.7 * held[0]


@dataclass
class Run:
    fraction: float
    kv_gib: float | None
    """None if it ran out of memory."""


@pytest.fixture(scope="module")
def tight_job(tmp_path_factory):
    import pyarrow.parquet

    from verl_sglang_fast.cli.demo.task import write_prompts
    from verl_sglang_fast.portable.tiny_models import make_checkpoint

    folder = tmp_path_factory.mktemp("tight")
    with torch.device("cuda"):
        make_checkpoint(folder, "qwen3", **SHAPES)
    torch.cuda.empty_cache()
    write_prompts(folder / "prompts.parquet", 2 * SEQUENCES)
    rows = pyarrow.parquet.read_table(folder / "prompts.parquet").to_pylist()
    for row in rows:
        row["prompt"][0]["content"] = row["prompt"][0]["content"].ljust(PROMPT - 4, ".")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "prompts.parquet")
    return [
        *(o for o in job.overrides("sglang_fast", "cuda", steps=3) if "max_total_tokens" not in o),
        f"actor_rollout_ref.model.path={folder}",
        f"data.train_files={folder}/prompts.parquet",
        f"data.train_batch_size={SEQUENCES // 2}",
        f"data.max_prompt_length={PROMPT}",
        f"data.max_response_length={RESPONSE}",
        f"{ACTOR}.ppo_mini_batch_size={SEQUENCES // 2}",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=8",
        f"{ACTOR}.optim.lr=1e-6",
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=8",
        f"{ROLLOUT}.n=2",
        f"{ROLLOUT}.max_num_seqs={SEQUENCES}",
        f"{ROLLOUT}.ignore_eos=True",
        f"{ROLLOUT}.enforce_eager=False",
        f"+{ROLLOUT}.engine_kwargs.sglang.disable_radix_cache=True",  # or a group would share its prompt's cache
    ]


def three_steps(overrides, log):
    used, done = [], threading.Event()

    def sample():
        while not done.wait(0.05):
            used.append(torch.cuda.device_memory_used(0))

    def watch():
        if found := OUT_OF_MEMORY.search(log.read_text(errors="replace")):
            raise MemoryError(found[0])

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        steps = train(overrides, "cuda", log, watch=watch)
    except (MemoryError, Failed):
        with pytest.raises(MemoryError):
            watch()
        steps = None
    finally:
        done.set()
        sampler.join()
    text = log.read_text(errors="replace")
    print(
        *re.findall(r"(?:gpu_memory_utilization: .* free|KV cache: |generation, |sleep: |SGLang took).*", text),
        sep="\n",
    )
    print(f"{'finished' if steps else 'ran out of memory'}; at most {max(used) / GIB:.2f} GiB were in use")
    if steps is None:
        return Run(0, None)
    assert len(steps) == 3 and min(step[AGREEMENT] for step in steps) > 0.9
    fraction = re.search(r"gpu_memory_utilization: ([\d.]+) of .* \((auto: the most that fits|yours)", text)[1]
    return Run(float(fraction), float(re.search(r"and ([\d.]+) GiB for KV cache", text)[1]))


def test_auto_survives_with_the_trainer_offloaded(tight_job, tmp_path):
    assert three_steps([*tight_job, *OFFLOADED], tmp_path / "log").kv_gib


def test_auto_survives_with_the_trainer_resident_and_is_near_the_best(tight_job, tmp_path):
    """Here Adam's state appears after the KV cache was sized, and stays."""
    best = auto = three_steps(tight_job, tmp_path / "auto.log")
    assert auto.kv_gib
    while (fraction := round(best.fraction + 0.03, 3)) <= 1:
        tried = three_steps([*tight_job, f"{ROLLOUT}.gpu_memory_utilization={fraction}"], tmp_path / f"{fraction}.log")
        if tried.kv_gib is None:
            break
        best = tried
    assert auto.kv_gib >= 0.9 * best.kv_gib
