"""The benchmark's trainer process. It is run as a module, in a folder that holds `model/config.json`."""

from __future__ import annotations

import json
import os
import sys
from collections import deque
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from verl_sglang_fast.cli.bench.arena import SYNCS, Arena, timed
from verl_sglang_fast.cli.bench.meter import card_name
from verl_sglang_fast.cli.bench.results import Contender, Fp8Results, MergedResults, StockResults, SyncResults
from verl_sglang_fast.cli.bench.server import Server
from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.glue.verl09.fixes.heap import freeze_heap
from verl_sglang_fast.options import DEFAULT_BUCKET_MB
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport.device import release_cached_memory
from verl_sglang_fast.versions import imported_version

_SLEEPERS = ["kv_cache", "weights"]
_PACKAGES = ("verl", "sglang", "megatron-core", "torch", "torch-memory-saver")
_UNKNOWN_TO_VERL = ["kv_a_proj_with_mqa", "kv_b_proj"]
"""Stock verl does not quantize these, so its engine must hold them in bf16, or its first sync would fail."""
_ORDER = (
    "per_tensor",
    "stock",
    "flattened_bucket",
    "stream",
    "direct",
    "device_copy",
    "stock_offloaded",
    "direct_offloaded",
    "host_to_device_copy",
)


class Bench:
    def __init__(self, device: torch.device, part: str) -> None:
        fp8 = part == "fp8"
        self._rollout = {"quantization": "fp8"} if fp8 else {}
        self.found: dict[str, Contender] = {}
        self.exports: list[float] = []
        self.loads: list[float] = []
        self._device = device
        self._model = Path("model").resolve()
        report_progress("Starting SGLang")
        stocks, ours = (_in_fp8(_UNKNOWN_TO_VERL), _in_fp8([])) if fp8 else ({}, {})
        self._backed_up = Server(self._model, device.type, host_backup=True, **stocks)
        self._plain = Server(self._model, device.type, host_backup=False, **ours) if part != "stock" else None
        # Imported while the servers start.
        from verl_sglang_fast.cli.bench import contenders
        from verl_sglang_fast.cli.bench.trainer import MegatronModel

        freeze_heap()  # as a job's workers do
        self._contenders = contenders
        os.environ.update(RANK="0", RAY_LOCAL_WORLD_SIZE="1")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        if self._plain is not None:
            self._plain.wait_until_up()
        self._backed_up.wait_until_up()
        # The card holds two copies of the model, not three. This is also stock's first sleep, which is never timed.
        self._backed_up.client.release(_SLEEPERS)
        report_progress("Building the Megatron model")
        self.trainer = MegatronModel(self._model, device, merges_lora=part == "merged")

    def time_merged(self) -> None:
        """LoRA on all linear layers. The reference is the bridge's own merge, through SGLang's own loader."""
        server = self._plain
        assert server is not None
        arena = self._merged_arena(server)
        source = Trainer(self.trainer.models, self.trainer.export)
        self._time_path(arena, "direct", "direct", source, runs=21)
        self._time_path(arena, "stream", "stream", source, runs=3)
        self._time_device_copy()
        report_progress("Timing stock verl")
        self._backed_up.client.resume(_SLEEPERS)
        stock = self._adapter(self._contenders.ServerAdapter, self._backed_up)
        self._record("stock", self._merged_arena(self._backed_up).measure(stock, runs=3, stock=True))
        self._backed_up.stop()

    def time_ours(self) -> None:
        """And slime's method, which also needs no host backup."""
        server = self._plain
        trainer = self.trainer
        device = self._device
        assert server is not None
        arena = Arena(server, trainer, device)
        time_path = partial(self._time_path, arena)

        def time_halves() -> None:
            self.exports.append(timed(lambda: deque(trainer.export(), maxlen=0), device))
            self.loads.append(arena.time_load_weights())

        time_path("direct", "direct", Trainer(trainer.models, trainer.export), runs=21)
        if self._rollout:
            time_path("stream", "stream", Trainer(trainer.models, trainer.export), runs=5)
        else:
            # All three are bound by Python and drift with the host's load, so they take turns, and many.
            time_path("stream", "stream", Trainer(trainer.models, trainer.export), after_each=time_halves, runs=61)
            print(f"exports={self.exports} loads={self.loads}")
        report_progress("Offloading the Megatron model")
        with trainer.offloaded() as offloaded:
            time_path("direct_offloaded", "direct", offloaded, offloaded=True)
            trainer.reload()
            self._record("host_to_device_copy", _plain_copy(trainer.flat, vars(trainer.flat)["cpu_data"]))
        for bucket_mb in () if self._rollout else (512, 2048):  # slime's default and verl's; the faster counts
            report_progress("Timing flattened_bucket")
            flattened = self._adapter(self._contenders.FlattenedBucket, server)
            flattened.bucket_bytes = bucket_mb << 20
            self._record("flattened_bucket", arena.measure(flattened, runs=5), bucket_mb)
        self._time_device_copy()

    @torch.no_grad()  # verl's quantizer for the CPU raises otherwise
    def time_stock(self, per_tensor: bool) -> None:
        report_progress("Timing stock verl, offloaded")
        server = self._backed_up
        server.client.resume(_SLEEPERS)
        arena = Arena(server, self.trainer, self._device)
        if self._rollout:
            os.environ["SGLANG_FP8_IGNORED_LAYERS"] = ",".join(_UNKNOWN_TO_VERL)
        stock = self._adapter(self._contenders.ServerAdapter, server)
        bucket_mb = stock.config.checkpoint_engine.update_weights_bucket_megabytes
        # Offloaded first. Stock shares the whole buffer again for each tensor, PyTorch chains those references, and
        # to free the chain of ten resident syncs overflows the stack.
        self.trainer.offload(as_stock=True)
        self._record("stock_offloaded", arena.measure(stock, runs=5, stock=True, offloaded=True), bucket_mb)
        report_progress("Timing stock verl")
        self.trainer.reload()
        self._record("stock", arena.measure(stock, runs=5, stock=True), bucket_mb)
        if per_tensor:
            report_progress("Timing one request per tensor")
            self._record("per_tensor", arena.measure_sample(self._adapter(self._contenders.PerTensor, server)))
        server.stop()

    def _time_path(self, arena: Arena, contender: str, path: str, source: Trainer, **options: Any) -> None:
        report_progress(f"Timing {contender}")
        server = self._plain
        device = self._device
        assert server is not None
        ours = self._contenders.our_adapter(path, self._model, server, device.type, **self._rollout)
        connect = partial(self._contenders.connect, ours, source, server)
        head_start_s = timed(partial(self._contenders.head_start, ours, source, device), device)
        found = arena.measure(ours, connect, **options)
        found.head_start_s = head_start_s
        self._record(contender, found, DEFAULT_BUCKET_MB)

    def _time_device_copy(self) -> None:
        """Into the memory of our server, which ends."""
        assert self._plain is not None
        self._plain.stop()
        report_progress("Timing a device copy")
        self._record("device_copy", _plain_copy(torch.zeros_like(self.trainer.flat), self.trainer.flat))
        release_cached_memory(self._device)

    def _merged_arena(self, server: Server) -> Arena:
        arena = Arena(server, self.trainer, self._device)
        reference = self._adapter(self._contenders.FlattenedBucket, server)
        reference.bucket_bytes = DEFAULT_BUCKET_MB << 20
        arena.expect_as_after(reference)
        return arena

    def _adapter(self, kind: type, server: Server) -> Any:
        return self._contenders.verl_adapter(kind, self._model, server, self._device.type, **self._rollout)

    def _record(self, contender: str, result: Contender, bucket_mb: float | None = None) -> None:
        result.bucket_mb = bucket_mb
        print(contender, result)  # so that the log of a failed run has the figures so far
        if contender not in self.found or result.sync_s < self.found[contender].sync_s:
            self.found[contender] = result


def main(part: str, name: str, device: torch.device) -> SyncResults | StockResults:
    everything = part == "sync"
    bench = Bench(device, part)
    if part == "merged":
        bench.time_merged()
    else:
        if part != "stock":
            bench.time_ours()
        bench.time_stock(per_tensor=everything)

    card = card_name(device)
    versions = {package: imported_version(package) or "unknown" for package in _PACKAGES}
    found = {key: bench.found[key] for key in _ORDER if key in bench.found}
    if part == "fp8":
        return Fp8Results(name, card, versions, found)
    if part == "merged":
        return MergedResults(name, card, versions, found)
    if not everything:
        return StockResults(name, card, versions, bench.found)
    sizes = [spec.nbytes for spec in bench.trainer.manifest]
    return SyncResults(
        model=name,
        device=card,
        versions=versions,
        tensors=len(sizes),
        model_bytes=sum(sizes),
        largest_tensor_bytes=max(sizes),
        export_alone_s=median(bench.exports),
        load_weights_alone_s=median(bench.loads),
        contenders=found,
    )


def _in_fp8(ignored: list[str]) -> dict[str, Any]:
    """SGLang's arguments, as verl makes them."""
    from verl.utils.sglang.sglang_fp8_utils import build_sglang_fp8_quant_config

    blocks = {"quantization_config": build_sglang_fp8_quant_config(ignored_layers=ignored)}
    return {"quantization": "fp8", "json_model_override_args": json.dumps(blocks)}


def _plain_copy(target: torch.Tensor, source: torch.Tensor) -> Contender:
    runs = [timed(lambda: target.copy_(source, non_blocking=True), target.device) for _ in range(SYNCS + 1)][1:]
    parts = zip(source.split(1 << 26), target.split(1 << 26), strict=True)
    exact = all(torch.equal(sent.to(target.device), arrived) for sent, arrived in parts)
    return Contender(median(runs), exact, sync_runs_s=runs)


if __name__ == "__main__":
    part_name, model_name, device_name = sys.argv[1:]
    Path("results.json").write_bytes(msgspec.json.encode(main(part_name, model_name, torch.device(device_name))))
