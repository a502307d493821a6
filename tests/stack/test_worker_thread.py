"""Our code runs in verl's workers on an ordinary stack and on each worker's own GPU."""

import json
import os
import sys
from pathlib import Path

import pytest
from harness.own_thread import NEEDED_KIB, RECORD

import verl_sglang_fast
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised, tail
from verl_sglang_fast.portable.environment import portable_environment

TWO_WORKERS = """
import json, pathlib, ray
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from harness.own_thread import whereabouts
from verl_sglang_fast.cli.demo.job import ray_arguments
from verl_sglang_fast.glue.verl.remote import run_in_worker

@ray.remote
class LikeVerls(Worker):
    async def update_weights(self):
        pass

ray.init(**ray_arguments(2))
workers = RayWorkerGroup(RayResourcePool([2], max_colocate_count=1), RayClassWithInitArgs(LikeVerls)).workers
found = {
    "ours": ray.get([run_in_worker(worker, whereabouts) for worker in workers]),
    "rays": ray.get([worker.__ray_call__.remote(whereabouts) for worker in workers]),
}
pathlib.Path("found.json").write_text(json.dumps(found))
"""


@pytest.mark.stack
def test_a_call_has_the_workers_own_stack_and_gpu_where_rays_way_has_neither(tmp_path):
    with scratch_folder() as short:
        env = {**portable_environment("cpu"), "RAY_TMPDIR": short, "VERL_USE_EXTERNAL_MODULES": "harness.own_thread"}
        env |= {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0,1", RECORD: os.devnull}
        env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[1])
        with supervised([sys.executable, "-c", TWO_WORKERS], env, tmp_path / "log", tmp_path) as process:
            assert process.wait() == 0, tail(tmp_path / "log")
    found = json.loads((tmp_path / "found.json").read_text())
    assert sorted((call["gpu"], call["own_gpu"]) for call in found["ours"]) == [(0, 0), (1, 1)]
    assert min(call["stack_kib"] for call in found["ours"]) > NEEDED_KIB
    assert [(call["gpu"], call["stack_kib"]) for call in found["rays"]] == [(0, 0)] * 2


def test_nothing_enters_a_worker_in_rays_way():
    sources = Path(verl_sglang_fast.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "__ray_call__" in path.read_text()] == []
