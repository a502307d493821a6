"""Measure the GPUs and settle each replica's memory, in the trainer's own ranks, before SGLang starts."""

from __future__ import annotations

import functools
import socket
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from omegaconf import OmegaConf
from transformers import PretrainedConfig
from verl.utils.device import get_device_id, get_torch_device

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.integrations.sglang.v04.features import HAS_MEMORY_TAGS
from verl_sglang_fast.integrations.sglang.v04.meta_model import measure
from verl_sglang_fast.integrations.verl.autotune.launch import Launch, may_exchange, settle
from verl_sglang_fast.integrations.verl.autotune.trainer_memory import ROLES
from verl_sglang_fast.integrations.verl.config import ROLLOUT, engine_kwargs
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.integrations.verl.v05.patches import neighbours
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.inputs import GpuSnapshot, ParameterCounts
from verl_sglang_fast.transport.rank_group import RankGroup

_FIXED_IN_05 = {
    **{f"{role}.megatron.dtype": "bfloat16" for role in ROLES.values()},
    f"{ROLES['actor']}.megatron.use_megatron_fsdp": False,
    f"{ROLLOUT}.data_parallel_size": 1,
    f"{ROLLOUT}.expert_parallel_size": 1,
    f"{ROLLOUT}.nnodes": 0,
    f"{ROLLOUT}.quantization": None,
    f"{ROLLOUT}.checkpoint_engine.backend": "naive",
    f"{ROLLOUT}.agent.default_agent_loop": "single_turn_agent",
    f"{ROLLOUT}.engine_kwargs.sglang.disable_piecewise_cuda_graph": True,
    "trainer.v1.trainer_mode": "sync",
    # verl 0.5 has these two, and does not pass them to SGLang.
    f"{ROLLOUT}.enforce_eager": False,
    f"{ROLLOUT}.max_num_seqs": None,
}
"""The budget reads verl 0.9's settings. These are the values that describe what verl 0.5 always does."""
_GRAPH_BATCH = 256
"""The largest that SGLang 0.4 captures by default."""


def tune(worker: Any, group: RankGroup) -> Launch:
    """A collective. Returns the launch of this rank's replica."""
    setup = setup_of(worker.config, parallel_state.get_data_parallel_world_size())
    fields = PretrainedConfig.get_config_dict(worker.local_path)[0]  # as SGLang sees them: without verl's overrides
    if fields.get("quantization_config") and not setup.unquantised(fields):
        raise ConfigError(
            f"SGLang would hold {worker.local_path} quantised, and round each sync without its scales. "
            "Give the model in bf16, with no quantization_config in its config.json."
        )
    if may_exchange(setup):
        group.open_exchange(torch.device(get_device_id()))  # so that the readings include its buffers
    snapshots = group.all_gather(_snapshot({**neighbours, "actor": worker.actor_module}))
    outcome = None
    with group.raise_on_all_ranks():
        if group.rank == 0:
            outcome = settle(setup, snapshots, fields, functools.partial(measure, worker.local_path))
            outcome.log()
            get_torch_device().empty_cache()
    outcome = group.all_gather(outcome)[0]
    assert outcome is not None
    return outcome.launch(group.rank // worker.config.rollout.tensor_model_parallel_size)


def setup_of(config: Any, data_size: int) -> Setup:
    """`config` is a worker's, which Ray sends with the whole job's still attached."""
    job = config._get_root()
    if "actor_rollout_ref" not in job:
        job = OmegaConf.create({"actor_rollout_ref": config})
    settings = {
        **_FIXED_IN_05,
        f"{ROLLOUT}.engine_kwargs.sglang.cuda_graph_max_bs": engine_kwargs(config.rollout).get("cuda_graph_max_bs")
        or _GRAPH_BATCH,
        # The worker has already turned this from prompts into its own share of the samples.
        f"{ROLES['actor']}.ppo_mini_batch_size": config.actor.ppo_mini_batch_size * data_size // config.rollout.n,
    }
    return replace(Setup.of(job).changed(settings), wakes_at_once=not HAS_MEMORY_TAGS)


def _snapshot(models: dict[str, list[Any]]) -> GpuSnapshot:
    stage = parallel_state.get_pipeline_model_parallel_rank()
    shares = {role: ParameterCounts.of(chunks, stage) for role, chunks in models.items()}
    get_torch_device().empty_cache()
    free, total = get_torch_device().mem_get_info()
    return GpuSnapshot(socket.gethostname(), total, free, shares, measure_host())
