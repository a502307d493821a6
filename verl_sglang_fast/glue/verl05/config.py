"""verl 0.5's config as a `JobSpec`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from omegaconf import DictConfig, OmegaConf

from verl_sglang_fast.glue.sglang.v04 import seams as sglang
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl.spec import JobSpec, Origin

_GRAPH_BATCH = 256
"""The largest that SGLang 0.4 captures by default."""


def parse_workers_config(config: DictConfig, data_size: int) -> JobSpec:
    """`config` is a worker's `actor_rollout_ref`, which Ray sends with the whole job's still attached."""
    job = config._get_root()
    if not isinstance(job, DictConfig) or "actor_rollout_ref" not in job:
        job = OmegaConf.create({"actor_rollout_ref": config})
    return _parse(job, data_size)


def _parse(config: DictConfig, data_size: int) -> JobSpec:
    job = parse_job(config)
    assert job.trainer is not None
    arguments = {**job.rollout.sglang_arguments, "disable_piecewise_cuda_graph": True}  # 0.4 has no such graphs
    arguments["cuda_graph_max_bs"] = arguments.get("cuda_graph_max_bs") or _GRAPH_BATCH
    # verl 0.5 has `enforce_eager` and `max_num_seqs`, and does not pass them to SGLang.
    rollout = replace(job.rollout, sglang_arguments=arguments, enforce_eager=False, max_num_seqs=None)
    # The worker has already turned this from prompts into its own share of the samples.
    actor = replace(job.trainer.actor, mini_batch=job.trainer.actor.mini_batch * data_size // rollout.samples)
    return JobSpec(
        rollout,
        replace(job.trainer, models={**job.trainer.models, "actor": actor}),
        wakes_at_once=not sglang.MEMORY_TAGS.exists,
        origin=Origin(config, partial(_parse, data_size=data_size)),
    )
