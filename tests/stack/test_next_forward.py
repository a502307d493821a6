"""After real optimizer steps, the engine holds the weights that the trainer's next forward pass uses."""

import pytest
from harness.cluster import Serve, Train, cluster
from harness.jobs import MEGATRON, OURS, ROLLOUT
from harness.processes import call_all
from safetensors.torch import load_file

from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import AGREEMENT, train

pytestmark = pytest.mark.stack

OVERLAP = {"override_ddp_config": {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 50_000}}
IN_THE_STEP = {"override_optimizer_config": {"overlap_param_gather_with_optimizer_step": True}}
STAGES = {"virtual_pipeline_model_parallel_size": 2, "override_ddp_config": {"overlap_param_gather": True}}


def megatron(**settings):
    return Train(kind="stepping_ranks.Megatron", **settings)


def fsdp(**settings):
    return Train(kind="stepping_ranks.Fsdp", **settings)


TRAINERS = {
    "overlapped gather": ("qwen3", 2, megatron(extra=OVERLAP)),
    "overlapped gather, offloaded": ("qwen3", 2, megatron(extra=OVERLAP, offload=True)),
    "overlapped gather of experts, and a router bias": ("moonlight", 4, megatron(ep=2, extra=OVERLAP, offload=True)),
    "gather begun in the step": ("qwen3", 4, megatron(pp=2, extra=STAGES, optimizer=IN_THE_STEP)),
    "no distributed optimizer": ("qwen3", 2, megatron(extra={"use_distributed_optimizer": False})),
    "fsdp2 left unsharded": ("qwen3", 2, fsdp(extra={"reshard_after_forward": False})),
    "fsdp2 offloaded": ("qwen3", 2, fsdp(offload=True)),
}


def check_sync(ranks, folder):
    """The sync comes first, since asking the trainer would finish any gather."""
    folder.mkdir()
    call_all(ranks.engines, "sleep_and_wake")
    call_all(ranks.trainers, "sync")
    call_all(ranks.trainers, "save_next_forwards_weights", folder)
    call_all(ranks.engines, "load_reference", folder)
    assert call_all(ranks.engines, "wrong", folder) == [[]] * len(ranks.engines)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("case", TRAINERS)
def test_both_paths_give_the_weights_of_the_next_forward_pass(checkpoints, tmp_path, case):
    architecture, size, trainer = TRAINERS[case]
    with cluster(checkpoints(architecture), size, trainer, Serve(tp=2)) as ranks:
        before = load_file(ranks.folders[0] / "model.safetensors")
        for path in ("direct", "stream"):
            ranks.connect(path=path)
            for mini_batches in (1, 2):
                call_all(ranks.trainers, "step", mini_batches)
                after = check_sync(ranks, tmp_path / f"{path}{mini_batches}")
                matrices = [name for name in before if before[name].dim() == 2 or "e_score" in name]
                assert [name for name in matrices if after[name].equal(before[name].to(after[name].dtype))] == []
                before = after


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_gpu_an_overlapped_gather_over_nccl(checkpoints, tmp_path, offload):
    with cluster(checkpoints("qwen3"), 2, megatron(extra=OVERLAP, offload=offload), Serve(tp=2), "cuda") as ranks:
        ranks.connect(path="direct")
        for step in "12":
            call_all(ranks.trainers, "step", 2)
            check_sync(ranks, tmp_path / step)


@pytest.mark.gpu
def test_gpu_writes_that_are_queued_on_another_stream(checkpoints):
    with cluster(checkpoints("qwen3"), 1, megatron(), Serve(), "cuda") as ranks:
        a, b = ranks.folders
        ranks.connect(path="direct")
        ranks.sync(a)
        ranks.trainers[0].call("train_late_on_another_stream", b)
        ranks.trainers[0].call("sync_at_once")
        assert ranks.engines[0].call("wrong", b) == []


def test_a_backward_pass_and_its_step_in_separate_calls(checkpoints, tmp_path):
    """A gather between the two would be taken for the one after the step, and leave the replicas unequal."""
    with cluster(checkpoints("qwen3"), 2, megatron(extra=OVERLAP), Serve(tp=2)) as ranks:
        ranks.connect(path="direct")
        call_all(ranks.trainers, "step_in_two_calls")
        check_sync(ranks, tmp_path / "stepped")


@pytest.mark.long
def test_a_job_with_an_overlapped_gather(tmp_path):
    overrides = [
        *job.overrides("sglang_fast", "cpu", steps=3, ranks=2),
        *(f"+{MEGATRON}.override_ddp_config.overlap_{what}=True" for what in ("grad_reduce", "param_gather")),
        *(f"{MEGATRON}.param_offload=True", f"{ROLLOUT}.tensor_model_parallel_size=1", f"{OURS}.sleep=drop"),
    ]
    steps = train(overrides, "cpu", tmp_path / "log")
    print([step[AGREEMENT] for step in steps])
    assert [step["sglang_fast/path"] for step in steps] == [2] * 3
    assert min(step[AGREEMENT] for step in steps) > 0.97
