"""The oracle on a GPU: CUDA IPC, NCCL and the proof's memory."""

import pytest
import torch
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster

pytestmark = [pytest.mark.gpu, pytest.mark.stack]


@pytest.mark.parametrize("offload", [False, True])
def test_the_proof_fits_the_budgets_sync_buffers(checkpoints, offload):
    """It needs the card to itself."""
    bucket_mb, embedding_mb = 64, 256
    folders = checkpoints("qwen3", vocab_size=1 << 15, hidden_size=1 << 12)
    with cluster(folders, 1, Train(offload=offload), Serve(), "cuda") as ranks:
        ranks.connect(path="direct", bucket_mb=bucket_mb, verify_every=1)
        ranks.sync(ranks.folders[0])  # loads the kernels
        extra = ranks.trainers[0].call("extra_gpu_bytes_in_a_sync")
    print(f"the proof took {extra >> 20} MiB")
    assert embedding_mb << 20 < extra <= (4 * bucket_mb + 3 * embedding_mb) << 20


def test_engine_reads_a_resident_trainer_in_place(checkpoints):
    with cluster(checkpoints("deepseek-v3"), 1, Train(), Serve(), "cuda") as ranks:
        ranks.check_both_paths()
        ranks.connect(path="direct")
        ranks.sync_a_b_a()
        assert ranks.trainers[0].call("ring_bytes") == 0


@pytest.mark.parametrize("train", [Train(expandable=True), Train(offload=True)], ids=["expandable", "offloaded"])
def test_memory_that_cannot_be_shared_goes_through_the_ring(checkpoints, train):
    with cluster(checkpoints("moonlight"), 1, train, Serve(), "cuda") as ranks:
        ranks.connect(path="direct", bucket_mb=SMALL_BUCKET_MB)
        ranks.sync_a_b_a()
        assert ranks.trainers[0].call("ring_bytes") > 0


@pytest.mark.parametrize(
    "train",
    [
        Train(tp=2, pp=2, ep=2),
        Train(tp=2, ep=2, etp=2, offload=True, expandable=True),
        Train(kind="trainer_rank.Fsdp", offload=True),
    ],
    ids=["resident", "offloaded", "fsdp2"],
)
def test_four_nccl_ranks(checkpoints, train):
    architecture = "qwen3-moe" if "Fsdp" in train.kind else "deepseek-v3"
    with cluster(checkpoints(architecture), 4, train, Serve(tp=4, ep=2), "cuda") as ranks:
        ranks.check_both_paths()


def test_host_tensors_and_one_far_above_the_bucket_reach_an_engine_that_names_its_gpu_by_uuid(checkpoints):
    folders = checkpoints("qwen3", vocab_size=1 << 18)  # an embedding of 64 MiB
    by_uuid = {"CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(0).uuid}"}
    with cluster(folders, 1, Train(), Serve(env=by_uuid), "cuda") as ranks:
        ranks.trainers[0].call("export_norms_from_the_host")
        ranks.connect(path="stream", bucket_mb=8)
        ranks.sync_a_b_a()
        before = ranks.engines[0].call("reserved", True)
        ranks.trainers[0].call("sync")
        assert ranks.engines[0].call("reserved") <= before
