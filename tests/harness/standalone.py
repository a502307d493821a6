"""Trainer ranks, and replicas that share no GPU with them, driven as verl's `CheckpointEngineManager` drives them."""

import multiprocessing
import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

from harness.cluster import SMALL_BUCKET_MB
from harness.processes import Remote, call_all
from verl_sglang_fast.options import Options
from verl_sglang_fast.portable.environment import RUN_ID


def join(trainers, workers):
    arguments = trainers[0].call("topology", len(trainers), call_all(trainers + workers, "prepare"))
    for remote, own in zip(trainers + workers, arguments, strict=True):
        remote.start("join", own)
    for remote in trainers + workers:
        remote.result()


@dataclass
class Standalone:
    trainers: list
    all_workers: list
    all_engines: list
    engine_size: int
    folders: list

    def make_engines(self, backend):
        for remote in self.trainers + self.all_workers:
            remote.start("make_engine", backend, remote is self.trainers[0])
        for remote in self.trainers + self.all_workers:
            remote.result()

    def connect(self, **options):
        self.make_engines("sglang_fast")
        call_all(self.trainers, "attach")
        call_all(self.all_workers, "attach", self.engine_size, Options(**{"bucket_mb": SMALL_BUCKET_MB, **options}))
        self.join()

    def join(self, *replicas):
        """Those replicas, or all."""
        members = [n for n in range(len(self.all_workers)) if not replicas or n // self.engine_size in replicas]
        self.workers, self.engines = [self.all_workers[n] for n in members], [self.all_engines[n] for n in members]
        join(self.trainers, self.workers)

    def sync(self, folder):
        call_all(self.trainers, "train", folder)
        reports = call_all(self.trainers + self.workers, "sync")[len(self.trainers) :]
        wrong = call_all(self.engines, "wrong", folder)
        assert wrong == [[]] * len(self.engines), wrong
        assert len(set(reports)) == 1
        return reports[0]

    def everywhere(self, method, *args):
        (result,) = set(call_all(self.trainers + self.workers, method, *args))
        return result

    def update(self, beside_requests=False):
        """The calls of the driver. Returns the report."""
        way = self.everywhere("stage")
        if way == "DELTA":
            call_all(self.workers, "execute", "commit", False)
            if self.everywhere("execute", "confirm"):
                return self.everywhere("report")
        if not (way == "WHOLE" and beside_requests and self.everywhere("execute", "sync_beside_requests")):
            call_all(self.trainers + self.workers, "sync")
        self.everywhere("execute", "remember")
        return self.everywhere("report")

    def wrong(self, folder):
        """The engines' tensors that differ from those of the trainer's next forward pass, which it saves there."""
        folder.mkdir(exist_ok=True)
        call_all(self.trainers, "save_next_forwards_weights", folder)
        call_all(self.engines, "load_reference", folder)
        return [name for names in call_all(self.engines, "wrong", folder) for name in names]

    def sync_b_a_b(self):
        a, b = self.folders
        return [(report.path, report.proved) for report in map(self.sync, (b, a, b))]


@contextmanager
def standalone(folders, ranks, train, replicas, serve, device="cpu", hosts=None):
    """`hosts` has an environment for each trainer rank, and then for each rollout rank."""
    with ExitStack() as stack:
        scratch, run, numbers = stack.enter_context(tempfile.TemporaryDirectory()), secrets.token_hex(8), count()

        def next_gpu():
            # NCCL accepts several ranks on one GPU only if it takes them for different hosts.
            number, master = next(numbers), hosts[0]["TEST_ADDRESS"] if hosts else "127.0.0.1"
            env = {"NCCL_HOSTID": f"rank{number}", "NCCL_IB_DISABLE": "1", "MASTER_ADDR": master, RUN_ID: run}
            return env | (hosts[number] if hosts else {})

        def start(kind, env, *args):
            remote = Remote(device, f"harness.{kind}Rank", *args, env=env)
            stack.callback(remote.stop)
            return remote

        trainers, workers, engines = [], [], []
        for rank in range(ranks):
            env = next_gpu() | {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
            kind = train.kind.replace("trainer_rank", "standalone_ranks")
            trainers.append(start(kind, env, device, folders[0], train, rank, ranks, f"{scratch}/trainer", []))
        for replica in range(replicas):
            pipes = [multiprocessing.Pipe() for _ in range(serve.tp)]
            for inside, (_, door) in enumerate(pipes):
                env, doors = next_gpu(), [] if inside else [ours for ours, _ in pipes]
                workers.append(start("standalone_ranks.Rollout", env, folders[0], train.quantizes, doors))
                store = f"{scratch}/engine{replica}"
                engines.append(start(serve.kind, env | serve.env, device, folders[0], serve, inside, store, door))
        for remote in trainers + workers + engines:
            remote.result()
        for folder in folders:
            call_all(engines, "load_reference", folder)
        yield Standalone(trainers, workers, engines, serve.tp, folders)
