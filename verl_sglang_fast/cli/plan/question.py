"""What `plan` is asked, and what it finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from verl_sglang_fast.glue.verl.spec import JobSpec
from verl_sglang_fast.memory.budget import Budget
from verl_sglang_fast.memory.phases import Usage

QUESTION = "question.pickle"
ANSWER = "answer.pickle"
"""In a folder that only this user can open."""


@dataclass(frozen=True)
class Hardware:
    gpu_gb: float
    host_gb: float | None = None
    nvlink_gpus: int | None = None
    """How many share one NVLink domain, if that is larger than a node."""


@dataclass(frozen=True)
class Question:
    spec: JobSpec
    """With `edits` made."""
    source: Path
    fields: dict[str, Any]
    hardware: Hardware
    edits: list[str]
    warnings: list[str]
    variables: dict[str, str]
    """For the process that builds the engine."""


@dataclass(frozen=True)
class Plan:
    figures: dict[str, Any]
    text: str


class Traffic(NamedTuple):
    """Into one engine rank."""

    path: str
    reason: str | None
    received: int
    stock_received: int


class Layout(NamedTuple):
    """Another way to put the engines on the same GPUs."""

    overrides: list[str]
    sequences: int
    description: str


@dataclass(frozen=True)
class Capacity:
    """In sequences of full length, over all engines."""

    held: int
    wanted: int
    layouts: list[Layout] = field(default_factory=list)
    """Those that hold more, the best first."""


class Budgeted(NamedTuple):
    """One side of a job: the trainer's GPUs, or those that the rollout has to itself."""

    budget: Budget
    remedy: list[str] | None
    traffic: Traffic
    capacity: Capacity

    @property
    def phases(self) -> dict[str, Usage]:
        """Each on its tightest GPU."""
        tightest = {}
        for name in self.budget.decisions[0].phases:
            usages = [each.phases[name] for each in self.budget.decisions]
            tightest[name] = min(usages, key=lambda usage: usage.spare)
        return tightest

    @property
    def has_settings(self) -> bool:
        """False if no fraction can work."""
        return self.budget.job.fraction is not None or self.budget.tightest.phases["generation"].spare >= 0
