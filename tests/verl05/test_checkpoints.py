"""verl 0.5.0's real worker saves whole checkpoints, and resumes with the weights that it saved."""

import shutil

import pytest
from harness.processes import RemoteError

from verl05.cluster import cluster
from verl05.jobs import ACTOR, FAST, MEGATRON, tiny_job
from verl_sglang_fast.weight_files import read_headers

pytestmark = [pytest.mark.stack, pytest.mark.long]

STEP = [f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=2", f"{ACTOR}.optim.lr=1e-2"]
ALL = ["model", "optimizer", "extra"]


@pytest.mark.parametrize("mbridge", [False, True], ids=["verl's converter", "mbridge"])
def test_saving_and_resuming(checkpoints, tmp_path, mbridge):
    folders = checkpoints("qwen3")
    job = [*FAST, *tiny_job(offload=True), *STEP, f"{MEGATRON}.use_mbridge={mbridge}"]
    with cluster(folders, [*job, f"{ACTOR}.checkpoint.async_save=True"]) as ranks:
        (worker,) = ranks.workers
        worker.call("update_actor")
        worker.call("save", tmp_path / "0", ["model"])
        worker.call("save", tmp_path / "1", [*ALL, "hf_model"])
        assert read_headers(tmp_path / "1/huggingface").keys() == read_headers(folders[0]).keys()
        assert not (tmp_path / "0").exists()
        saved, a_step_later = worker.call("update_actor")
        assert saved != a_step_later

        worker.call("load", tmp_path / "1", ALL)
        worker.call("stop_learning")  # for one step, which writes the optimizer's copy of the weights over them
        assert worker.call("update_actor") == (saved, saved)
        assert worker.call("update_actor")[1] != saved

        with pytest.raises(RemoteError, match=r"has no \.metadata, so it is not marked as complete"):
            worker.call("save_to_a_full_disk", tmp_path / "2")

        if mbridge:  # as stock verl leaves it
            shutil.rmtree(tmp_path / "1/dist_ckpt")
        worker.call("load", tmp_path / "1", ["model"])
        worker.call("stop_learning")
        assert worker.call("update_actor") == (saved, saved)
