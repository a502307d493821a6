"""Turn a job's spec and the snapshots of its GPUs into the budget's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import ceil
from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.verl.autotune.trainer_memory import growth_of, model_of
from verl_sglang_fast.glue.verl.path import choose_path, reads_host_copy
from verl_sglang_fast.glue.verl.spec import DEFAULT_FRACTION, NO_ENGINE, JobSpec
from verl_sglang_fast.memory import estimates
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.memory.job import (
    GIB,
    MIB,
    OPTIMIZER,
    PARAMETERS,
    SYNC_BUCKETS,
    Deltas,
    Engine,
    Gpu,
    Job,
    Model,
    Part,
    SyncBuffers,
    TrainerPart,
)
from verl_sglang_fast.memory.phases import at_launch

_PREFILL_CHUNK = 8192
"""SGLang's default on cards of 60 to 160 GB."""
_DRAFT_MODEL = 6 * GIB
"""SGLang 0.5.12 loads it after the KV cache is sized, and allows as much for it."""
_SEQUENCE_SLACK = 16
"""SGLang takes no request that would need its last few tokens."""


def gpus_of(spec: JobSpec, ranks: int, snapshots: Sequence[GpuSnapshot], footprint: EngineFootprint) -> tuple[Gpu, ...]:
    """The job has `ranks` GPUs. Any beyond those of `snapshots` repeat them."""
    trainer = spec.trainer

    def model(role: str, counts: ParameterCounts, offloadable: frozenset[TrainerPart]) -> Model:
        assert trainer is not None
        settings = replace(trainer.models[role], ranks=ranks)
        ours = frozenset(part.kind for part in offloadable if part.role == role)
        if spec.rollout.options.offload == "auto":
            settings = replace(
                settings,
                param_offload=settings.param_offload or PARAMETERS in ours,
                optimizer_offload=settings.optimizer_offload or OPTIMIZER in ours,
            )
        return model_of(settings, spec.rollout, counts, footprint.dims, ours)

    @cache
    def models_of(
        held: tuple[tuple[str, ParameterCounts], ...], offloadable: frozenset[TrainerPart]
    ) -> tuple[Model, ...]:
        return tuple(model(role, counts, offloadable) for role, counts in held)

    growth = growth_of(replace(trainer.actor, ranks=ranks), footprint.dims) if trainer else 0
    if spec.rollout.own_nodes and spec.rollout.checkpoint_backend == ROLLOUT_NAME:
        growth += estimates.JOINED_GROUPS
    unmeasured = Part("trainer process", estimates.trainer_process(ranks), "estimated")
    gpus = []
    for snapshot in snapshots:
        models = models_of(tuple(snapshot.parameters.items()), snapshot.offloadable)
        gpu = Gpu(snapshot.host, snapshot.total, unmeasured, models, growth)
        if snapshot.free is not None:
            in_use = snapshot.total - snapshot.free - at_launch(gpu)
            gpu = replace(gpu, occupied=Part("other use at launch", in_use, "measured"))
        gpus.append(gpu)
    return tuple(gpus)


def job_of(
    spec: JobSpec, ranks: int, gpus: tuple[Gpu, ...], footprint: EngineFootprint, arguments: dict[str, Any]
) -> Job:
    """`arguments` are SGLang's."""
    rollout = spec.rollout
    groups = rollout.engine_size // footprint.attention_size  # with DP attention, each has its own KV cache
    running = max(1, (arguments["max_running_requests"] or 4096) // groups)
    longest = min(rollout.sequence_length, rollout.max_model_len or footprint.context) + _SEQUENCE_SLACK
    # The pool for recurrent state follows the fraction, whatever caps the tokens.
    useful = most_tokens = arguments.get("max_total_tokens") if footprint.plain_cache else None
    if useful is None and spec.gets_syncs and footprint.plain_cache and not rollout.has_draft:
        useful = _sequences(spec, running, ranks // footprint.attention_size) * longest + _PREFILL_CHUNK
    sleep, why_sleep = fixed_sleep(spec)
    unseen_neighbours = spec.trainer is None and spec.mode != "standalone"
    most_fraction = DEFAULT_FRACTION if unseen_neighbours else 1.0
    job = Job(
        gpus=gpus,
        engine=_engine(spec, footprint, arguments, running, gpus[0].total),
        sync=_sync_buffers(spec, footprint),
        sequence_tokens=min(longest, useful or longest),
        useful_tokens=useful,
        fraction=rollout.fraction,
        most_tokens=most_tokens,
        most_fraction=most_fraction,
        sleep=sleep,
        why_sleep=why_sleep,
        why_not_drop=spec.why_not_drop,
        first_drop_saves=not choose_path(spec).traces_export,
        cache_sleeps=rollout.frees_cache,
        training_is_known=_trains_plainly(spec) and not footprint.multimodal,
        chooses_offload=rollout.options.offload == "auto",
        steps_in_order=spec.trainer is not None and spec.trainer.synchronous,
        uncounted=tuple(f"engine_kwargs.sglang.{name}" for name in footprint.left_out),
        deltas=_deltas(spec, ranks, footprint),
    )
    if spec.mode == NO_ENGINE:
        nothing = Engine(size=1, weights=0, token_bytes=1, process=0, workspace=0, activations=0)
        return replace(job, engine=nothing, sequence_tokens=0, useful_tokens=0, fraction=None, sleep="keep")
    return job


def fixed_sleep(spec: JobSpec) -> tuple[str | None, str]:
    """What sleep does with the weights, and why, where the budget has no say."""
    if not spec.rollout.frees_cache:
        return "keep", "free_cache_engine is off"
    if spec.mode == "standalone":
        return "keep", "it has its GPUs to itself"
    if spec.rollout.lora == "adapter":
        return "keep", "LoRA is served as an adapter"
    chosen = spec.rollout.options.sleep
    return None if chosen == "auto" else chosen, "as configured"


def _sequences(spec: JobSpec, running: int, caches: int) -> int:
    """The most sequences that one of the job's KV caches may hold at once."""
    trainer = spec.trainer
    samples = spec.rollout.samples
    if trainer is None:
        return running
    if spec.rollout.multi_turn:  # a conversation keeps its prefix while it waits for a tool
        return max(running, ceil(trainer.prompts_per_step * samples / caches))
    if trainer.prompts_at_once is None:
        return running
    return min(running, trainer.prompts_at_once * samples)


def _engine(spec: JobSpec, footprint: EngineFootprint, arguments: dict[str, Any], running: int, card: int) -> Engine:
    size = spec.rollout.engine_size
    dims = footprint.dims
    groups = size // footprint.attention_size  # each rank computes the logits of all of them
    graph_batch = 0
    if not arguments["disable_cuda_graph"]:
        largest = arguments.get("cuda_graph_max_bs") or arguments.get("cuda_graph_max_bs_decode") or 512
        graph_batch = groups * min(running, largest)
    piecewise = not (arguments.get("disable_piecewise_cuda_graph") or arguments.get("disable_prefill_cuda_graph"))
    workspace = estimates.engine_workspace(dims, size, running, footprint.context, graph_batch, piecewise)
    if spec.rollout.has_draft:
        workspace += _DRAFT_MODEL
    if arguments.get("moe_a2a_backend", "none") != "none":
        workspace += estimates.DEEPEP
    if arguments.get("enable_symm_mem"):
        workspace += estimates.SYMMETRIC_MEMORY
    chunk = arguments.get("chunked_prefill_size") or _PREFILL_CHUNK * (2 if card > 160 * GIB else 1)
    if chunk < 0:
        chunk = max(arguments.get("max_prefill_tokens") or 2 * _PREFILL_CHUNK, spec.rollout.prompt_length)
    activations = estimates.engine_activations(dims, size, footprint.attention_size, chunk, groups * running)
    if arguments.get("attention_backend") not in ("triton", "torch_native"):
        activations += estimates.expanded_prefixes(
            dims, footprint.attention_size, running * spec.rollout.sequence_length
        )
    if footprint.multimodal:
        activations += card // 20
    return Engine(
        size=size,
        weights=footprint.weights,
        token_bytes=footprint.token_bytes,
        process=estimates.engine_process(size),
        workspace=workspace,
        activations=activations,
        fixed_cache=footprint.fixed_cache,
    )


def _sync_buffers(spec: JobSpec, footprint: EngineFootprint) -> SyncBuffers | None:
    if not spec.gets_syncs:
        return None
    options = spec.rollout.options
    largest = 2 * footprint.dims.vocabulary * footprint.dims.hidden
    if spec.mode != "hybrid" and spec.rollout.checkpoint_backend != ROLLOUT_NAME:  # it has two buckets of its own
        largest += 2 * spec.rollout.checkpoint_bucket_mb * MIB
    bucket = None if options.bucket_mb == "auto" else options.bucket_bytes
    return SyncBuffers(bucket, SYNC_BUCKETS, largest, not reads_host_copy(spec), spec.wakes_at_once)


def _deltas(spec: JobSpec, ranks: int, footprint: EngineFootprint) -> Deltas:
    rollout = spec.rollout
    options = rollout.options
    if not spec.gets_syncs or rollout.checkpoint_backend != ROLLOUT_NAME or rollout.lora == "adapter":
        return Deltas()
    if spec.mode == "standalone":
        staging = None if options.staging_mb == "auto" else options.staging_bytes
        return Deltas(staging=staging, beside_requests=options.in_flight == "continue")
    sends = rollout.own_nodes and options.staging_bytes
    return Deltas(sent=footprint.weights * rollout.engine_size // ranks if sends else 0)


def _trains_plainly(spec: JobSpec) -> bool:
    """We count Adam's state alone, and not the whole layers that FSDP gathers."""
    if spec.trainer is None:
        return False
    actor = spec.trainer.actor
    return actor.is_megatron and actor.optimizer.name == "adam" and not actor.megatron_fsdp
