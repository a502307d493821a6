"""Our checkpoint engine: the same sync as beside the trainer, to engines on GPUs of their own."""

from __future__ import annotations

import functools
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import ray
import torch
import torch.distributed as dist
from verl.checkpoint_engine.base import CheckpointEngine
from verl.utils.device import get_device_id
from verl.utils.net_utils import get_free_port

from verl_sglang_fast.errors import NotDirect, SyncError
from verl_sglang_fast.glue.verl09.rollout.lora import as_base_weights, send_adapter
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.log import log_block, logger
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.apart import SenderApart, Way
from verl_sglang_fast.sender.connection import Engine
from verl_sglang_fast.sender.fp8 import Quantizer
from verl_sglang_fast.sender.sync import SyncReport
from verl_sglang_fast.sender.trainer import NO_TRAINER, Trainer
from verl_sglang_fast.transport.ipc import Block, shared_memory
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.world import JoinedWorld

ExportAdapter = Callable[[], tuple[Weights, object | None]]
"""It gives a LoRA adapter's tensors and PEFT's config."""


class Replica(NamedTuple):
    """What a rollout rank knows of its engine."""

    size: int
    options: Options


@dataclass(frozen=True)
class Meeting:
    """What every rank needs in order to join one group."""

    url: str
    name: str
    trainer_ranks: int
    rollout_ranks: int
    options: Options


class _Joined(NamedTuple):
    group: RankGroup
    sender: SenderApart


class FastCheckpointEngine(CheckpointEngine):
    """verl makes one in each trainer worker and in each rollout worker, and tells it of neither model."""

    def __init__(self, bucket_size: int, is_master: bool = False, **_: object) -> None:
        """Our budget sizes the bucket."""
        self._is_master = is_master
        self._trainer: Callable[[], Trainer | NotDirect] | None = None
        self._engine: Engine | None = None
        self._replica: Replica | None = None
        self._quantizer: Quantizer | None = None
        self._joined: _Joined | None = None
        self._note_version: Callable[[int], None] | None = None
        self._export_adapter: ExportAdapter | None = None
        self._has_base = False
        """All engines of this group have the weights under their adapter."""
        self._staging: Block | None = None
        self._started = 0.0
        self.after_sync: Callable[[], None] = lambda: None
        """Called once a sync has read the trainer for the last time, and the engines generate again."""
        self.report: SyncReport | None = None
        self.sync_s = 0.0

    def send_from(
        self,
        trainer: Callable[[], Trainer | NotDirect],
        quantizer: Quantizer | None,
        note_version: Callable[[int], None] | None = None,
        export_adapter: ExportAdapter | None = None,
    ) -> None:
        """`note_version` hears of the syncs that do not pass through verl's worker."""
        self._note_version = note_version
        self._export_adapter = export_adapter
        self._trainer = trainer
        self._quantizer = quantizer

    def receive_into(
        self, engine: Engine, replica: Replica, quantizer: Quantizer | None, serves_adapter: bool = False
    ) -> None:
        self._trainer = lambda: NO_TRAINER
        self._export_adapter = _export_nothing if serves_adapter else None
        self._engine = engine
        self._replica = replica
        self._quantizer = quantizer
        if self._staging is None and replica.options.staging_bytes:
            try:  # it is never freed, since the engine keeps it mapped
                self._staging = shared_memory(torch.device(get_device_id())).allocate(replica.options.staging_bytes)
            except SyncError:
                logger.warning("sglang_fast: this GPU has no room for staging_mb=%s", replica.options.staging_mb)

    def prepare(self) -> dict[str, object]:
        if self._trainer is None:
            raise SyncError(
                "this worker has neither a trainer nor a rollout of ours. Custom workers must call verl's init_model, "
                "or the job must use another checkpoint_engine.backend."
            )
        return {"url": _own_url() if self._is_master else None, "replica": self._replica}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[object]], dict[str, list[object]]]:
        trainer_ranks = actor_wg_world_size
        rollout_ranks = rollout_world_size
        replicas: list[Replica] = [each["replica"] for each in metadata[trainer_ranks:]]
        # Each replica has had its own budget, and all must use one bucket.
        all_options = [replica.options for replica in replicas]
        tightest = min(all_options, key=lambda options: options.bucket_bytes)
        meeting = Meeting(metadata[0]["url"], uuid.uuid4().hex, trainer_ranks, rollout_ranks, tightest)
        return (
            {"rank": list(range(trainer_ranks)), "meeting": [meeting] * trainer_ranks},
            {"rank": list(range(trainer_ranks, trainer_ranks + rollout_ranks)), "meeting": [meeting] * rollout_ranks},
        )

    def init_process_group(self, rank: int, meeting: Meeting) -> None:
        """Form a new group, trace and plan. The next sync proves the plan."""
        assert self._trainer is not None
        self._leave()
        options = meeting.options
        size = self._replica.size if self._replica else 0
        store = dist.PrefixStore(meeting.name, _store_at(meeting.url, self._is_master, options.timeout_s))
        world = JoinedWorld(store, rank, meeting.trainer_ranks, meeting.rollout_ranks, ray.util.get_node_ip_address())
        group = RankGroup(options.timeout_s, world)
        device = torch.device(get_device_id())
        options = replace(options, sleep="keep")
        sender = SenderApart(self._trainer(), self._engine, size, options, device, group, self._quantizer)
        sender.staging = self._staging
        self._joined = _Joined(group, sender)
        summary = sender.prepare()
        if self._is_master:
            log_block(
                f"{meeting.trainer_ranks} trainer ranks have joined {meeting.rollout_ranks} rollout ranks", summary
            )

    def finalize(self) -> None:
        """verl calls this after every sync. The group and the plan last."""

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> None:
        self.sync(weights)

    def receive_weights(self, global_steps: int | None = None) -> Weights:
        """No tensors pass through verl. Our adapter calls `sync`, which writes them into its engine."""
        return ()

    def sync(self, weights: Weights) -> SyncReport | None:
        """None for a LoRA adapter. Of that model, verl gives a checkpoint engine only the base weights."""
        self._started = time.perf_counter()
        if self._export_adapter is None:
            self._end_with(self._sender.sync(weights))
            return self.report
        if not self._has_base:
            self._sender.sync(as_base_weights(weights))
            self._has_base = True
        send_adapter(self._sender, *self._export_adapter())
        self.sync_s = time.perf_counter() - self._started
        return None

    # The driver calls these five. `SenderApart` describes them.

    def stage(self, version: int | None) -> Way:
        self._started = time.perf_counter()
        if self._note_version is not None:
            self._note_version(version or 0)
        return self._sender.stage()

    def commit(self, flush_cache: bool) -> bool:
        return self._sender.commit(flush_cache)

    def confirm(self) -> bool:
        confirmed = self._end_with(self._sender.confirm())
        if confirmed:
            self.after_sync()
        return confirmed

    def sync_beside_requests(self) -> bool:
        return self._end_with(self._sender.sync_beside_requests())

    def remember(self) -> None:
        self._sender.remember()
        self.after_sync()

    @property
    def _sender(self) -> SenderApart:
        assert self._joined is not None
        return self._joined.sender

    def _end_with(self, report: SyncReport | None) -> bool:
        if report is not None:
            self.report = report
            self.sync_s = time.perf_counter() - self._started
        return report is not None

    def _leave(self) -> None:
        joined = self._joined
        self._joined = None
        self._has_base = False
        if joined is not None:
            joined.group.close()
            joined.sender.close()


def _export_nothing() -> tuple[Weights, None]:
    return (), None


@functools.cache
def _own_url() -> str:
    """In the first trainer rank, whose address verl has given all its workers."""
    host = os.environ["MASTER_ADDR"].strip("[]")
    port, _ = get_free_port(host)
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


@functools.cache
def _store_at(url: str, serves: bool, timeout_s: float) -> dist.Store:
    """It outlives its groups. With a size of 1 it waits for no one, so `RankGroup` can name a rank that is missing."""
    store, _, _ = next(dist.rendezvous(url, int(not serves), 1, timeout=timedelta(seconds=timeout_s)))
    return store
