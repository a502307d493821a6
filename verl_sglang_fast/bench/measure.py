"""The benchmark's trainer process. It is run as a module, in a folder that holds `model/config.json`."""

from __future__ import annotations

import os
import sys
from collections import deque
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from verl_sglang_fast.bench.arena import SYNCS, Arena, timed
from verl_sglang_fast.bench.results import Contender, SyncResults, say
from verl_sglang_fast.bench.server import HOST, Server
from verl_sglang_fast.options import DEFAULT_BUCKET_MB
from verl_sglang_fast.sender.trainer import Trainer

_SLEEPERS = ["kv_cache", "weights"]


def main(name: str, device: torch.device) -> SyncResults:
    model = Path("model").resolve()
    say("Starting two SGLang servers, with and without the host backup that verl forces")
    plain, backed_up = (Server(model, device.type, host_backup) for host_backup in (False, True))
    # Imported while the servers start.
    from verl_sglang_fast.bench import contenders
    from verl_sglang_fast.bench.trainer import MegatronModel

    os.environ.update(RANK="0", RAY_LOCAL_WORLD_SIZE="1")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    plain.wait_until_up()
    backed_up.wait_until_up()
    backed_up.client.release(_SLEEPERS)  # the card holds two copies of the model, not three

    say("Building the Megatron model")
    trainer = MegatronModel(model, device)
    arena = Arena(plain, trainer, device)
    found: dict[str, Contender] = {}

    def record(contender: str, result: Contender, bucket_mb: float | None = None) -> None:
        result.bucket_mb = bucket_mb
        print(contender, result)  # so that the log of a failed run has the figures so far
        if contender not in found or result.sync_s < found[contender].sync_s:
            found[contender] = result

    def time_ours(contender: str, path: str, source: Trainer, **options: Any) -> None:
        say(f"Timing {contender}")
        ours = contenders.our_adapter(path, model, plain, device.type)
        connect = partial(ours.connect, source, HOST, plain.port, None)
        record(contender, arena.measure(ours, connect, **options), DEFAULT_BUCKET_MB)

    def time_halves() -> None:
        exports.append(timed(lambda: deque(trainer.export(), maxlen=0), device))
        loads.append(arena.time_load_weights())

    exports: list[float] = []
    loads: list[float] = []
    time_ours("direct", "direct", Trainer(trainer.models, trainer.export), runs=21)
    # All three are bound by Python and drift with the host's load, so they take turns, and many.
    time_ours("stream", "stream", Trainer(trainer.models, trainer.export), after_each=time_halves, runs=61)
    print(f"{exports=} {loads=}")
    say("Offloading the Megatron model")
    time_ours("direct_offloaded", "direct", trainer.offload())
    record("host_to_device_copy", _plain_copy(*trainer.reload()))
    say("Timing flattened_bucket")
    for bucket_mb in (512, 2048):  # slime's default and verl's; the faster counts
        flattened = contenders.verl_adapter(contenders.FlattenedBucket, model, plain, device.type)
        flattened.bucket_bytes = bucket_mb << 20
        record("flattened_bucket", arena.measure(flattened, runs=5), bucket_mb)
    plain.stop()

    say("Timing stock verl")
    backed_up.client.resume(_SLEEPERS)
    arena = Arena(backed_up, trainer, device)
    stock = contenders.verl_adapter(contenders.ServerAdapter, model, backed_up, device.type)
    record(
        "stock",
        arena.measure(stock, runs=5, stock=True),
        stock.config.checkpoint_engine.update_weights_bucket_megabytes,
    )
    say("Timing one request per tensor")
    per_tensor = contenders.verl_adapter(contenders.PerTensor, model, backed_up, device.type)
    record("per_tensor", arena.measure_sample(per_tensor))
    backed_up.stop()

    say("Timing a device copy")
    record("device_copy", _plain_copy(torch.zeros_like(trainer.flat), trainer.flat))
    sizes = [spec.nbytes for spec in trainer.manifest]
    return SyncResults(
        model=name,
        device=torch.cuda.get_device_name() if device.type == "cuda" else "the CPU",
        versions={package: metadata.version(package) for package in ("verl", "sglang", "megatron-core", "torch")},
        tensors=len(sizes),
        model_bytes=sum(sizes),
        largest_tensor_bytes=max(sizes),
        export_alone_s=median(exports),
        load_weights_alone_s=median(loads),
        contenders={key: found[key] for key in _ORDER},
    )


_ORDER = (
    "per_tensor",
    "stock",
    "flattened_bucket",
    "stream",
    "direct",
    "device_copy",
    "direct_offloaded",
    "host_to_device_copy",
)


def _plain_copy(target: torch.Tensor, source: torch.Tensor) -> Contender:
    runs = [timed(lambda: target.copy_(source, non_blocking=True), target.device) for _ in range(SYNCS + 1)][1:]
    parts = zip(source.split(1 << 26), target.split(1 << 26), strict=True)
    exact = all(torch.equal(sent.to(target.device), arrived) for sent, arrived in parts)
    return Contender(median(runs), exact, sync_runs_s=runs)


if __name__ == "__main__":
    model_name, device_name = sys.argv[1:]
    Path("results.json").write_bytes(msgspec.json.encode(main(model_name, torch.device(device_name))))
