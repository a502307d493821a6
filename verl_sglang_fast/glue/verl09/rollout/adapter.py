"""The rollout object in each of verl's workers that shares a GPU with an engine rank."""

from __future__ import annotations

import copy
import time
from collections.abc import AsyncIterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import torch
from ray.actor import ActorHandle
from ray.exceptions import RayActorError
from verl.utils.device import get_device_id, get_torch_device
from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from verl_sglang_fast.errors import EngineLost, NotDirect
from verl_sglang_fast.glue.sglang.client import SGLangClient
from verl_sglang_fast.glue.verl.config import parse_rollout
from verl_sglang_fast.glue.verl.path import PathChoice
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine, Replica
from verl_sglang_fast.glue.verl09.rollout.fp8 import quantizer_for
from verl_sglang_fast.glue.verl09.rollout.lora import as_base_weights, send_adapter
from verl_sglang_fast.glue.verl09.rollout.relay import relay
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.memory.job import SYNC_BUCKETS, OffloadPlan
from verl_sglang_fast.offload.offloader import Offloader, OffloadTimes
from verl_sglang_fast.options import Options
from verl_sglang_fast.processes import ProcessId
from verl_sglang_fast.sender.export import ExportTracer
from verl_sglang_fast.sender.sender import Sender
from verl_sglang_fast.sender.sync import SyncReport
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.sender.waking import check_room
from verl_sglang_fast.transport.nccl_memory import USUAL_ROOM
from verl_sglang_fast.transport.rank_group import RankGroup

if TYPE_CHECKING:
    from verl.workers.config import HFModelConfig, RolloutConfig


@dataclass(frozen=True)
class ReplicaInfo:
    """What a replica tells its adapters once its engine is up."""

    host: str
    port: int
    ranks: range
    """The engine's, among those of its replica."""
    options: Options
    """As the budget completed them."""
    choice: PathChoice
    wake_bytes: Mapping[str, int] = field(default_factory=dict)
    """What each of SGLang's tags takes to wake."""
    server: ActorHandle | None = None
    """Its Ray actor."""
    activations: int = 0
    """The bytes that it takes to generate, by our estimate."""
    offload: OffloadPlan = field(default_factory=OffloadPlan)
    exchange_room: int = USUAL_ROOM
    process: ProcessId | None = None
    """Its server on the node of the worker that is told."""


class Switch(NamedTuple):
    wake_s: float
    sync_s: float
    report: SyncReport | None
    """None if the sync was not ours."""
    offload: OffloadTimes | None = None
    """None if the engine has its GPUs to itself."""


class _Connection(NamedTuple):
    replica: ReplicaInfo
    group: RankGroup
    client: SGLangClient | None
    """None while its engine is away."""
    sender: Sender


class FastServerAdapter(ServerAdapter):
    """Behaves as verl's own adapter until its replica calls `connect` or `attach`."""

    sleep_level: int

    def __init__(self, config: RolloutConfig, model_config: HFModelConfig, *args: object, **kwargs: object) -> None:
        # For an FP8 rollout verl marks this config as quantized. The trainer shares it, and saves it beside bf16.
        fields = vars(getattr(model_config, "hf_config", None) or SimpleNamespace())
        before = dict(fields)
        super().__init__(config, model_config, *args, **kwargs)
        fields.clear()
        fields.update(before)
        self.spec = parse_rollout(self.config, self.model_config)
        self._connection: _Connection | None = None
        self._export: ExportTracer | None = None
        self._checkpoint_engine: FastCheckpointEngine | None = None
        self._server: ActorHandle | None = None
        self._offloader: Offloader | None = None
        self._wake_s: dict[tuple[str, ...], float] = {}
        self._sync_s = 0.0
        self._report: SyncReport | None = None
        self._leads = False
        """This rank makes the requests for its whole engine."""
        self._weights_slept = False
        self._weights_are_awake = False
        """And the KV cache is not."""
        self._any_engine_is_up = self._is_traced = True
        self.outlives_engines = False
        """The driver will look for a `loss`. Otherwise it must be raised, or the other engines would be left stale."""
        self.loss: EngineLost | None = None
        """The same on all ranks. verl's update then runs to its end with no more requests, and is made again."""

    def trace_ahead(self, trainer: Trainer | NotDirect) -> None:
        """A collective over all trainer ranks, before `connect`. It needs no engine."""
        self._export = ExportTracer(trainer, RankGroup(self.spec.options.timeout_s), torch.device(get_device_id()))
        self._export.trace_ahead()

    def connect(
        self, trainer: Trainer | NotDirect, replica: ReplicaInfo, offloader: Offloader | None = None
    ) -> dict[str, str]:
        """A collective over all trainer ranks, before the engine first sleeps. Returns lines of the start-up block."""
        options = replica.options
        if options.sleep == "keep":
            self.sleep_level = 1
        if not replica.choice.traces_export:
            trainer = NotDirect(replica.choice.reason)
        export = self._export
        self._export = None
        group = export.group if export else RankGroup(options.timeout_s)
        client = self._client_of(replica)
        device = torch.device(get_device_id())
        quantizer = quantizer_for(self.spec, self.model_config.local_path)
        sender = Sender(
            trainer, client, len(replica.ranks), options, device, group, quantizer, replica.exchange_room, export
        )
        summary = sender.prepare()
        self._connection = _Connection(replica, group, client, sender)
        self._server = replica.server
        self._offloader = offloader
        self._leads = self.rollout_rank == replica.ranks[0]
        return summary

    def attach(self, checkpoint_engine: FastCheckpointEngine, replica: ReplicaInfo) -> None:
        """In place of `connect`, where our checkpoint engine brings the weights. Not a collective."""
        quantizer = quantizer_for(self.spec, self.model_config.local_path)
        checkpoint_engine.receive_into(
            self._client_of(replica),
            Replica(len(replica.ranks), replica.options),
            quantizer,
            self.spec.lora == "adapter",
        )
        self._checkpoint_engine = checkpoint_engine
        self._server = replica.server
        self._leads = self.rollout_rank == replica.ranks[0]

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def change_engine(self, replica: ReplicaInfo | None, any_is_up: bool = True, traces: bool = False) -> None:
        """For every rank, once any engine has come or gone. With `traces` it is a collective, for engines awake."""
        connection = self._connection
        assert connection is not None
        if replica is None:
            connection = connection._replace(client=None)
        elif replica.process != connection.replica.process:
            connection = connection._replace(replica=replica, client=self._client_of(replica))
            self._weights_slept = self._weights_are_awake = False
        connection.sender.replace_engine(connection.client)
        self._connection = connection
        self._any_engine_is_up = any_is_up
        self._is_traced = False
        self.loss = None
        if traces:
            with self._noting_a_loss():
                self._trace_new_engines()

    async def resume(self, tags: list[str]) -> None:
        if "weights" in tags:
            only_cache = self.sleep_level == 1 or self._weights_are_awake
            self._make_room(["kv_cache"] if only_cache else ["weights", "kv_cache"])
        if self._takes_requests:
            await self._wake(tags)
        if "kv_cache" in tags and self._offloader:
            self._offloader.end_update()

    async def _wake(self, tags: list[str]) -> None:
        started = time.perf_counter()
        connection = self._connection
        if self.sleep_level == 1 or self._weights_are_awake:
            # With level 1 the weights never slept. verl allows for that only under the name "sglang".
            # See https://github.com/verl-project/verl/issues/7289
            tags = [tag for tag in tags if tag != "weights"]
        if connection is not None and self.spec.frees_cache:
            # Even with no tags: it is a collective, and other replicas may have dropped their weights.
            needs = {tag: self._wake_bytes(tag) for tag in tags}
            check_room(connection.group, needs, get_torch_device())
        if not tags:  # to SGLang, no tags means all of them
            return
        if connection is None:
            await super().resume(tags)
        elif self.spec.frees_cache:
            self._weights_slept |= "weights" in tags
            self._weights_are_awake = "kv_cache" not in tags
            if self._leads and connection.client is not None:
                self._resume(connection.client, tags)
        self._wake_s[tuple(tags)] = time.perf_counter() - started

    def _resume(self, client: SGLangClient, tags: list[str]) -> None:
        """Only this rank would hear of a loss. The others find the engine dead, or the driver does."""
        try:
            client.resume(tags)
        except EngineLost:
            if client.process is None or not self.outlives_engines:
                raise
            client.process.kill()

    async def release(self) -> None:
        if self._connection is None:
            await super().release()
        elif self._leads and self.spec.frees_cache and self._connection.client is not None:
            self._connection.client.release(["kv_cache"] if self.sleep_level == 1 else ["kv_cache", "weights"])

    async def update_weights(
        self,
        weights: Weights | AsyncIterable[tuple[str, torch.Tensor]],
        global_steps: int | None = None,
        **kwargs: object,
    ) -> None:
        if not self.spec.frees_cache:  # then verl does not call `resume`
            self._make_room([])
        if self._takes_requests:
            with self._noting_a_loss():
                await self._update(weights, global_steps, **kwargs)
        if isinstance(weights, AsyncIterable) and self._connection is not None and self.loss is not None:
            await self._drop(weights, self._connection.replica)
        if self._offloader:
            self._offloader.after_sync()
            if not self.spec.frees_cache:
                self._offloader.end_update()

    def after_sleep(self, fetch_actor: bool) -> None:
        if self._offloader:
            self._offloader.after_sleep(fetch_actor)

    def last_switch(self) -> Switch:
        if self._checkpoint_engine is not None:  # a delta does not pass through this adapter
            return Switch(0.0, self._checkpoint_engine.sync_s, self._checkpoint_engine.report)
        offload = self._offloader.last_step if self._offloader else None
        return Switch(sum(self._wake_s.values()), self._sync_s, self._report, offload)

    @property
    def _takes_requests(self) -> bool:
        return self._any_engine_is_up and self.loss is None

    @contextmanager
    def _noting_a_loss(self) -> Iterator[None]:
        try:
            yield
        except EngineLost as lost:
            if self._connection is None or not self.outlives_engines:
                raise
            self.loss = copy.copy(lost)  # without its traceback, which holds tensors

    async def _drop(self, weights: AsyncIterable[object], replica: ReplicaInfo) -> None:
        """The trainer's broadcast needs every receiver to the end, and the engine must not go on with half a sync."""
        if replica.process is not None:
            replica.process.kill()
        async for _ in weights:
            pass

    def _trace_new_engines(self) -> None:
        if not self._is_traced and self._connection is not None:
            self._connection.sender.prepare()
            self._is_traced = True

    def _client_of(self, replica: ReplicaInfo) -> SGLangClient:
        options = replica.options
        return SGLangClient(replica.host, replica.port, options.timeout_s, self.spec.trains_draft, replica.process)

    def _wake_bytes(self, tag: str) -> int:
        connection = self._connection
        return connection.replica.wake_bytes.get(tag, 0) if connection and connection.client else 0

    def _make_room(self, asleep: list[str]) -> None:
        if self._connection and self._offloader:
            replica = self._connection.replica
            waking = {tag: self._wake_bytes(tag) for tag in asleep}
            to_sync = waking.get("weights", 0) + SYNC_BUCKETS * replica.options.bucket_bytes
            self._offloader.before_sync(self._connection.group, to_sync, sum(waking.values()) + replica.activations)

    async def _update(
        self, weights: Weights | AsyncIterable[tuple[str, torch.Tensor]], global_steps: int | None, **kwargs: object
    ) -> None:
        started = time.perf_counter()
        connection = self._connection
        if self._checkpoint_engine is not None:
            self._checkpoint_engine.sync(())
        elif connection is None:
            await super().update_weights(weights, global_steps=global_steps, **kwargs)
        elif isinstance(weights, AsyncIterable):  # from one of verl's checkpoint engines
            self._report = await relay(weights, self._sync)
        elif kwargs.get("peft_config") and kwargs.get("base_sync_done"):
            self._report = None
            self._trace_new_engines()
            send_adapter(connection.sender, weights, kwargs["peft_config"])
        else:
            self._report = self._sync(weights)
        if self._server is not None and self._leads and global_steps is not None:
            with suppress(RayActorError):
                await self._server.set_global_steps.remote(global_steps)
        self._sync_s = time.perf_counter() - started

    def _sync(self, weights: Weights) -> SyncReport:
        assert self._connection is not None
        if self.spec.lora == "adapter":
            weights = as_base_weights(weights)
        self._trace_new_engines()
        slept = self._weights_slept
        self._weights_slept = False
        only_copies = self._offloader is not None and self._offloader.is_leaving
        return self._connection.sender.sync(weights, slept, only_copies)
