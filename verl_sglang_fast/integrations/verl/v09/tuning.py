"""Measure the GPUs and settle each replica's memory, before SGLang starts."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.device import get_device_id, get_torch_device, get_visible_devices_keyword
from verl.utils.fs import copy_to_local

from verl_sglang_fast.integrations.verl.autotune.launch import Launch, Outcome, may_exchange, settle
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.integrations.verl.v09.workers import training_engines
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.transport.exchange_group import exchange_group


@dataclass(frozen=True)
class Tuning:
    """A decision that is still being made, while the servers' actors import SGLang. Any process may wait for it."""

    outcome: Any

    async def launch(self, number: int) -> Launch:
        outcome: Outcome = await self.outcome
        return outcome.launch(number)

    async def log(self) -> None:
        outcome: Outcome = await self.outcome
        outcome.log()


async def tune(setup: Setup, workers: list[Any]) -> Tuning:
    """It has one launch for each run of `engine_size` workers."""
    details = bool(setup.job), len(workers) > 1 and may_exchange(setup)
    surveys = await asyncio.gather(*(worker.__ray_call__.remote(_snapshot, *details) for worker in workers))
    snapshots, pointers = zip(*surveys, strict=True)
    node, devices = pointers[0]
    variables = {**dict.fromkeys(get_platform().ray_noset_envvars(), "1"), get_visible_devices_keyword(): devices}
    # A process of its own, since weighing replaces SGLang's global state. It ends with the call, and frees the GPU.
    return Tuning(
        ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_settle)
        .options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False), runtime_env={"env_vars": variables})
        .remote(setup, snapshots)
    )


def _snapshot(actor: Any, with_trainer: bool, exchanges: bool) -> tuple[GpuSnapshot, tuple[str, str]]:
    """Runs in each worker."""
    if exchanges:
        exchange_group(torch.device(get_device_id()))  # so that the reading includes its buffers
    shares = {}
    for role, engine in training_engines(actor).items() if with_trainer else ():
        if isinstance(engine.module, list):
            from megatron.core import parallel_state

            shares[role] = ParameterCounts.of(engine.module, parallel_state.get_pipeline_model_parallel_rank())
        else:
            shares[role] = ParameterCounts.of([engine.module])
    get_torch_device().empty_cache()
    free, total = get_torch_device().mem_get_info()
    snapshot = GpuSnapshot(ray.util.get_node_ip_address(), total, free, shares, measure_host())
    return snapshot, (ray.get_runtime_context().get_node_id(), os.environ[get_visible_devices_keyword()])


def _settle(setup: Setup, snapshots: list[GpuSnapshot]) -> Outcome:
    from transformers import PreTrainedConfig

    folder = copy_to_local(setup.model.path, use_shm=setup.model.get("use_shm", False))
    fields = PreTrainedConfig.get_config_dict(folder)[0]

    def measure(server_arguments: dict[str, Any]) -> EngineFootprint:
        from verl_sglang_fast.integrations.sglang import meta_model

        return meta_model.measure_engine(folder, server_arguments)[1]

    return settle(setup, snapshots, fields, measure)
