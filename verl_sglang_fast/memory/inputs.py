"""What has been found out about the GPUs and the model: measured at a launch, and worked out in `plan`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from verl_sglang_fast.memory.estimates import ModelDims
from verl_sglang_fast.memory.job import Host, TrainerPart

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class EngineFootprint:
    """One rank of the engine's real model, built without memory."""

    weights: int
    token_bytes: int
    plain_cache: bool
    """Every layer caches every token. Otherwise `token_bytes` includes the pools that grow in step with the tokens."""
    attention_size: int
    """The ranks that share one sequence's attention."""
    context: int
    multimodal: bool
    dims: ModelDims
    fixed_cache: int = 0
    """The pools that do not grow with the tokens, such as a hybrid model's state for draft tokens."""
    adapter: int = 0
    """SGLang's pool for LoRA adapters, which is among `weights`."""
    splits_attention: bool = False
    """The model has code for DP attention."""
    left_out: tuple[str, ...] = ()
    """SGLang's arguments with which the model could not be built here, each with the cause."""


@dataclass(frozen=True)
class ParameterCounts:
    """The numbers of parameters that one trainer rank holds of one model."""

    dense: int
    expert: int = 0
    frozen: int = 0
    stage: int = 0
    layers: int = 0
    """In this pipeline stage, or 0 if the rank runs all of them."""

    @classmethod
    def of(cls, modules: Iterable[nn.Module], stage: int = 0) -> ParameterCounts:
        dense = expert = frozen = layers = 0
        for module in modules:
            for name, parameter in module.named_parameters():
                count = getattr(parameter, "_local_tensor", parameter).numel()
                if not parameter.requires_grad:
                    frozen += count
                elif ".mlp.experts." in name:
                    expert += count
                else:
                    dense += count
            layers += sum(getattr(part, "num_layers_per_pipeline_rank", 0) for part in module.modules())
        return cls(dense, expert, frozen, stage, layers)


@dataclass(frozen=True)
class GpuSnapshot:
    """One GPU, when the trainer has started and the engine has not."""

    host: str
    total: int
    free: int | None = None
    """None where there is no GPU to ask."""
    parameters: Mapping[str, ParameterCounts] = field(default_factory=dict)
    """By role."""
    host_memory: Host | None = None
    offloadable: frozenset[TrainerPart] = frozenset()
    """The parts that we offload, and not verl."""
    nvlink_domain: str | None = None
    """Equal for the GPUs that NVLink joins. None stands for the host."""
