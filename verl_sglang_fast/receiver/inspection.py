"""The engine's side of the proof: poison tensors before a load, and describe all that the model holds after it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cache

import torch
from torch import Tensor, nn

from verl_sglang_fast.kernels.checksum import checksums
from verl_sglang_fast.trace.object_graph import ObjectGraph
from verl_sglang_fast.trace.state import flat_storages, is_plain, storages_in
from verl_sglang_fast.transport.device import release_cached_memory
from verl_sglang_fast.transport.ipc import shared_memory
from verl_sglang_fast.transport.messages import Inspected

_POISON = -11
"""0xFFF5. Repeated, it is a NaN in every floating-point type, with bits that neither a cast nor arithmetic gives."""
_CHUNK = 1 << 25
"""Elements that are tested at once, since a test's result takes memory."""


def shows_poison(flat: Tensor) -> bool:
    """Any bits are a valid integer, so nothing could show that a load has written those."""
    return flat.nbytes % 2 == 0 and _is_nan_in(flat.dtype)


def poison(flats: Iterable[Tensor]) -> None:
    for flat in flats:
        flat.view(torch.int16).fill_(_POISON)


def inspect(
    model: nn.Module, written: list[Tensor], poisoned: list[Tensor], unlisted: list[Tensor], with_digests: bool
) -> Inspected:
    """`unlisted` is memory that belongs with the model, although no walk may find it."""
    graph = ObjectGraph([model], deep=True)
    held = storages_in(graph)
    with_nan = _with_nan(_among(held, [*written, *poisoned]))
    suspects = _among({name: held[name] for name in with_nan}, poisoned)
    left = [name for name, flat in suspects.items() if has_poison(flat)]
    digests = {}
    if with_digests:
        tensors = _awake(model, held, written)
        known = set(map(Tensor.data_ptr, tensors.values()))
        tensors |= {f"memory at {raw.data_ptr():#x}": raw for raw in unlisted if raw.data_ptr() not in known}
        digests = checksums(tensors, set(with_nan))
    nan_weights = [name for name in with_nan if _shows_nan(graph, held[name])]
    release_cached_memory(next(model.parameters()).device)
    return Inspected(left, with_nan, nan_weights, digests)


@cache
def _is_nan_in(dtype: torch.dtype) -> bool:
    return bool(torch.full((8,), _POISON, dtype=torch.int16, device="cpu").view(dtype).isnan().any())


def has_poison(flat: Tensor) -> bool:
    """Half of a wider number may have these bits by chance, so whole numbers are compared."""
    width = max(1, flat.itemsize // 2)
    chunks = flat.view(torch.int16).split(_CHUNK)
    return any((chunk.view(-1, width) == _POISON).all(1).any() for chunk in chunks)


def _among(held: dict[str, Tensor], flats: Collection[Tensor]) -> dict[str, Tensor]:
    storages = set(map(Tensor.untyped_storage, flats))
    return {name: flat for name, flat in held.items() if flat.untyped_storage() in storages}


def _with_nan(flats: dict[str, Tensor]) -> list[str]:
    queued = {name: _has_nan(flat) for name, flat in flats.items()}
    return [name for name, has_nan in queued.items() if has_nan]


def _has_nan(flat: Tensor) -> Tensor:
    if flat.is_floating_point() and flat.itemsize > 1:  # FP8 has no `amax`
        return flat.amax().isnan()
    return torch.stack([chunk.isnan().any() for chunk in flat.split(_CHUNK)]).any()


def _shows_nan(graph: ObjectGraph, flat: Tensor) -> bool:
    """In one of the tensors that lie in this storage. The padding between their rows may hold anything."""
    views = (binding.value for binding in graph.tensors if is_plain(binding.value))
    return any(view.isnan().any() for view in views if view.untyped_storage() is flat.untyped_storage())


def _awake(model: nn.Module, held: dict[str, Tensor], written: list[Tensor]) -> dict[str, Tensor]:
    known = _among(held, written)
    real = {name: flat for name, flat in held.items() if not flat.is_meta}
    unmapped = {name: flat for name, flat in real.items() if name not in known and not _is_mapped(flat)}
    if unmapped:  # only then is the second walk worth its time
        known |= _among(unmapped, flat_storages(model).values())
    return {name: flat for name, flat in real.items() if name in known or name not in unmapped}


def _is_mapped(flat: Tensor) -> bool:
    """A helper may hold the KV cache, which is asleep during a sync."""
    return not flat.is_cuda or shared_memory(flat.device).find(flat.data_ptr()) is not None
