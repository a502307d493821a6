"""Which of a Megatron trainer's tensors we can offload. A launch asks the real model, and `plan` the settings."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFacts:
    subclass: str | None = None
    """Words for a parameter that is no plain tensor, if it has one."""
    in_megatrons_ddp: bool = True
    has_distributed_optimizer: bool = True
    registers_buffers: bool = False
    shares_buffers: bool = False

    def obstacle(self) -> str | None:
        if self.subclass:
            return self.subclass
        if not self.in_megatrons_ddp:
            return "it is not in Megatron's DDP"
        if not self.has_distributed_optimizer:
            return "it has no distributed optimizer"
        if self.registers_buffers:  # emptied and filled again, they would lie outside the registered pool
            return "its buffers are registered with NCCL"
        if self.shares_buffers:
            return "its buffers share their memory"
        return None


@dataclass(frozen=True)
class OptimizerFacts:
    runs_on_cpu: bool
    is_distributed_adam: bool
    has_fp8_moments: bool

    def obstacle(self) -> str | None:
        if self.runs_on_cpu:
            return "it runs on the CPU"
        if not self.is_distributed_adam:
            return "it is not Megatron's distributed Adam"
        if self.has_fp8_moments:
            return "its moments are in FP8"
        return None
