"""Every estimate in the budget: what can be neither measured nor computed before the engine starts.

docs/status.md says which of them have been checked against a run.
"""

from __future__ import annotations

from dataclasses import dataclass

from verl_sglang_fast.memory.job import GIB, MIB, Peers
from verl_sglang_fast.transport.nccl_memory import CHANNEL_BYTES, CONNECTION_BYTES, USUAL_ROOM, channels_to_each

USABLE_SHARE = 0.99
"""CUDA reports 79.2 GiB for an 80 GB H100, 95.0 for a 96 GB H20 and 139.8 for a 141 GB H200."""
CUDA_CONTEXT = 640 * MIB
HOST_PER_PROCESS = 3 * GIB
MARGIN = 0.01
"""Of the card, for what no estimate names."""
PINNED_ROUNDING = 1 / 3
"""PyTorch rounds each pinned allocation up to a power of two."""

_COMMUNICATOR = 640 * MIB
_EXCHANGE_COMMUNICATOR = 256 * MIB
"""Without its local peers' buffers. It runs no collectives, and so has none of theirs."""
JOINED_GROUPS = _COMMUNICATOR + 2 * _EXCHANGE_COMMUNICATOR + USUAL_ROOM
"""Our checkpoint engine's broadcast and its exchange, which the first sync makes."""
DEEPEP = 2 * GIB
"""Its buffers for NVLink and RDMA, in the trainer or in the engine."""
SYMMETRIC_MEMORY = 4 * GIB
"""SGLang's default under `enable_symm_mem`."""
_PARALLEL_KIND = 2 * GIB
"""Megatron has several communicators for each. Users have measured 7 GB in all for three kinds, and 9.5 GB for four."""
_MOST_EXPANDED_TOKENS = 128 << 10
_FRAGMENTATION = 1.5


@dataclass(frozen=True)
class ModelDims:
    """Of a whole model, in numbers for each token."""

    layers: int
    hidden: int
    attention: int
    """Queries, keys, values and the output, over all heads."""
    mlp: int
    """The inner width that one token passes through: all its experts together."""
    experts: int
    """For each token, or 0."""
    vocabulary: int
    expanded: int = 0
    """MLA's keys and values, over all heads, once they are expanded from the cache. 0 without MLA."""


def usable_bytes(advertised_gb: float) -> int:
    return int(advertised_gb * USABLE_SHARE * GIB)


def trainer_process(ranks: int) -> int:
    """With verl's communicator over all ranks. A launch measures this instead."""
    if ranks == 1:
        return CUDA_CONTEXT
    return CUDA_CONTEXT + _COMMUNICATOR


def exchange(peers: Peers, channels: int) -> int:
    """It connects once the engine has started, so a launch cannot measure it."""
    communicators = bool(peers.local) + bool(peers.remote)
    return communicators * _EXCHANGE_COMMUNICATOR + local_buffers(peers, channels)


def local_buffers(peers: Peers, channels: int) -> int:
    return channels * peers.local * CHANNEL_BYTES


def wanted_staging(weights: int) -> int:
    """For an engine rank with that many bytes. It holds a delta of 3%, or all of a small model."""
    return max(weights // 20, min(weights + weights // 10 + MIB, 256 * MIB))


def packed_delta(sent: int, bucket: int) -> int:
    """The room in which a trainer rank packs its delta, if a whole sync takes `sent` bytes from it."""
    return min(sent, max(bucket, sent // 10))


def exchange_on_host(peers: Peers) -> int:
    return channels_to_each(peers.remote) * peers.remote * CONNECTION_BYTES


def trainer_growth(parallel_kinds: int) -> int:
    """Kernels, library workspaces, and NCCL's buffers for each kind of parallelism, which appear on first use."""
    return GIB + _PARALLEL_KIND * parallel_kinds


def engine_process(size: int) -> int:
    if size == 1:
        return CUDA_CONTEXT
    return CUDA_CONTEXT + 2 * _COMMUNICATOR


def engine_workspace(dims: ModelDims, size: int, running: int, context: int, graph_batch: int, piecewise: bool) -> int:
    """The terms for the engine's size and for piecewise graphs are SGLang's own rules of thumb."""
    token_table = 4 * running * context
    nbytes = GIB + token_table
    if graph_batch:
        nbytes += GIB + graph_batch * (2 * MIB + 12 * dims.vocabulary)
    if piecewise:
        nbytes += 3 * GIB // 2
    if size > 1:
        nbytes += size * GIB // 8
    return nbytes


def engine_activations(dims: ModelDims, size: int, attention_size: int, prefill_tokens: int, running: int) -> int:
    """One layer of a full prefill chunk, and the logits of a full batch with the sampler's copies of them."""
    numbers = (6 + dims.experts) * dims.hidden + dims.attention // attention_size + 3 * dims.mlp // size
    return int(_FRAGMENTATION * (2 * numbers * prefill_tokens + 32 * running * dims.vocabulary)) + GIB // 2


def expanded_prefixes(dims: ModelDims, attention_size: int, cached_tokens: int) -> int:
    """With FlashInfer or FlashAttention, a prefill expands many cached tokens of one layer at once."""
    return 2 * min(cached_tokens, _MOST_EXPANDED_TOKENS) * dims.expanded // attention_size


def layer_activations(dims: ModelDims, tokens: int) -> int:
    """What one layer saves for its backward pass."""
    return 2 * tokens * ((6 + 2 * dims.experts) * dims.hidden + dims.attention + 3 * dims.mlp)


def layer_input(dims: ModelDims, tokens: int) -> int:
    return 2 * tokens * dims.hidden


def logits(dims: ModelDims, tokens: int, fused: bool = False) -> int:
    """In bf16, with the copies that log-probabilities and entropy take. A fused kernel makes only the gradient."""
    return (2 if fused else 10) * tokens * dims.vocabulary
