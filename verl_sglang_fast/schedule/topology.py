"""Which ranks of a sync send weights, and which receive them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """All numbers are ranks of one group."""

    hosts: Sequence[str]
    """Of every rank."""
    trainer_ranks: Sequence[int]
    """The ranks that hold the trainer's shards."""
    rollout_ranks: Sequence[int]
    """The ranks that each feed the engine rank on their own GPU. Those of one engine follow each other."""

    @property
    def apart(self) -> bool:
        """Whether the engines have GPUs of their own."""
        return self.trainer_ranks[0] != self.rollout_ranks[0]
