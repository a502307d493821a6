"""One replica of SGLang, as verl's driver sees it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import ray
from omegaconf import DictConfig
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangReplica

from verl_sglang_fast.errors import ConfigError, NotDirect
from verl_sglang_fast.glue.verl.autotune.launch import START_UP
from verl_sglang_fast.glue.verl.config import option_faults, parse_job, parse_rollout, parse_trainer
from verl_sglang_fast.glue.verl.path import choose_path, sleep_ruled_out
from verl_sglang_fast.glue.verl.remote import run_in_worker
from verl_sglang_fast.glue.verl.spec import JobSpec, Origin, RolloutSpec
from verl_sglang_fast.glue.verl09.rollout.adapter import ReplicaInfo
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine
from verl_sglang_fast.glue.verl09.rollout.metrics import note_sleep
from verl_sglang_fast.glue.verl09.rollout.server import LAUNCH_KEY, FastHttpServer
from verl_sglang_fast.glue.verl09.rollout.tuning import Tuning, tune
from verl_sglang_fast.glue.verl09.rollout.update import take_over_updates
from verl_sglang_fast.glue.verl09.rollout.workers import rollout_worker, trainers_by_role
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine, meter, stores_of, trainer_of
from verl_sglang_fast.log import log_block
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.offload.offloader import Offloader

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from verl.checkpoint_engine.base import CheckpointEngineWorker
    from verl.single_controller.ray import RayWorkerGroup

_tunings: WeakKeyDictionary[Any, asyncio.Future[Tuning]] = WeakKeyDictionary()
"""The replicas of one trainer are tuned together, since they must agree on the bucket."""

take_over_updates()  # here, since verl may hand a replica to another process, which then only imports this module


class FastReplica(SGLangReplica):
    config: Any

    def __init__(self, replica_rank: int, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(replica_rank, config, *args, **kwargs)
        self.server_class = ray.remote(FastHttpServer)
        self.sleep_s = 0.0
        self.is_asleep = self.continues_requests = False
        root = config._get_root() if isinstance(config, DictConfig) else None
        self._job = root if isinstance(root, DictConfig) and "actor_rollout_ref" in root else None
        self._trainer: Any = None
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
        tuning = await self._tune(spec)
        self.config = replace(self.config, custom={**(self.config.custom or {}), LAUNCH_KEY: tuning})
        speaks = self._trainer is None or self.replica_rank == 0  # for all that were tuned together
        block: dict[str, str] = {}

        async def hear_the_budget() -> None:
            block.update((await tuning.launch(self.workers)).settings)  # a refusal raises here first
            if speaks:
                await tuning.warn()

        try:
            await asyncio.gather(hear_the_budget(), super().launch_servers())
            engines = self.engines(spec.rollout)
            first, *_ = await asyncio.gather(*(self._connect(spec, tuning, *engine, block) for engine in engines))
            block.update(first)
        finally:  # the settings also explain a launch that fails
            if block and speaks:
                log_block(START_UP, block)

    def engines(self, rollout: RolloutSpec) -> list[tuple[Any, range]]:
        """For each, the actor that takes its requests, and its ranks."""
        return [(self.server_handle, range(rollout.engine_size))]

    async def _connect(
        self, spec: JobSpec, tuning: Tuning, server: ActorHandle, ranks: range, block: dict[str, str]
    ) -> dict[str, str]:
        """It adds the engine's size to the start-up block, and returns its first rank's lines."""
        workers = self.workers[ranks.start : ranks.stop]
        launch = await tuning.launch(workers)
        weights, cache, token_table = await server.allocated.remote()
        if ranks.start == 0:
            block["SGLang took"] = f"{weights / GIB:.2f} GiB for weights and {cache / GIB:.2f} GiB for KV cache"
        if not spec.gets_syncs:
            return {}
        # SGLang's figure for the weights includes whatever else the load left, which does not sleep.
        wake_bytes = {"weights": min(weights, launch.weights), "kv_cache": cache + token_table}
        host, port = await server.get_server_address.remote()
        info = ReplicaInfo(
            host,
            port,
            ranks,
            launch.options,
            choose_path(spec),
            wake_bytes,
            server,
            launch.activations,
            launch.offload,
            launch.exchange_room,
        )
        connect = _connect_trainer if self.rollout_mode == RolloutMode.HYBRID else _connect_checkpoint_engine
        # verl launches all replicas at once, so together they reach every trainer rank.
        summaries: list[dict[str, str]] = await asyncio.gather(
            *(run_in_worker(each, connect, info) for each in workers)
        )
        self._syncs_each_step = bool(spec.trainer and spec.trainer.synchronous)
        self._prefetches = launch.offload.prefetch
        self._fetches_actor = bool(spec.trainer and spec.trainer.scores_after_sleep and spec.rollout.frees_cache)
        return summaries[0]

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
            await self.server_handle.hold_new_requests.remote(version)
        else:
            await self.abort_all_requests()

    async def go_on(self, version: int | None, has_new_weights: bool) -> None:
        if self.continues_requests:
            await self.server_handle.admit_new_requests.remote(has_new_weights)
            return
        if has_new_weights and version is not None:
            await asyncio.gather(*(server.set_global_steps.remote(version) for server in self.servers))
        await self.resume_generation()

    def _spec(self) -> JobSpec:
        rollout = parse_rollout(self.config, self.model_config)
        mode = self.rollout_mode.value
        gets_syncs = not (self.is_reward_model or self.is_teacher_model)
        if self._trainer is None or self._job is None:
            return JobSpec(rollout, None, mode, gets_syncs)
        return JobSpec(rollout, parse_trainer(self._job), mode, gets_syncs, origin=Origin(self._job, parse_job))

    async def _tune(self, spec: JobSpec) -> Tuning:
        if self._trainer is None:
            return await tune(spec, self.workers)
        if self._trainer not in _tunings:
            _tunings[self._trainer] = asyncio.ensure_future(tune(spec, self._trainer.workers))
        return await _tunings[self._trainer]


def _connect_trainer(actor: object, info: ReplicaInfo) -> Any:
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


def _connect_checkpoint_engine(actor: CheckpointEngineWorker, info: ReplicaInfo) -> Any:
    if isinstance(actor.checkpoint_engine, FastCheckpointEngine):
        actor.server_adapter.attach(actor.checkpoint_engine, info)
        return {"path": "by our checkpoint engine, which traces and plans at the first sync"}
    if info.options.path == "direct":  # that is meant for the replicas beside the trainer, which the job may have too
        info = replace(info, options=replace(info.options, path="auto"))
    return actor.server_adapter.connect(NotDirect(info.choice.reason), info)
