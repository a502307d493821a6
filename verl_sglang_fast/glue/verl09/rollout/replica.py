"""One replica of SGLang, as verl's driver sees it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from omegaconf import DictConfig
from verl.utils.device import get_device_id
from verl.workers.rollout.replica import RolloutMode

from verl_sglang_fast.errors import ConfigError, NotDirect
from verl_sglang_fast.glue.verl.autotune.launch import START_UP
from verl_sglang_fast.glue.verl.config import option_faults, parse_job, parse_rollout, parse_trainer
from verl_sglang_fast.glue.verl.path import choose_path, sleep_ruled_out
from verl_sglang_fast.glue.verl.remote import run_in_worker
from verl_sglang_fast.glue.verl.spec import JobSpec, Origin, RolloutSpec
from verl_sglang_fast.glue.verl09.recovery.directory import directory
from verl_sglang_fast.glue.verl09.recovery.keeper import watch_without_restarts
from verl_sglang_fast.glue.verl09.recovery.probes import Server
from verl_sglang_fast.glue.verl09.recovery.replica import LastingReplica
from verl_sglang_fast.glue.verl09.recovery.server import ServerClass
from verl_sglang_fast.glue.verl09.rollout.adapter import ReplicaInfo
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine
from verl_sglang_fast.glue.verl09.rollout.metrics import note_sleep
from verl_sglang_fast.glue.verl09.rollout.server import LAUNCH_KEY
from verl_sglang_fast.glue.verl09.rollout.tuning import Tuning, tune
from verl_sglang_fast.glue.verl09.rollout.update import take_over_updates
from verl_sglang_fast.glue.verl09.rollout.workers import free_bytes, rollout_worker, trainers_by_role
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine, meter, stores_of, trainer_of
from verl_sglang_fast.kernels.warm_up import compile_usual_kernels
from verl_sglang_fast.log import log_block
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.offload.offloader import Offloader

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from verl.checkpoint_engine.base import CheckpointEngineWorker
    from verl.single_controller.ray import RayWorkerGroup
    from verl.workers.config import RolloutConfig

_tunings: WeakKeyDictionary[RayWorkerGroup, asyncio.Future[Tuning]] = WeakKeyDictionary()
"""The replicas of one trainer are tuned together, since they must agree on the bucket."""

take_over_updates()  # here, since verl may hand a replica to another process, which then only imports this module


class FastReplica(LastingReplica):
    config: RolloutConfig

    def __init__(self, replica_rank: int, config: RolloutConfig | DictConfig, *args: object, **kwargs: object) -> None:
        super().__init__(replica_rank, config, *args, **kwargs)
        self.server_class = ServerClass(restarts=self._gets_syncs, stored=[])
        self.sleep_s = 0.0
        self.is_asleep = self.continues_requests = False
        self.joins = 0
        self.first_servers: list[Server] = []
        self.first_infos: list[ReplicaInfo] = []
        """For each worker."""
        self._engines: list[ReplicaInfo] = []
        self._cache_tokens: dict[range, int] = {}
        """By each engine's ranks."""
        root = config._get_root() if isinstance(config, DictConfig) else None
        self._job = root if isinstance(root, DictConfig) and "actor_rollout_ref" in root else None
        self._trainer: RayWorkerGroup | None = None
        self._prefetches = self._fetches_actor = self._syncs_each_step = False

    async def init_hybrid(self, worker_group: RayWorkerGroup) -> None:
        self._trainer = worker_group
        await super().init_hybrid(worker_group)

    async def launch_servers(self) -> None:
        spec = self._spec()
        faults = [*option_faults(self.config), *sleep_ruled_out(spec)]  # of a reward model or a teacher, too
        if faults:
            raise ConfigError.listing(faults)
        self.continues_requests = spec.rollout.options.in_flight == "continue"
        if spec.gets_syncs:
            directory()  # its process starts now, or the first sync would wait for that
        tuning = await self._tune(spec)
        self.config = replace(self.config, custom={**(self.config.custom or {}), LAUNCH_KEY: tuning})
        speaks = self._trainer is None or self.replica_rank == 0  # for all that were tuned together
        block: dict[str, str] = {}

        async def hear_the_budget() -> None:
            block.update((await tuning.launch(self.workers)).settings)  # a refusal raises here first
            if speaks:
                await tuning.warn()

        try:
            # In this order, or verl's first call to the workers would wait for their head start.
            await asyncio.gather(hear_the_budget(), super().launch_servers(), self._take_head_start(spec))
            healths = await asyncio.gather(*(server.health.remote() for server in self.servers))
            self.first_servers = list(map(Server, self.servers, healths))
            engines = self.engines(spec.rollout)
            self._engines = await asyncio.gather(*(self._describe(spec, tuning, *engine, block) for engine in engines))
            self.first_infos = await self._for_each_worker(self.first_servers)
            if spec.gets_syncs:
                block.update(await self._connect(spec))
            else:
                role = "the reward model" if self.is_reward_model else "a teacher"
                watch_without_restarts(self, f"replica {self.replica_rank} of {role}", spec.rollout.options.timeout_s)
        finally:  # the settings also explain a launch that fails
            if block and speaks:
                log_block(START_UP, block)

    def engines(self, rollout: RolloutSpec) -> list[tuple[ActorHandle, range]]:
        """For each, the actor that takes its requests, and its ranks."""
        return [(self.server_handle, range(rollout.engine_size))]

    async def launch_again(self, servers: list[Server]) -> list[ReplicaInfo]:
        """In the servers that Ray has restarted, with the first engine's memory. No worker hears of it yet."""
        tuning: Tuning = self.config.custom[LAUNCH_KEY]
        free = await asyncio.gather(*(run_in_worker(worker, free_bytes) for worker in self.workers))
        meeting = await self.servers[0].get_master_address.remote()
        launches = {}
        for ranks, tokens in self._cache_tokens.items():
            own = slice(ranks.start, ranks.stop)
            sizes = await tuning.same_sizes(self.workers[own], min(free[own]), tokens)
            launches.update(dict.fromkeys(map(self.server_of, ranks), sizes))
        await asyncio.gather(*(self.servers[n].launch_again.remote(*meeting, sizes) for n, sizes in launches.items()))
        for server in servers:
            server.health = await server.handle.health.remote()  # it now lists all of SGLang's processes
        return await self._for_each_worker(servers)

    async def join(self, infos: list[ReplicaInfo]) -> None:
        """Tell the workers of a standalone replica of its new engine."""
        calls = zip(self.workers, infos, strict=True)
        await asyncio.gather(*(run_in_worker(worker, _connect_checkpoint_engine, info) for worker, info in calls))
        self.joins += 1
        self.is_asleep = self._cache_is_released = False

    def server_of(self, rank: int) -> int:
        """The number of the server that runs this rank."""
        return rank // int(self.gpus_per_replica_node)

    @property
    def is_standalone(self) -> bool:
        return bool(self.rollout_mode == RolloutMode.STANDALONE)

    async def sleep(self) -> None:
        started = time.perf_counter()
        await super().sleep()
        self.is_asleep = True
        if self._prefetches:
            await asyncio.gather(*(run_in_worker(each, _after_sleep, self._fetches_actor) for each in self.workers))
        self.sleep_s = time.perf_counter() - started
        if self._syncs_each_step:
            note_sleep(self)

    async def wake_up(self) -> None:
        await super().wake_up()
        self.is_asleep = False

    async def stop_for_weights(self, version: int | None) -> None:
        """Until `go_on`, the engine takes new weights between two passes, and starts no request."""
        if self.continues_requests:
            await self._unless_lost(lambda: self.server_handle.hold_new_requests.remote(version))
        else:
            await self.abort_all_requests()

    async def go_on(self, version: int | None, has_new_weights: bool) -> None:
        if self.continues_requests:
            await self._unless_lost(lambda: self.server_handle.admit_new_requests.remote(has_new_weights))
            return

        def set_version() -> Awaitable[object]:
            return asyncio.gather(*(server.set_global_steps.remote(version) for server in self.servers))

        if has_new_weights and version is not None:
            await self._unless_lost(set_version)
        await self.resume_generation()

    @property
    def _gets_syncs(self) -> bool:
        return not (self.is_reward_model or self.is_teacher_model)

    async def _take_head_start(self, spec: JobSpec) -> None:
        """The workers do the part of the first sync that needs no engine, while the servers import SGLang."""
        if spec.gets_syncs:
            traces = self.rollout_mode == RolloutMode.HYBRID and choose_path(spec).traces_export
            await asyncio.gather(*(run_in_worker(worker, _head_start, traces) for worker in self.workers))

    async def _describe(
        self, spec: JobSpec, tuning: Tuning, server: ActorHandle, ranks: range, block: dict[str, str]
    ) -> ReplicaInfo:
        """Without its address. It adds the engine's size to the start-up block."""
        launch = await tuning.launch(self.workers[ranks.start : ranks.stop])
        weights, cache, token_table = await server.allocated.remote()
        self._cache_tokens[ranks] = await server.cache_tokens.remote()
        if ranks.start == 0:
            block["SGLang took"] = f"{weights / GIB:.2f} GiB for weights and {cache / GIB:.2f} GiB for KV cache"
        self._prefetches = spec.gets_syncs and launch.offload.prefetch
        # SGLang's figure for the weights includes whatever else the load left, which does not sleep.
        wake_bytes = {"weights": min(weights, launch.weights), "kv_cache": cache + token_table}
        figures = launch.activations, launch.offload, launch.exchange_room
        return ReplicaInfo("", 0, ranks, launch.options, choose_path(spec), wake_bytes, server, *figures)

    async def _for_each_worker(self, servers: list[Server]) -> list[ReplicaInfo]:
        infos = []
        for engine in self._engines:
            host, port = await self.servers[self.server_of(engine.ranks.start)].get_server_address.remote()
            for rank in engine.ranks:
                process = servers[self.server_of(rank)].health.processes.server
                infos.append(replace(engine, host=host, port=port, process=process))
        return infos

    async def _connect(self, spec: JobSpec) -> dict[str, str]:
        """Returns its first rank's lines of the start-up block."""
        connect = _connect_trainer if self.rollout_mode == RolloutMode.HYBRID else _connect_checkpoint_engine
        # verl launches all replicas at once, so together they reach every trainer rank.
        calls = zip(self.workers, self.first_infos, strict=True)
        summaries: list[dict[str, str]] = await asyncio.gather(*(run_in_worker(w, connect, info) for w, info in calls))
        self._syncs_each_step = bool(spec.trainer and spec.trainer.synchronous)
        self._fetches_actor = bool(spec.trainer and not spec.trainer.hosts_reward_model and spec.rollout.frees_cache)
        return summaries[0]

    def _spec(self) -> JobSpec:
        rollout = parse_rollout(self.config, self.model_config)
        mode = self.rollout_mode.value
        if self._trainer is None or self._job is None:
            return JobSpec(rollout, None, mode, self._gets_syncs)
        return JobSpec(rollout, parse_trainer(self._job), mode, self._gets_syncs, origin=Origin(self._job, parse_job))

    async def _tune(self, spec: JobSpec) -> Tuning:
        if self._trainer is None:
            return await tune(spec, self.workers)
        if self._trainer not in _tunings:
            _tunings[self._trainer] = asyncio.ensure_future(tune(spec, self._trainer.workers))
        return await _tunings[self._trainer]


def _head_start(actor: object, traces: bool) -> None:
    if traces:
        worker = rollout_worker(actor)
        worker.rollout.trace_ahead(trainer_of(worker.actor.engine))
    compile_usual_kernels(torch.device(get_device_id()))


def _connect_trainer(actor: object, info: ReplicaInfo) -> dict[str, str]:
    """verl does not show the trainer to the adapter, but the worker holds both."""
    worker = rollout_worker(actor)
    trainers = trainers_by_role(actor)
    for role, trainer in trainers.items():
        if isinstance(trainer, FastEngine):
            trainer.metered_as = role
    offloader = Offloader(stores_of(trainers), info.offload, meter())
    return worker.rollout.connect(trainer_of(worker.actor.engine), info, offloader)


def _after_sleep(actor: object, fetch_actor: bool) -> None:
    rollout_worker(actor).rollout.after_sleep(fetch_actor)


def _connect_checkpoint_engine(actor: CheckpointEngineWorker, info: ReplicaInfo) -> dict[str, str] | None:
    if isinstance(actor.checkpoint_engine, FastCheckpointEngine):
        actor.server_adapter.attach(actor.checkpoint_engine, info)
        return {"path": "by our checkpoint engine, which traces and plans at the first sync"}
    if info.options.path == "direct":  # that is meant for the replicas beside the trainer, which the job may have too
        info = replace(info, options=replace(info.options, path="auto"))
    if actor.server_adapter.is_connected:
        return actor.server_adapter.change_engine(info)
    return actor.server_adapter.connect(NotDirect(info.choice.reason), info)
