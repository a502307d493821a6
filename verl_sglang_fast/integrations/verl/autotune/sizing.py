"""Turn verl's settings and a survey of the GPUs into the budget's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from verl_sglang_fast.integrations.verl.autotune.trainer_memory import Role, model_of
from verl_sglang_fast.integrations.verl.config import DEFAULT_FRACTION, has_draft, serves_adapter, users_fraction
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.memory import estimates
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.memory.job import GIB, MIB, Engine, Gpu, Job, Model, Part, Sync
from verl_sglang_fast.memory.phases import at_launch
from verl_sglang_fast.options import Options

_PREFILL_CHUNK = 8192
"""SGLang's default on cards of 60 to 160 GB."""
_DRAFT_MODEL = 6 * GIB
"""It loads after the KV cache is sized. SGLang allows as much for it."""
_SEQUENCE_SLACK = 16
"""SGLang takes no request that would need its last few tokens."""


def gpus_of(setup: Setup, snapshots: Sequence[GpuSnapshot], footprint: EngineFootprint) -> tuple[Gpu, ...]:
    ranks = len(snapshots)

    @cache
    def model(role: str, share: ParameterCounts) -> Model:
        return model_of(Role(role, setup.job, ranks), share, footprint.dims)

    growth = estimates.trainer_growth(Role("actor", setup.job, ranks).parallel_kinds) if setup.job else 0
    unmeasured = Part("trainer process", estimates.trainer_process(ranks), "estimated")
    gpus = []
    for snapshot in snapshots:
        gpu = Gpu(
            snapshot.host, snapshot.total, unmeasured, tuple(model(*item) for item in snapshot.shares.items()), growth
        )
        if snapshot.free is not None:
            in_use = snapshot.total - snapshot.free - at_launch(gpu)
            gpu = replace(gpu, occupied=Part("other use at launch", in_use, "measured"))
        gpus.append(gpu)
    return tuple(gpus)


def job_of(setup: Setup, gpus: tuple[Gpu, ...], footprint: EngineFootprint, arguments: dict[str, Any]) -> Job:
    """`arguments` are SGLang's."""
    rollout, options = setup.rollout, Options.from_custom(setup.rollout.get("custom"))
    groups = setup.engine_size // footprint.attention_size  # with DP attention, each has its own KV cache
    running = max(1, (arguments["max_running_requests"] or 4096) // groups)
    longest = min(rollout.prompt_length + rollout.response_length, rollout.max_model_len or footprint.context)
    longest += _SEQUENCE_SLACK
    useful = arguments.get("max_total_tokens")
    if useful is None and setup.gets_syncs and footprint.plain_cache and not has_draft(rollout):
        useful = _sequences(setup, running, len(gpus) // footprint.attention_size) * longest + _PREFILL_CHUNK
    sleep, why_sleep = fixed_sleep(setup)
    unseen_neighbours = setup.job is None and setup.mode != "standalone"
    return Job(
        gpus=gpus,
        engine=_engine(setup, footprint, arguments, running, gpus[0].total),
        sync=_sync(setup, options, footprint),
        sequence_tokens=min(longest, useful or longest),
        useful_tokens=useful,
        fraction=users_fraction(rollout),
        most_tokens=arguments.get("max_total_tokens"),
        most_fraction=DEFAULT_FRACTION if unseen_neighbours else 1.0,
        sleep=sleep,
        why_sleep=why_sleep,
        why_not_drop=setup.why_not_drop,
        first_drop_saves=setup.why_stream is not None,
        cache_sleeps=rollout.free_cache_engine,
        training_is_known=_trains_plainly(setup) and not footprint.multimodal,
    )


def fixed_sleep(setup: Setup) -> tuple[str | None, str]:
    """What sleep does with the weights, and why, where the budget has no say."""
    if not setup.rollout.free_cache_engine:
        return "keep", "free_cache_engine is off"
    if setup.mode == "standalone":
        return "keep", "it has its GPUs to itself"
    if serves_adapter(setup.model):
        return "keep", "LoRA is served as an adapter"
    chosen = Options.from_custom(setup.rollout.get("custom")).sleep
    return None if chosen == "auto" else chosen, "as configured"


def _sequences(setup: Setup, running: int, caches: int) -> int:
    """The most sequences that one of the job's KV caches may hold at once."""
    job = setup.job
    if job is None:
        return running
    batch = max(job.data.train_batch_size, job.data.get("gen_batch_size") or 0) * setup.rollout.n
    if setup.rollout.multi_turn.enable or setup.rollout.agent.default_agent_loop != "single_turn_agent":
        return max(running, -(-batch // caches))  # a conversation keeps its prefix while it waits for a tool
    validates = job.trainer.val_before_train or job.trainer.test_freq > 0
    overlaps_steps = job.trainer.v1.trainer_mode != "sync" or "async_training" in job
    return running if validates or overlaps_steps else min(running, batch)


def _engine(setup: Setup, footprint: EngineFootprint, arguments: dict[str, Any], running: int, card: int) -> Engine:
    size, dims = setup.engine_size, footprint.dims
    graph_batch = 0
    if not arguments["disable_cuda_graph"]:
        graph_batch = min(running, arguments.get("cuda_graph_max_bs") or 512)
    piecewise = not arguments.get("disable_piecewise_cuda_graph")
    workspace = estimates.engine_workspace(dims, size, running, footprint.context, graph_batch, piecewise)
    chunk = arguments.get("chunked_prefill_size") or _PREFILL_CHUNK * (2 if card > 160 * GIB else 1)
    if chunk < 0:
        chunk = max(arguments.get("max_prefill_tokens") or 2 * _PREFILL_CHUNK, setup.rollout.prompt_length)
    activations = estimates.engine_activations(dims, size, footprint.attention_size, chunk, running)
    return Engine(
        size=size,
        weights=footprint.weights,
        token_bytes=footprint.token_bytes,
        process=estimates.engine_process(size),
        workspace=workspace + _DRAFT_MODEL * has_draft(setup.rollout),
        activations=activations + card // 20 * footprint.multimodal,
    )


def _sync(setup: Setup, options: Options, footprint: EngineFootprint) -> Sync | None:
    if not setup.gets_syncs:
        return None
    largest = 2 * footprint.dims.vocabulary * footprint.dims.hidden
    if setup.mode != "hybrid":  # the checkpoint engine has two buckets of its own
        largest += 2 * setup.rollout.checkpoint_engine.update_weights_bucket_megabytes * MIB
    bucket = None if options.bucket_mb == "auto" else options.bucket_bytes
    megatron_lora = (setup.model.get("lora") or {}).get("rank")
    reads_host_copy = _is_megatron(setup) and not megatron_lora and not setup.quantised_parameters
    return Sync(bucket, 4, largest, not reads_host_copy, setup.wakes_at_once)


def _trains_plainly(setup: Setup) -> bool:
    """We count Adam's state alone, and not the whole layers that FSDP gathers."""
    actor = setup.job.actor_rollout_ref.actor if setup.job and _is_megatron(setup) else None
    return actor is not None and actor.optim.optimizer == "adam" and not actor.megatron.use_megatron_fsdp


def _is_megatron(setup: Setup) -> bool:
    return setup.job is not None and setup.job.actor_rollout_ref.actor.strategy == "megatron"
