"""What the budget needs to know of a job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MIB, GIB = 1 << 20, 1 << 30

Basis = Literal["measured", "computed", "estimated"]


class Part(NamedTuple):
    name: str
    nbytes: int
    basis: Basis


@dataclass(frozen=True)
class Model:
    """One rank's share of a model in the trainer's process: the actor, the reference or the critic."""

    role: str
    parameters: int
    gradients: int = 0
    masters: int = 0
    """The optimizer's own copy of the parameters."""
    moments: int = 0
    """The optimizer's state that appears at its first step, long after the KV cache was sized."""
    on_host: int = 0
    """Optimizer state that never visits the GPU."""
    activations: int = 0
    """With every sequence at its longest."""
    likely_activations: int = 0
    """With sequences as short as they may plausibly be."""
    parameters_stay: bool = True
    gradients_stay: bool = True
    optimizer_stays: bool = True

    def resting(self, stepped: bool) -> int:
        """What it leaves on the GPU between its turns."""
        nbytes = 0
        if self.parameters_stay:
            nbytes += self.parameters
        if self.gradients_stay:
            nbytes += self.gradients
        if self.optimizer_stays:
            nbytes += self._optimizer(stepped)
        return nbytes

    @property
    def working(self) -> int:
        return self.parameters + self.gradients + self.masters + self.moments

    def offloaded(self, stepped: bool) -> int:
        nbytes = 0
        if not self.parameters_stay:
            nbytes += self.parameters
        if not self.optimizer_stays:
            nbytes += self._optimizer(stepped)
        return nbytes

    def _optimizer(self, stepped: bool) -> int:
        return self.masters + self.moments if stepped else self.masters


@dataclass(frozen=True)
class Gpu:
    host: str
    total: int
    occupied: Part
    """In use before the engine starts, beside the models' tensors: CUDA contexts, NCCL and other jobs."""
    models: tuple[Model, ...] = ()
    growth: int = 0
    """What the trainer's process gains in its first step, beside the models' tensors."""


@dataclass(frozen=True)
class Engine:
    """One rank of an inference engine."""

    size: int
    weights: int
    token_bytes: int
    process: int
    """Taken before the engine measures the free memory of which it uses a fraction."""
    workspace: int
    """Taken after that and kept in sleep, such as CUDA graphs."""
    activations: int


@dataclass(frozen=True)
class SyncBuffers:
    bucket: int | None
    """None leaves its size to the budget."""
    buckets: int
    """How many exist at once."""
    largest_tensor: int
    reloads_actor: bool
    """An offloaded actor's parameters come back to the GPU for it."""
    beside_cache: bool = False
    """The engine can wake its weights only together with its KV cache."""


@dataclass(frozen=True)
class Host:
    free: int
    limit: int | None
    """The cgroup's limit, if that and not the machine is what bounds `free`."""


@dataclass(frozen=True)
class Job:
    gpus: tuple[Gpu, ...]
    """In rank order. Each run of `engine.size` of them is a replica."""
    engine: Engine
    sync: SyncBuffers | None
    sequence_tokens: int
    useful_tokens: int | None
    """The most KV cache that the workload can fill, where that is known."""
    fraction: float | None = None
    """The user's."""
    most_tokens: int | None = None
    """The user's."""
    most_fraction: float = 1.0
    sleep: str | None = None
    """One of keep, drop and backup, where the budget has no choice."""
    why_sleep: str = "as configured"
    why_not_drop: str | None = None
    first_drop_saves: bool = False
    """Only the first sync shows which weights it overwrites, so the sleep before it saves them all."""
    cache_sleeps: bool = True
    training_is_known: bool = True
    """Otherwise the models' sizes are a rough guide, on which no job is refused and no weights are kept."""
    hosts: Mapping[str, Host] = field(default_factory=dict)
    """Empty where they have not been measured."""
