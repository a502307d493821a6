"""The trainer rank and the rollout rank of `bench --part async`. Each has a process of its own, and a real sync."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from verl_sglang_fast.cli.bench.arena import timed
from verl_sglang_fast.glue.seam import replaced
from verl_sglang_fast.glue.sglang.client import SGLangClient
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine, Replica
from verl_sglang_fast.offload.store import Use
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.deltas import path as delta_path
from verl_sglang_fast.sender.deltas.routes import Routes
from verl_sglang_fast.sender.sync import SyncReport
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport.device import release_cached_memory, synchronize

_WORDS_AT_ONCE = 1 << 28
_TIMED_BYTES = 1 << 30
_HOST_SHARE = 2 / 3
"""A job leaves most of its host to the optimizer, and this trainer has none."""


class _Rank:
    """With the two methods through which the driver enters verl's workers."""

    def __init__(self, name: str, is_master: bool) -> None:
        # NCCL accepts two ranks on one GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=name, NCCL_IB_DISABLE="1", MASTER_ADDR="127.0.0.1")
        self.checkpoint_engine = FastCheckpointEngine(0, is_master)

    def execute_checkpoint_engine(self, method: str, *args: Any) -> Any:
        return getattr(self.checkpoint_engine, method)(*args)

    def execute_with_func_generator(self, function: Callable[..., object], *args: object) -> object:
        return function(self, *args)


class RolloutRank(_Rank):
    def __init__(self) -> None:
        super().__init__("rollout", is_master=False)

    def attach(self, host: str, port: int, options: Options) -> None:
        self.checkpoint_engine.receive_into(SGLangClient(host, port), Replica(1, options), None)

    def sync_whole(self) -> None:
        self.checkpoint_engine.sync(())

    def report(self) -> SyncReport | None:
        return self.checkpoint_engine.report


class TrainerRank(_Rank):
    def __init__(self, model: Path, device: torch.device, has_room: bool) -> None:
        """Without room on the device for its weights, it lives on the host."""
        from verl_sglang_fast.cli.bench.trainer import MegatronModel

        super().__init__("trainer", is_master=True)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self._device = device
        self._model = megatron = MegatronModel(model, device)
        self._nbytes = megatron.flat.nbytes
        self._forever = ExitStack()
        self._trainer = Trainer(megatron.models, megatron.export)
        self._has_room = has_room
        self._is_offloaded = False
        if not has_room:
            self.offload()
        self._generator = torch.Generator(device).manual_seed(0)
        self._network_s: list[float] = []
        self._offload_s: list[float] = []
        megatron.store.waits_for_syncs = True
        self.checkpoint_engine.after_sync = _timing(megatron.store.after_sync, self._offload_s, device)
        self._forever.enter_context(replaced(Routes, "carry", _timing(Routes.carry, self._network_s, device)))
        self._forever.enter_context(replaced(delta_path, "HOST_SHARE", _HOST_SHARE))
        self.checkpoint_engine.send_from(lambda: self._trainer, None)

    def sync_whole(self) -> None:
        self.checkpoint_engine.sync(self._trainer.export())

    def offload(self) -> None:
        """From now on, after each change. The ranks must join again before the next sync."""
        self._trainer = self._forever.enter_context(self._model.offloaded())
        self._is_offloaded = True

    def change(self, share: float) -> None:
        """In place of training."""
        flat: Any = self._model.flat
        if not (self._has_room and self._is_offloaded):
            self._flip(flat.cpu_data if self._is_offloaded else flat, share)
            return
        self._model.store.fetch_model(Use.TRAINING, gradients=False)
        self._flip(flat, share)
        self._model.store.offload_model()

    def _flip(self, weights: torch.Tensor, share: float) -> None:
        """The last bit of about that share of them, at random places."""
        for words in weights.view(torch.int16).split(_WORDS_AT_ONCE):
            count = round(share * len(words))
            places = torch.randint(len(words), (count,), generator=self._generator, device=self._device)
            changed = words.to(self._device)
            changed[places] ^= 1
            words.copy_(changed)
        synchronize(self._device)
        release_cached_memory(self._device)

    def take_times(self) -> tuple[float, float]:
        """The seconds of the network, and of offloading after syncs, since the last call."""
        times = sum(self._network_s), sum(self._offload_s)
        self._network_s.clear()
        self._offload_s.clear()
        return times

    def one_pass_s(self) -> float:
        """Computed for all its bytes, from a copy of some from the host, where its copy for deltas lies."""
        nbytes = min(self._nbytes, _TIMED_BYTES)
        source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        target = torch.empty_like(source, device=self._device)
        seconds = min(timed(lambda: target.copy_(source, non_blocking=True), self._device) for _ in range(3))
        return seconds * self._nbytes / nbytes


def _timing(function: Callable[..., Any], times: list[float], device: torch.device) -> Callable[..., Any]:
    def timed_call(*args: Any) -> Any:
        synchronize(device)
        started = time.perf_counter()
        result = function(*args)
        synchronize(device)
        times.append(time.perf_counter() - started)
        return result

    return timed_call
