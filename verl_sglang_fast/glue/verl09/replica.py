"""One SGLang engine, as verl's driver sees it, and the figures that it logs."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer, SGLangReplica

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.sglang_client import with_our_server_args
from verl_sglang_fast.glue.verl09.adapter import FastServerAdapter
from verl_sglang_fast.glue.verl09.config import why_stock
from verl_sglang_fast.glue.verl09.trainer import trainer_of
from verl_sglang_fast.log import logger


class FastHttpServer(SGLangHttpServer):
    rollout_mode: Any

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        engine_kwargs = self.config.engine_kwargs
        engine_kwargs["sglang"] = with_our_server_args(engine_kwargs.get("sglang") or {})
        mode = self.rollout_mode
        if mode == RolloutMode.HYBRID and why_stock(self.config, self.model_config) is None:
            # During the launch, verl 0.9.1 reads the mode only to force SGLang's host backup on.
            self.rollout_mode = RolloutMode.STANDALONE
        try:
            await super().launch_server(master_address, master_port)
        finally:
            self.rollout_mode = mode


class FastReplica(SGLangReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(FastHttpServer)
        self.sleep_s = 0.0

    async def launch_servers(self) -> None:
        await super().launch_servers()
        if self.rollout_mode != RolloutMode.HYBRID:
            reason: str | None = "it does not share its GPUs with the trainer"
        else:
            reason = why_stock(self.config, self.model_config)
        if reason is None:
            # verl launches all replicas at once, so together they reach every trainer rank.
            host, port = await self.server_handle.get_server_address.remote()
            await asyncio.gather(
                *(worker.__ray_call__.remote(_connect, host, port, self.server_handle) for worker in self.workers)
            )
        elif self.replica_rank == 0:
            logger.warning("sglang_fast: this engine uses verl's own sync and sleep, because %s", reason)

    async def sleep(self) -> None:
        started = time.perf_counter()
        await super().sleep()
        self.sleep_s = time.perf_counter() - started


def step_metrics(replicas: list[Any]) -> dict[str, float]:
    """Times are those of the slowest replica."""
    ours = [r for r in replicas if isinstance(r, FastReplica) and r.rollout_mode == RolloutMode.HYBRID]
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


def _connect(actor: Any, host: str, port: int, server: Any) -> None:
    """verl does not show the trainer to the adapter, but the worker holds both."""
    worker = _rollout_worker(actor)
    worker.rollout.connect(trainer_of(worker.actor.engine), host, port, server)


def _last_switch(actor: Any) -> Any:
    return _rollout_worker(actor).rollout.last_switch()


def _rollout_worker(actor: Any) -> Any:
    """One Ray actor hosts several of verl's workers, such as the actor and the critic."""
    hosted = getattr(actor, "worker_dict", None) or getattr(actor, "fused_worker_dict", None) or {}
    for worker in (actor, *hosted.values()):
        if isinstance(getattr(worker, "rollout", None), FastServerAdapter):
            return worker
    raise SyncError(
        f"{type(actor).__name__} holds no {ROLLOUT_NAME} rollout; custom workers need verl's `rollout` field"
    )
