"""verl's workers, each in a process of its own, and the oracle that judges what they sync."""

import multiprocessing
import os
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil
from harness.portable.verl05 import verl05_environment
from harness.processes import Remote, call_all, started

multiprocessing.set_forkserver_preload(["verl05.preload"])


@dataclass
class Cluster:
    workers: list
    folders: list

    def all(self, method, *args):
        return call_all(self.workers, method, *args)

    def sync(self, folder):
        """Put these weights in the trainer and enter the manager. The last sleep has destroyed the engine's."""
        self.all("train", folder)
        outcomes = self.all("enter", folder)
        self.engines = [rank for found, _ in outcomes for rank in found]
        assert [rank["wrong"] for rank in self.engines] == [[]] * len(self.workers), self.engines
        return outcomes[0][1]

    def sync_a_b_a(self):
        """The path of each sync, and whether it was proved."""
        a, b = self.folders
        timings = [self.sync(folder) for folder in (a, b, a)]
        assert all(timing["reshard"] > timing["sglang_fast/sync_s"] > 0 for timing in timings)
        return [(timing["sglang_fast/path"], timing["sglang_fast/proved"]) for timing in timings]


def fork_server():
    environment = verl05_environment()
    with mock.patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()
    return forkserver._forkserver


@contextmanager
def in_a_worker_process(kind):
    fork_server()
    with started("cpu", kind) as remote:
        yield remote


@contextmanager
def cluster(folders, overrides, ranks=1, kind="Worker"):
    overrides = [*overrides, f"trainer.n_gpus_per_node={ranks}"]
    server, workers = fork_server(), []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model").symlink_to(folders[0])
        try:
            for rank in range(ranks):
                env = {
                    **dict.fromkeys(("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES"), str(rank)),
                    **{"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
                    "DIST_INIT_METHOD": f"file://{scratch}/store?rank={rank}&world_size={ranks}",
                }
                workers.append(
                    Remote("cpu", f"verl05.worker.{kind}", scratch, overrides, server._forkserver_address, env=env)
                )
            for worker in workers:
                worker.result()
            yield Cluster(workers, folders)
        finally:
            for process in psutil.Process(server._forkserver_pid).children(recursive=True):  # SGLang's too
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            for worker in workers:
                worker.process.join()
