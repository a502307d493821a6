"""Measure the GPUs and decide each replica's memory, in the trainer's own ranks, before SGLang starts."""

from __future__ import annotations

import functools
import socket
from typing import TYPE_CHECKING

from megatron.core import parallel_state
from torch import nn
from transformers import PretrainedConfig
from verl.utils.device import get_torch_device

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.sglang.v04.meta_model import measure
from verl_sglang_fast.glue.verl.autotune.launch import Launch, decide_launch
from verl_sglang_fast.glue.verl.server_arguments import unquantized_arguments
from verl_sglang_fast.glue.verl05.config import parse_workers_config
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.inputs import GpuSnapshot, ParameterCounts
from verl_sglang_fast.transport.rank_group import RankGroup

if TYPE_CHECKING:
    from verl.workers.megatron_workers import ActorRolloutRefWorker


def tune(worker: ActorRolloutRefWorker, neighbours: dict[str, list[nn.Module]], group: RankGroup) -> Launch:
    """A collective. Returns the launch of this rank's replica. `neighbours` are the other models here, by role."""
    spec = parse_workers_config(worker.config, parallel_state.get_data_parallel_world_size())
    fields = PretrainedConfig.get_config_dict(worker.local_path)[0]  # as SGLang sees them: without verl's overrides
    if fields.get("quantization_config") and not unquantized_arguments(spec, fields):
        raise ConfigError(
            f"SGLang would hold {worker.local_path} quantized, and round each sync without its scales. "
            "Give the model in bf16, with no quantization_config in its config.json."
        )
    snapshots = group.all_gather(_snapshot({**neighbours, "actor": worker.actor_module}))
    outcome = None
    with group.raise_on_all_ranks():
        if group.rank == 0:
            outcome = decide_launch(spec, snapshots, fields, functools.partial(measure, worker.local_path))
            outcome.warn()
            get_torch_device().empty_cache()
    outcome = group.all_gather(outcome)[0]
    assert outcome is not None
    return outcome.launch(group.rank // spec.rollout.engine_size)


def _snapshot(models: dict[str, list[nn.Module]]) -> GpuSnapshot:
    stage = parallel_state.get_pipeline_model_parallel_rank()
    parameters = {role: ParameterCounts.of(chunks, stage) for role, chunks in models.items()}
    get_torch_device().empty_cache()
    free, total = get_torch_device().mem_get_info()
    return GpuSnapshot(socket.gethostname(), total, free, parameters, measure_host())
