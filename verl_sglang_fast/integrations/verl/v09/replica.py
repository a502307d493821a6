"""One SGLang engine, as verl's driver sees it, and the figures that it logs."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import ray
from omegaconf import DictConfig
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangReplica

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.integrations.verl.config import check_sleep
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.integrations.verl.v09.patches import save_what_is_trained
from verl_sglang_fast.integrations.verl.v09.server import LAUNCH_KEY, FastHttpServer
from verl_sglang_fast.integrations.verl.v09.trainer import trainer_of
from verl_sglang_fast.integrations.verl.v09.tuning import Tuning, tune
from verl_sglang_fast.integrations.verl.v09.workers import rollout_worker
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.options import Options

_tunings: WeakKeyDictionary[Any, asyncio.Future[Tuning]] = WeakKeyDictionary()
"""The replicas of one trainer are tuned together, since they must agree on the bucket."""


class FastReplica(SGLangReplica):
    config: Any

    def __init__(self, replica_rank: int, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(replica_rank, config, *args, **kwargs)
        self.server_class = ray.remote(FastHttpServer)
        self.sleep_s = 0.0
        root = config._get_root() if isinstance(config, DictConfig) else None
        self._job = root if isinstance(root, DictConfig) and "actor_rollout_ref" in root else None
        self._trainer: Any = None

    async def init_hybrid(self, worker_group: Any) -> None:
        self._trainer = worker_group
        await super().init_hybrid(worker_group)

    async def launch_servers(self) -> None:
        job = self._job if self._trainer is not None else None
        gets_syncs = not (self.is_reward_model or self.is_teacher_model)
        setup = Setup(self.config, self.model_config, job, self.rollout_mode.value, gets_syncs)
        check_sleep(self.config, setup.why_not_drop)
        tuning, number = await self._tune(setup)
        self.config = replace(self.config, custom={**(self.config.custom or {}), LAUNCH_KEY: (tuning, number)})
        reports = [tuning.log()] if number == 0 else []
        await asyncio.gather(tuning.launch(number), *reports, super().launch_servers())  # a refusal raises here first
        launch = await tuning.launch(number)

        weights, cache = await self.server_handle.allocated.remote()
        if self.replica_rank == 0:
            taken = weights / GIB, cache / GIB
            logger.info("sglang_fast: SGLang took %.2f GiB for weights and %.2f GiB for KV cache", *taken)
        if gets_syncs:
            # SGLang's figure for the weights includes whatever else the load left, which does not sleep.
            needs = {"weights": min(weights, launch.weights), "kv_cache": cache}
            address = await self.server_handle.get_server_address.remote()
            connect = _connect_trainer if self.rollout_mode == RolloutMode.HYBRID else _connect_checkpoint_engine
            details = launch.options, needs, (*address, self.server_handle)
            # verl launches all replicas at once, so together they reach every trainer rank.
            await asyncio.gather(*(worker.__ray_call__.remote(connect, *details) for worker in self.workers))

    async def sleep(self) -> None:
        started = time.perf_counter()
        await super().sleep()
        self.sleep_s = time.perf_counter() - started

    async def _tune(self, setup: Setup) -> tuple[Tuning, int]:
        """With this replica's number in it."""
        if self._trainer is None:
            return await tune(setup, self.workers), 0
        if self._trainer not in _tunings:
            _tunings[self._trainer] = asyncio.ensure_future(tune(setup, self._trainer.workers))
        return await _tunings[self._trainer], self.replica_rank


def step_metrics(replicas: list[Any]) -> dict[str, float]:
    """Times are those of the slowest replica."""
    ours = [r for r in replicas if isinstance(r, FastReplica)]
    if not ours:
        return {}
    wakes, syncs, reports = zip(*ray.get([r.workers[0].__ray_call__.remote(_last_switch) for r in ours]), strict=True)
    report = reports[0]
    figures = {
        "sleep_s": max(replica.sleep_s for replica in ours),
        "wake_s": max(wakes),
        "sync_s": max(syncs),
        "path": PATHS_BY_CODE.index(report.path if report else "stock"),
    }
    if report:
        figures.update(bytes=report.nbytes, proved=int(report.proved))
    return {f"{ROLLOUT_NAME}/{name}": value for name, value in figures.items()}


def _connect_trainer(actor: Any, options: Options, needs: dict[str, int], server: tuple[str, int, Any]) -> None:
    """verl does not show the trainer to the adapter, but the worker holds both."""
    worker = rollout_worker(actor)
    save_what_is_trained(worker.actor.engine)
    worker.rollout.settle(options, needs)
    worker.rollout.connect(trainer_of(worker.actor.engine), *server)


def _connect_checkpoint_engine(
    actor: Any, options: Options, needs: dict[str, int], server: tuple[str, int, Any]
) -> None:
    """`path=direct` is meant for the replicas beside the trainer, which the same job may have too."""
    actor.server_adapter.settle(replace(options, path="auto" if options.path == "direct" else options.path), needs)
    actor.server_adapter.connect(NotDirect("this engine gets its weights from a checkpoint engine"), *server)


def _last_switch(actor: Any) -> Any:
    return (getattr(actor, "server_adapter", None) or rollout_worker(actor).rollout).last_switch()
