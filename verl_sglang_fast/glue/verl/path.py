"""The one place where settings decide a job's path. The checks, the launch, the budget and `plan` all ask here.

A job for which this says `direct` may still fall back, if the traces or the proof find a reason at start-up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.glue.verl.spec import ROLES, JobSpec
from verl_sglang_fast.options import PREFIX

VERLS_DELTAS = "delta_sharded"
_OURS_MAY_SERVE = ("nccl", VERLS_DELTAS, ROLLOUT_NAME)
_LOCAL_CONTROL = "enable_dp_attention_local_control_broadcast"


@dataclass(frozen=True)
class PathChoice:
    path: Literal["direct", "stream", "stock"]
    reason: str | None = None
    """Why it is not `direct`."""
    traces_export: bool = False
    """The export is traced at start-up, so even the first sleep knows which weights it may drop."""


def choose_path(job: JobSpec) -> PathChoice:
    if job.rollout.lora == "adapter":  # the base weights go once, by `stream`
        return PathChoice("stock", "LoRA is served as an adapter")
    reason = _why_stream(job)
    if reason:
        return PathChoice("stream", reason)
    if job.rollout.options.path == "stream":
        return PathChoice("stream", "as configured", traces_export=True)
    return PathChoice("direct", traces_export=True)


def standalone_job(job: JobSpec) -> tuple[JobSpec, PathChoice]:
    """The job as its replicas on GPUs of their own see it. For `direct` or an adapter, ours replaces `nccl`."""

    def fed_by(backend: str) -> JobSpec:
        return replace(job, rollout=replace(job.rollout, checkpoint_backend=backend), mode="standalone", origin=None)

    backend = job.rollout.checkpoint_backend
    ours_may_serve = backend in _OURS_MAY_SERVE
    choice = choose_path(fed_by(ROLLOUT_NAME if ours_may_serve else backend))
    if ours_may_serve:
        backend = ROLLOUT_NAME if choice.path == "direct" or job.rollout.lora == "adapter" else "nccl"
    return replace(fed_by(backend), trainer=None), choice


def why_no_adapter_apart(job: JobSpec) -> str | None:
    """None also if the job has no LoRA adapter, or no engines on GPUs of their own."""
    rollout = job.rollout
    if rollout.lora != "adapter" or not rollout.own_nodes:
        return None
    if rollout.checkpoint_backend not in _OURS_MAY_SERVE:
        return f"the checkpoint engine {rollout.checkpoint_backend} would never send a LoRA adapter"
    if rollout.dp > 1:
        return "SGLang takes no new LoRA adapter in a data-parallel engine"
    return None


def reads_host_copy(job: JobSpec) -> bool:
    """Whether a sync reads an offloaded actor where it lies. Otherwise its parameters return to the GPU for it."""
    if job.trainer is None or job.rollout.lora:
        return False
    actor = job.trainer.actor
    return actor.is_megatron and not actor.megatron_fsdp and not actor.quantized_by


def ruled_out(job: JobSpec) -> Iterator[str]:
    """A message for each of the user's options that the job's other settings make impossible."""
    choice = choose_path(job)
    if job.rollout.options.path == "direct" and choice.path != "direct":
        yield f"{PREFIX}.path=direct cannot be used, because {choice.reason}. Set path=auto."
    yield from sleep_ruled_out(job)


def continuing_ruled_out(job: JobSpec) -> Iterator[str]:
    reason = _why_requests_restart(job) if job.rollout.options.in_flight == "continue" else None
    if reason:
        yield f"{PREFIX}.in_flight=continue cannot be used, because {reason}. Set in_flight=restart."


def _why_requests_restart(job: JobSpec) -> str | None:
    if not job.rollout.own_nodes:
        return "it needs engines on GPUs of their own, and these give up their KV cache to the trainer"
    if job.rollout.disaggregated_sizes:
        return "a request would pass from one engine to another in the middle of a sync"
    if job.rollout.sglang_arguments.get(_LOCAL_CONTROL):
        return f"with {_LOCAL_CONTROL}, an engine's ranks may get a sync at different passes"
    choice = standalone_job(job)[1]
    return None if choice.path == "direct" else f"it needs direct, and the path is {choice.path} ({choice.reason})"


def sleep_ruled_out(job: JobSpec) -> Iterator[str]:
    reason = job.why_not_drop
    if reason and job.rollout.options.sleep == "drop":
        yield f"{PREFIX}.sleep=drop would lose the engine's weights, because {reason}. Use auto, keep or backup."


def _why_stream(job: JobSpec) -> str | None:
    if job.rollout.lora and job.rollout.quantization:
        return "a copy cannot both merge LoRA and quantize"
    if job.mode != "hybrid" and job.rollout.checkpoint_backend != ROLLOUT_NAME:
        return f"this engine gets its weights from the checkpoint engine {job.rollout.checkpoint_backend}"
    if job.trainer is None:
        return None
    actor = job.trainer.actor
    if job.rollout.lora and not actor.is_megatron:
        return "direct merges LoRA only for Megatron"
    if actor.quantized_by:
        return f"with {actor.quantized_by}, the trainer's parameters are quantized"
    if actor.megatron_fsdp:
        return "direct needs Megatron's DDP or FSDP2"
    if actor.strategy == "fsdp":
        return f"direct needs Megatron's DDP or FSDP2, as with {ROLES['actor']}.strategy=fsdp2"
    return None
