"""The benchmark's trainer process. It is run as a module, in a folder that holds `model/config.json`."""

from __future__ import annotations

import asyncio
import gc
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib import metadata
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import psutil
import torch
import torch.distributed as dist

from verl_sglang_fast.bench.meter import gpu_bytes_in_use, peak
from verl_sglang_fast.bench.results import PROGRESS_MARK, Contender, Results
from verl_sglang_fast.bench.server import HOST, Server, resident_bytes
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.sender import Trainer
from verl_sglang_fast.transport.checksum import differing
from verl_sglang_fast.transport.device import release_cached_memory, synchronize

_SYNCS, _SWITCHES, _SAMPLE = 7, 3, 200
_SLEEPERS = ["kv_cache", "weights"]


class Arena:
    """One server, one trainer, and the bits that a sync must leave in the server."""

    def __init__(self, server: Server, trainer: Any, device: torch.device) -> None:
        self._server = server
        self._trainer = trainer
        self._device = device
        self._loop = asyncio.new_event_loop()
        other = self._load(trainer.manifest, seed=1)
        self._expected = self._load(trainer.manifest, seed=0)
        self._loaded = differing(other, self._expected)

    def measure(self, adapter: Any, set_up: Callable[[], object] = lambda: None) -> Contender:
        """`set_up` is timed with the first sync."""
        verdicts = []

        def checked(work: Callable[[], object]) -> float:
            self._server.probe("poison", names=self._loaded)
            seconds = timed(work, self._device)
            verdicts.append(self._server.probe("checksum").digests == self._expected)
            return seconds

        def sync() -> None:
            self._loop.run_until_complete(adapter.update_weights(self._trainer.export()))

        def switch() -> None:
            self._loop.run_until_complete(adapter.release())
            self._loop.run_until_complete(adapter.resume(tags=["weights"]))
            sync()
            release_cached_memory(self._device)  # as verl does, before the KV cache wakes
            self._loop.run_until_complete(adapter.resume(tags=["kv_cache"]))

        processes = [psutil.Process(), *self._server.processes()]
        resident = resident_bytes(processes[:1]) + self._server.resident_at_launch
        first = timed(set_up, self._device) + checked(sync)
        syncs = [checked(sync) for _ in range(_SYNCS)]
        switches = [checked(switch) for _ in range(_SWITCHES)]
        found = Contender(median(syncs), all(verdicts), switch_s=median(switches), first_sync_s=first)
        found.sync_runs_s, found.switch_runs_s = syncs, switches
        found.extra_host_bytes = max(0, peak(lambda: resident_bytes(processes), switch) - resident)
        if self._device.type == "cuda":
            before = self._settled_gpu_bytes()
            found.extra_gpu_bytes = peak(gpu_bytes_in_use, sync) - before
            release_cached_memory(self._device)
            found.gpu_bytes_left = gpu_bytes_in_use() - before
        return found

    def measure_sample(self, adapter: Any) -> Contender:
        """Time evenly spaced tensors, and scale up. The export is left out."""
        manifest = self._trainer.manifest
        sample = manifest[:: -(-len(manifest) // _SAMPLE)]
        names = {spec.name for spec in sample}
        weights = [(name, tensor.detach().clone()) for name, tensor in self._trainer.export() if name in names]
        self._server.probe("poison", names=self._loaded)
        expected = self._load(sample, seed=0)
        self._server.probe("poison", names=self._loaded)
        seconds = timed(lambda: self._loop.run_until_complete(adapter.update_weights(weights)), self._device)
        exact = self._server.probe("checksum").digests == expected
        return Contender(seconds * len(manifest) / len(sample), exact, scaled=len(sample) < len(manifest))

    def time_load_weights(self) -> float:
        return median(self._server.probe("time_load", manifest=self._trainer.manifest).seconds for _ in range(_SYNCS))

    def _load(self, manifest: list[Any], seed: int) -> dict[str, bytes]:
        self._server.probe("load", manifest=manifest, seed=seed, tied=self._trainer.tied)
        return dict(self._server.probe("checksum").digests)

    def _settled_gpu_bytes(self) -> int:
        self._server.probe("poison")  # of nothing: any probe empties the engine's cache
        gc.collect()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        return gpu_bytes_in_use()


def timed(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started


def main(name: str, device: torch.device) -> Results:
    model = Path("model").resolve()
    _say("Starting two SGLang servers, with and without the host backup that verl forces")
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

    _say("Building the Megatron model")
    trainer = MegatronModel(model, device)
    arena = Arena(plain, trainer, device)
    found: dict[str, Contender] = {}

    def record(contender: str, result: Contender, bucket_mb: float | None = None) -> None:
        result.bucket_mb = bucket_mb
        print(contender, result)  # so that the log of a failed run has the figures so far
        if contender not in found or result.sync_s < found[contender].sync_s:
            found[contender] = result

    for path in ("direct", "stream"):
        _say(f"Timing {path}")
        ours = contenders.our_adapter(path, model, plain, device.type)
        connect = partial(ours.connect, Trainer(trainer.models, trainer.export), HOST, plain.port, None)
        record(path, arena.measure(ours, connect), Options().bucket_mb)
    _say("Timing the export and load_weights on their own")
    export_s = median(timed(lambda: deque(trainer.export(), maxlen=0), device) for _ in range(_SYNCS))
    load_s = arena.time_load_weights()
    _say("Timing flattened_bucket")
    for bucket_mb in (512, 2048):  # slime's default and verl's; the faster counts
        flattened = contenders.verl_adapter(contenders.FlattenedBucket, model, plain, device.type)
        flattened.bucket_bytes = bucket_mb << 20
        record("flattened_bucket", arena.measure(flattened), bucket_mb)
    plain.stop()

    _say("Timing stock verl")
    backed_up.client.resume(_SLEEPERS)
    arena = Arena(backed_up, trainer, device)
    stock = contenders.verl_adapter(contenders.ServerAdapter, model, backed_up, device.type)
    record("stock", arena.measure(stock), stock.config.checkpoint_engine.update_weights_bucket_megabytes)
    _say("Timing one request per tensor")
    record(
        "per_tensor", arena.measure_sample(contenders.verl_adapter(contenders.PerTensor, model, backed_up, device.type))
    )
    backed_up.stop()

    _say("Timing a device copy")
    record("device_copy", _device_copy(trainer.flat))
    sizes = [prod(spec.shape) * dtype_named(spec.dtype).itemsize for spec in trainer.manifest]
    return Results(
        model=name,
        device=torch.cuda.get_device_name() if device.type == "cuda" else "the CPU",
        versions={package: metadata.version(package) for package in ("verl", "sglang", "megatron-core", "torch")},
        tensors=len(sizes),
        model_bytes=sum(sizes),
        largest_tensor_bytes=max(sizes),
        export_alone_s=export_s,
        load_weights_alone_s=load_s,
        contenders={key: found[key] for key in _ORDER},
    )


_ORDER = ("per_tensor", "stock", "flattened_bucket", "stream", "direct", "device_copy")


def _device_copy(source: torch.Tensor) -> Contender:
    release_cached_memory(source.device)
    target = torch.zeros_like(source)
    runs = [timed(lambda: target.copy_(source), source.device) for _ in range(_SYNCS + 1)][1:]
    exact = all(map(torch.equal, source.split(1 << 26), target.split(1 << 26)))
    return Contender(median(runs), exact, sync_runs_s=runs)


def _say(text: str) -> None:
    print(f"\n{PROGRESS_MARK}{text}", flush=True)


if __name__ == "__main__":
    model_name, device_name = sys.argv[1:]
    Path("results.json").write_bytes(msgspec.json.encode(main(model_name, torch.device(device_name))))
