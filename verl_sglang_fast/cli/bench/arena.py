"""Time one contender against one server, and check what it leaves there."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import psutil
import torch

from verl_sglang_fast.cli.bench.meter import gpu_bytes_in_use, peak
from verl_sglang_fast.cli.bench.results import Contender
from verl_sglang_fast.cli.bench.server import Server, resident_bytes
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.checksum import differing
from verl_sglang_fast.transport.device import release_cached_memory, synchronize

SYNCS = 7
_SWITCHES = 3
_SAMPLE = 200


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

    def expect_as_after(self, adapter: Any) -> None:
        """For an export whose values do not follow from their names."""
        self._server.probe("poison", names=self._loaded)
        self._loop.run_until_complete(adapter.update_weights(self._trainer.export()))
        unmerged = self._expected
        self._expected = self._server.probe("checksum").digests
        if self._expected == unmerged:
            raise SyncError("the export merges nothing into this model's weights")

    def measure(
        self,
        adapter: Any,
        set_up: Callable[[], object] = lambda: None,
        after_each: Callable[[], object] = lambda: None,
        runs: int = SYNCS,
        stock: bool = False,
        offloaded: bool = False,
    ) -> Contender:
        """`set_up` is timed with the first sync. All but stock verl get the quicker export, and need no reload."""
        verdicts = []

        def checked(work: Callable[[], object]) -> float:
            self._server.probe("poison", names=self._loaded)
            seconds = timed(work, self._device)
            verdicts.append(self._server.probe("checksum").digests == self._expected)
            return seconds

        def sync() -> None:
            if stock and offloaded:
                self._trainer.reload()
            self._loop.run_until_complete(adapter.update_weights(self._trainer.export(as_stock=stock)))
            if offloaded:
                self._trainer.offload(as_stock=stock)

        def switch() -> None:
            self._loop.run_until_complete(adapter.release())
            self._loop.run_until_complete(adapter.resume(tags=["weights"]))
            sync()
            release_cached_memory(self._device)  # as verl does, before the KV cache wakes
            self._loop.run_until_complete(adapter.resume(tags=["kv_cache"]))

        processes = [psutil.Process(), *self._server.processes()]
        resident = resident_bytes(processes[:1]) + self._server.resident_at_launch
        first = timed(set_up, self._device) + checked(sync)
        syncs = []
        for _ in range(runs):
            syncs.append(checked(sync))
            after_each()
        switches = [checked(switch) for _ in range(_SWITCHES - 1)]
        # Stock's switch can take half a minute, so one is both timed and watched. Watching can only slow it.
        host_peak = peak(lambda: resident_bytes(processes), lambda: switches.append(checked(switch)), interval_s=0.01)
        found = Contender(median(syncs), all(verdicts), switch_s=median(switches), first_sync_s=first)
        found.sync_runs_s = syncs
        found.switch_runs_s = switches
        found.extra_host_bytes = max(0, host_peak - resident)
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
        return float(self._server.probe("time_load", manifest=self._trainer.manifest).seconds)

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
