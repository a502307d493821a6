"""Trainer ranks and engine ranks, each in a process of its own, and the oracle that judges a sync."""

import multiprocessing
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from harness.processes import Remote, call_all
from verl_sglang_fast.options import Options

SMALL_BUCKET_MB = 1 / 32  # smaller than the embedding, so there are many rounds and some chunked tensors


@dataclass
class Train:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    offload: bool = False
    offload_mode: str = "flags"
    """The option `offload`."""
    expandable: bool = False
    quantizes: bool = False
    traced: bool = True
    rate: float = 1e-3
    kind: str = "trainer_rank.Megatron"
    transformer: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)


@dataclass
class Serve:
    tp: int = 1
    ep: int = 1
    kind: str = "engine_rank.Engine"
    env: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)


@dataclass
class Cluster:
    trainers: list
    engines: list
    engine_size: int
    folders: list

    def connect(self, **options):
        call_all(self.trainers, "connect", self.engine_size, Options(**options))

    def sync(self, folder):
        """Put these weights in the trainer, destroy the engine's, sync, and hold the engine to the oracle."""
        call_all(self.trainers, "train", folder)
        return self.sync_expecting(folder)

    def sync_expecting(self, folder):
        call_all(self.engines, "sleep_and_wake")
        reports = call_all(self.trainers, "sync")
        wrong = call_all(self.engines, "wrong", folder)
        assert wrong == [[]] * len(self.engines), wrong
        assert len(set(reports)) == 1
        return reports[0]

    def sync_a_b_a(self):
        a, b = self.folders
        return [self.sync(folder) for folder in (a, b, a)]

    def check_both_paths(self, bucket_mb=SMALL_BUCKET_MB):
        self.connect(path="direct", bucket_mb=bucket_mb)
        direct = self.sync_a_b_a()
        assert [(report.path, report.proved) for report in direct] == [("direct", True), *[("direct", False)] * 2]
        assert max(call_all(self.trainers, "ring_bytes")) <= 2 * bucket_mb * 2**20

        self.connect(path="stream", bucket_mb=bucket_mb)
        stream = self.sync_a_b_a()
        assert [report.path for report in stream] == ["stream"] * 3
        assert call_all(self.trainers, "warnings") == [[]] * len(self.trainers)
        return direct[-1].nbytes / stream[-1].nbytes


@contextmanager
def cluster(folders, ranks, train, serve, device="cpu", hosts=None):
    """`hosts` gives each rank's environment on a host of its own making."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        pipes = [multiprocessing.Pipe() for _ in range(ranks)]
        trainers, engines = [], []
        for rank in range(ranks):
            replica, inside = divmod(rank, serve.tp)
            doors = [ours for ours, _ in pipes[rank : rank + serve.tp]] if inside == 0 else []
            # NCCL accepts several ranks on one GPU only if it takes them for different hosts.
            env = {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
            env |= {"WORLD_SIZE": str(ranks), **(hosts[rank] if hosts else {})}
            trainer = (device, folders[0], train, rank, ranks, f"{scratch}/trainer", doors)
            engine = (device, folders[0], serve, inside, f"{scratch}/engine{replica}", pipes[rank][1])
            trainers.append(Remote(device, f"harness.{train.kind}Rank", *trainer, env=env))
            stack.callback(trainers[-1].stop)
            engines.append(Remote(device, f"harness.{serve.kind}Rank", *engine, env=env | serve.env))
            stack.callback(engines[-1].stop)
        for remote in trainers + engines:
            remote.result()
        for folder in folders:
            call_all(engines, "load_reference", folder)
        yield Cluster(trainers, engines, serve.tp, folders)
