"""Find things inside one of verl's Ray actors, which hosts several workers, such as the actor and the critic."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING

import torch
from verl.utils.device import get_device_id, get_torch_device, get_visible_devices_keyword

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.verl.remote import run_in_worker

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from verl.single_controller.base import Worker
    from verl.workers.engine.base import BaseEngine
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from verl_sglang_fast.glue.verl09.rollout.adapter import FastServerAdapter, Switch


def rollout_worker(actor: object) -> ActorRolloutRefWorker:
    for worker in (actor, *_hosted(actor).values()):
        if hasattr(getattr(worker, "rollout", None), "last_switch"):
            return worker
    raise SyncError(
        f"{type(actor).__name__} holds no {ROLLOUT_NAME} rollout; custom workers need verl's `rollout` field"
    )


def adapter_of(actor: object) -> FastServerAdapter:
    """Beside the trainer, or in a worker of a standalone replica."""
    adapter: FastServerAdapter = getattr(actor, "server_adapter", None) or rollout_worker(actor).rollout
    return adapter


def last_switch(actor: object) -> Switch:
    return adapter_of(actor).last_switch()


def free_bytes(actor: object) -> int:
    get_torch_device().empty_cache()
    return int(get_torch_device().mem_get_info()[0])


def trainers_by_role(actor: object) -> dict[str, BaseEngine]:
    hosted = _hosted(actor)
    found = {"critic": hosted.get("critic")}
    for role in ("actor", "ref"):
        for worker in (actor, *hosted.values()):
            found[role] = found.get(role) or getattr(worker, role, None)
    return {role: worker.engine for role, worker in found.items() if worker is not None}


def own_gpu(actor: object) -> str:
    """As CUDA_VISIBLE_DEVICES names it. If Ray is told not to set that variable, a worker sees its whole host's."""
    every = ",".join(map(str, range(get_torch_device().device_count())))
    visible = os.environ.setdefault(get_visible_devices_keyword(), every)  # verl reads it next, with no default
    return visible.split(",")[torch.device(get_device_id()).index or 0].strip()


async def gpus_of(workers: list[ActorHandle]) -> str:
    """The value of CUDA_VISIBLE_DEVICES that has just theirs. They must be on one host."""
    gpus = await asyncio.gather(*(run_in_worker(worker, own_gpu) for worker in workers))
    return ",".join(sorted(gpus, key=int))


def _hosted(actor: object) -> dict[str, Worker]:
    return getattr(actor, "worker_dict", None) or getattr(actor, "fused_worker_dict", None) or {}
