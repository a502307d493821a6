"""Whether this machine has the memory to train a pretrained model in the demo."""

from __future__ import annotations

from typing import NamedTuple

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.job import GIB

MICRO_BATCH = 16
"""The sequences of one forward pass."""

_TRAINER = 2 + 4 + 4 + 8
"""Bytes for each parameter: itself, its gradient, its master copy and Adam's moments."""
_ENGINE = 2
_TRANSIENT = 4
"""For the optimizer's temporary tensors."""
_PROCESSES_ON_HOST = 8 * GIB
"""With this, the estimate is a tenth above the 10.7 GiB that SmolLM2-135M took on the CPU."""
_PROCESSES_ON_GPU = 5 * GIB
"""CUDA contexts, workspaces and the KV cache. It has not been checked against a run."""


class Size(NamedTuple):
    parameters: int
    layers: int
    hidden: int
    vocabulary: int


def needs(size: Size, sequence_tokens: int, device: str) -> dict[str, int]:
    """Bytes at the job's peak, on the "host" and, if it runs on one, on the "GPU"."""
    # Bytes for each token.
    saved_for_backward = 40 * size.layers * size.hidden
    logits = 10 * size.vocabulary
    activations = MICRO_BATCH * sequence_tokens * (saved_for_backward + logits)
    job = (_TRAINER + _ENGINE + _TRANSIENT) * size.parameters + activations
    backup = _ENGINE * size.parameters
    if device == "cuda":
        return {"GPU": _PROCESSES_ON_GPU + job, "host": _PROCESSES_ON_HOST + backup}
    return {"host": _PROCESSES_ON_HOST + backup + job}


def check_fit(model: str, size: Size, sequence_tokens: int, device: str) -> None:
    for place, needed in needs(size, sequence_tokens, device).items():
        free = _free_on_gpu() if place == "GPU" else measure_host().free
        if needed > free:
            raise ConfigError(
                f"{model} does not fit this machine. Training its {size.parameters / 1e6:,.0f} million parameters "
                f"needs about {needed / GIB:,.1f} GiB of {place} memory, and {free / GIB:,.1f} GiB is free. "
                "Choose a smaller model, or free some memory."
            )


def _free_on_gpu() -> int:
    import torch

    return torch.cuda.mem_get_info()[0]
