"""What lies on one GPU in each phase of a step."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from verl_sglang_fast.memory.estimates import MARGIN, exchange, packed_delta
from verl_sglang_fast.memory.job import OPTIMIZER, PARAMETERS, Gpu, Job, Model, OffloadPlan, Part
from verl_sglang_fast.transport.nccl_memory import USUAL_ROOM, channels_within

KV_CACHE = "KV cache"
TRAINING = "training"
_EXPORT_COPIES = 3
"""Of the largest tensor: its gathered shards, the joined tensor, and the engine's copy."""
_RECEIVING_BUCKETS = 3
"""Two in the ring, and one from which a rollout rank forwards."""
_FEWEST_CHANNELS = 4
"""With fewer, a rack's NVLink would be no faster than its network."""


@dataclass(frozen=True)
class Choices:
    kv: int
    keep_weights: bool
    bucket: int
    offload: OffloadPlan = field(default_factory=OffloadPlan)
    channels: int | None = None
    """To each local peer. None stands for `usual_channels`."""
    staging: int = 0


@dataclass(frozen=True)
class Usage:
    rank: int
    total: int
    parts: tuple[Part, ...]

    @property
    def spare(self) -> int:
        return self.total - sum(part.nbytes for part in self.parts)

    @property
    def spare_at_best(self) -> int:
        """If every estimate turned out to be nothing."""
        return self.total - sum(part.nbytes for part in self.parts if part.basis != "estimated")

    @property
    def holds_cache(self) -> bool:
        return any(part.name == KV_CACHE for part in self.parts)


def usual_channels(job: Job) -> int:
    """Those that the exchange gets before the KV cache is sized."""
    return max(_FEWEST_CHANNELS, channels_within(USUAL_ROOM, job.peers.local))


def phases(job: Job, gpu: Gpu, rank: int, choices: Choices) -> dict[str, Usage]:
    """With every sequence at its longest. All but the launch are from the second step on, when Adam's state exists."""
    engine = job.engine
    weights = Part("engine weights", engine.weights, "computed")
    cache = Part(KV_CACHE, choices.kv, "computed")
    always = [
        gpu.occupied,
        Part("engine process and graphs", engine.process + engine.workspace, "estimated"),
        Part("exchange", exchange(job.peers, choices.channels or usual_channels(job)), "estimated"),
        Part("margin", int(MARGIN * gpu.total), "estimated"),
    ]
    if choices.staging:
        always.append(Part("staged delta", choices.staging, "computed"))
    later = [*always, Part("trainer growth", gpu.growth, "estimated")]
    models = [model.under(choices.offload) for model in gpu.models]
    resting = sum(model.resting(stepped=True) for model in models)
    cache_asleep = [] if job.cache_sleeps else [cache]
    asleep = [weights, *cache_asleep] if choices.keep_weights else cache_asleep

    def trainer(nbytes: int) -> Part:
        return Part("trainer tensors", nbytes, "computed" if job.training_is_known else "estimated")

    def activations(nbytes: int) -> Part:
        return Part("activations", nbytes, "estimated")

    found = {
        "launch": [*always, trainer(at_launch(gpu)), weights, cache],
        "generation": [*later, trainer(resting), weights, cache, activations(engine.activations)],
        "sleep": [*later, trainer(resting), *asleep],
    }
    if job.deltas.beside_requests:
        found["generation"].append(Part("sync buffers", _RECEIVING_BUCKETS * choices.bucket, "estimated"))
    turns = []
    for model in models:
        tensors = resting + _visiting(model, models, choices.offload)
        turns.append((tensors, model.activations))
    if turns:
        tensors, saved = max(turns, key=sum)
        found[TRAINING] = [*later, trainer(tensors), activations(saved), *asleep]
    if job.sync is not None:
        tensors = resting
        for model in models:
            if model.role == "actor" and job.sync.reloads_actor:
                tensors += model.leaving()[PARAMETERS]
            if model.role == "actor" and "actor" in choices.offload.late:
                tensors += model.leaving()[OPTIMIZER]
        staged = job.sync.buckets * choices.bucket + _EXPORT_COPIES * job.sync.largest_tensor
        staged += 2 * packed_delta(job.deltas.sent, choices.bucket)  # as it is packed, and as it is sent
        awake = [cache] if job.sync.beside_cache else cache_asleep
        found["sync"] = [*later, trainer(tensors), weights, Part("sync buffers", staged, "estimated"), *awake]
    found["waking"] = [*later, trainer(resting), weights, cache]
    return {name: Usage(rank, gpu.total, tuple(parts)) for name, parts in found.items()}


def tightest(job: Job, ranks: range, choices: Choices) -> dict[str, Usage]:
    """For each phase, the rank that has least to spare."""
    each = [phases(job, gpu, rank, choices) for gpu, rank in distinct_gpus(job, ranks).items()]
    return {name: min((found[name] for found in each), key=lambda usage: (usage.spare, usage.rank)) for name in each[0]}


def distinct_gpus(job: Job, ranks: range) -> dict[Gpu, int]:
    """Each with the first rank that has it."""
    # By identity first, which is quick: the ranks of one pipeline stage share their models.
    firsts = {
        (id(job.gpus[n].models), job.gpus[n].occupied, job.gpus[n].total, job.gpus[n].growth): n
        for n in reversed(ranks)
    }
    return {replace(job.gpus[rank], host=""): rank for rank in sorted(firsts.values(), reverse=True)}


def at_launch(gpu: Gpu) -> int:
    return sum(model.resting(stepped=False) for model in gpu.models)


def _visiting(model: Model, models: list[Model], plan: OffloadPlan) -> int:
    """The most bytes of offloaded tensors that are on the GPU in one of this model's passes."""
    others = {other.role: other.leaving() for other in models if other is not model}
    training = sum(model.leaving().values())
    scoring = 0
    if plan.prefetch:
        scoring = sum(each.leaving()[PARAMETERS] for each in models)
        if model.role == "critic" and "actor" in others:
            training += others["actor"][PARAMETERS]
    if model.role == "actor" and "critic" in plan.late and "critic" in others:
        training += others["critic"][OPTIMIZER]
    return max(training, scoring)
