"""Measure the GPUs and decide each replica's memory, before SGLang starts."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.device import get_device_id, get_torch_device, get_visible_devices_keyword
from verl.utils.fs import copy_to_local

from verl_sglang_fast.glue.verl.autotune.launch import Launch, Outcome, decide_launch
from verl_sglang_fast.glue.verl.remote import run_in_worker
from verl_sglang_fast.glue.verl.server_arguments import with_verls_blocks
from verl_sglang_fast.glue.verl.spec import JobSpec
from verl_sglang_fast.glue.verl09.rollout.workers import own_gpu, trainers_by_role
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.transport.device import nvlink_domain

if TYPE_CHECKING:
    from ray.actor import ActorHandle

_MOST_FRACTION = 0.99
_SLACK = 1.02
"""So that the count of tokens is what limits the cache."""


@dataclass(frozen=True)
class Tuning:
    """A decision that is still being made, while the servers' actors import SGLang. Any process may wait for it."""

    outcome: Any
    numbers: dict[Any, int]
    """For each worker's id, the number of its launch."""
    free: dict[Any, int]
    """And the bytes that its GPU had free."""

    async def launch(self, workers: list[ActorHandle]) -> Launch:
        """For the engine on these workers' GPUs. One that is larger than the budget's takes the tightest launch."""
        outcome: Outcome = await self.outcome
        launches = [outcome.launch(self.numbers[worker._actor_id]) for worker in workers]
        return min(launches, key=lambda launch: launch.arguments["mem_fraction_static"])

    async def same_sizes(self, workers: list[ActorHandle], free: int, tokens: int) -> dict[str, float]:
        """SGLang's arguments for as large an engine as the first, which had that many tokens of KV cache.

        Its fraction is of the memory that is `free` as it starts, and the trainer has grown since.
        """
        at_first = min(self.free[worker._actor_id] for worker in workers)
        fraction = (await self.launch(workers)).arguments["mem_fraction_static"] * at_first / free
        return {"mem_fraction_static": min(_MOST_FRACTION, _SLACK * fraction), "max_total_tokens": tokens}

    async def warn(self) -> None:
        outcome: Outcome = await self.outcome
        outcome.warn()


async def tune(spec: JobSpec, workers: list[ActorHandle]) -> Tuning:
    """It has one launch for each run of `engine_size` workers."""
    with_trainer = spec.trainer is not None
    answers = await asyncio.gather(*(run_in_worker(worker, _snapshot, with_trainer) for worker in workers))
    snapshots, locations = zip(*answers, strict=True)
    node, gpu = locations[0]
    variables = {**dict.fromkeys(get_platform().ray_noset_envvars(), "1"), get_visible_devices_keyword(): gpu}
    # A process of its own, since measuring replaces SGLang's global state. It ends with the call, and frees the GPU.
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_decide)
    there = NodeAffinitySchedulingStrategy(node, False)
    outcome = task.options(scheduling_strategy=there, runtime_env={"env_vars": variables}).remote(spec, snapshots)
    numbers = {}
    free = {}
    for rank, (worker, snapshot) in enumerate(zip(workers, snapshots, strict=True)):
        numbers[worker._actor_id] = rank // spec.rollout.engine_size
        free[worker._actor_id] = snapshot.free or snapshot.total
    return Tuning(outcome, numbers, free)


def _snapshot(actor: object, with_trainer: bool) -> tuple[GpuSnapshot, tuple[str, str]]:
    """Runs in each worker. The servers import this module too, and would wait for all of verl's trainers to load."""
    from verl_sglang_fast.glue.verl09.trainer.engine import offloadable_parts

    parameters = {}
    trainers = trainers_by_role(actor) if with_trainer else {}
    for role, trainer in trainers.items():
        if isinstance(trainer.module, list):
            from megatron.core import parallel_state

            parameters[role] = ParameterCounts.of(trainer.module, parallel_state.get_pipeline_model_parallel_rank())
        else:
            parameters[role] = ParameterCounts.of([trainer.module])
    get_torch_device().empty_cache()
    free, total = get_torch_device().mem_get_info()
    host = ray.util.get_node_ip_address()
    domain = nvlink_domain(torch.device(get_device_id()))
    snapshot = GpuSnapshot(host, total, free, parameters, measure_host(), offloadable_parts(trainers), domain)
    return snapshot, (ray.get_runtime_context().get_node_id(), own_gpu(actor))


def _decide(spec: JobSpec, snapshots: list[GpuSnapshot]) -> Outcome:
    from transformers import PreTrainedConfig

    folder = copy_to_local(spec.rollout.model_path, use_shm=spec.rollout.use_shm)
    fields = PreTrainedConfig.get_config_dict(folder)[0]

    def measure(server_arguments: dict[str, object]) -> EngineFootprint:
        from verl_sglang_fast.glue.sglang import meta_model

        return meta_model.measure_engine(folder, with_verls_blocks(server_arguments, fields))[1]

    return decide_launch(spec, snapshots, fields, measure)
