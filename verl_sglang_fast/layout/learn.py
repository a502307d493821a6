"""The two dry runs: the trainer's export, and the engine's `load_weights`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from verl_sglang_fast.errors import NotDirect, describe
from verl_sglang_fast.layout.contents import Piece, Ref
from verl_sglang_fast.layout.directory import Held
from verl_sglang_fast.layout.dtypes import dtype_name, dtype_named
from verl_sglang_fast.layout.state import ModelState, bindings, keeping_addresses, same_memory
from verl_sglang_fast.layout.tracer import Tracer

Weights = Iterable[tuple[str, Tensor]]


class Spec(NamedTuple):
    """One exported tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Spec:
        return cls(name, tuple(tensor.shape), dtype_name(tensor.dtype))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtype_named(self.dtype).itemsize


@dataclass
class ExportTrace:
    state: ModelState
    manifest: list[Spec]
    held: Held


@dataclass
class LoadTrace:
    targets: dict[str, Tensor]
    """Each storage that the loader writes, as a flat tensor, under the name of its largest tensor."""
    wanted: dict[str, list[Piece]]
    """For each target, what the loader puts there, as offsets into exported tensors."""
    overwritten: list[str]
    """The targets of which a load replaces every byte without looking at the old ones."""
    rebound: list[str]
    """Attributes that the loader points at new tensors, which no copy can replay."""
    copied_back: list[str]
    """Those whose new tensor is like the old one, which then takes its values. They count as written."""


class Unsure(NotDirect):
    """The loader's dry run ended, but a real one may differ from it. Its trace is good only for a warning."""

    def __init__(self, reason: str, trace: LoadTrace) -> None:
        super().__init__(reason)
        self.trace = trace


def trace_export(models: Iterable[nn.Module], export: Callable[[], Weights]) -> ExportTrace:
    """Dry-run the export. Call it on all trainer ranks together."""
    tracer = Tracer(gaps_are_remote=True)
    with _following("the trainer's export"):
        # First and for real: the trainer keeps what it sets up here, and FSDP puts its shards back in place.
        weights = export()
        state = ModelState(models)
        trace = ExportTrace(state, [], {})
        # Largest last: where tensors alias, the later declaration wins.
        for name, tensor in sorted(zip(state.names, state.tensors(), strict=True), key=lambda item: item[1].numel()):
            if tensor.dtype == tracer.track(tensor).dtype and 0 not in tensor.stride():
                tracer.declare(tensor, Ref(name, (dtype_name(tensor.dtype),)))
        with tracer:
            for name, tensor in weights:
                with _disable_current_modes():
                    trace.manifest.append(Spec.of(name, tensor))
                    trace.held[name] = tracer.read(_plain(tensor))
    if tracer.blind_spot:
        raise NotDirect(f"in the trainer's export, {tracer.blind_spot}")
    trace.held = {name: pieces for name, pieces in trace.held.items() if pieces}
    return trace


def trace_load(model: Any, manifest: list[Spec], load: Callable[[Weights], object] | None = None) -> LoadTrace:
    """Dry-run `load`, or else `model.load_weights`, on meta tensors. The model is left as it was."""
    tracer = Tracer(gaps_are_remote=False)
    storages = flat_storages(model)
    buffers = {name: tracer.track(flat) for name, flat in storages.items()}

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, shape, dtype in manifest:
            with _disable_current_modes():
                tensor = torch.empty(shape, dtype=dtype_named(dtype), device="meta")
                tracer.declare(tensor, Ref(name, (dtype,)))
            yield name, tensor

    following = _following("the engine's load_weights")
    with _undoing_rebinds(model) as rebound, following, tracer, keeping_addresses(model) as copied_back:
        (load or model.load_weights)(weights())

    wanted = {name: pieces for name, buffer in buffers.items() if (pieces := list(buffer.contents))}
    overwritten = [
        name
        for name, pieces in wanted.items()
        if not buffers[name].old_values_used and sum(piece.move.numel for piece in pieces) == storages[name].numel()
    ]
    trace = LoadTrace({name: storages[name] for name in wanted}, wanted, overwritten, rebound, copied_back)
    if tracer.blind_spot:
        raise Unsure(f"in the engine's load_weights, {tracer.blind_spot}", trace)
    return trace


def flat_storages(model: nn.Module) -> dict[str, Tensor]:
    """Each storage of a model as one flat tensor, under the name of its largest tensor. Tensors alias; these do not."""
    state = ModelState([model])
    largest: dict[torch.UntypedStorage, tuple[str, Tensor]] = {}
    for name, tensor in zip(state.names, state.tensors(), strict=True):
        if not tensor.numel():
            continue
        storage = tensor.untyped_storage()
        if storage not in largest or tensor.nbytes > largest[storage][1].nbytes:
            largest[storage] = name, tensor
    return {
        name: torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        for storage, (name, tensor) in largest.items()
    }


def _plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.elem
    if isinstance(tensor, DTensor):
        raise TypeError("it yields sharded tensors")
    return tensor


@contextmanager
def _following(what: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        raise NotDirect(f"a dry run of {what} failed: {describe(error)}") from error


@contextmanager
def _undoing_rebinds(model: nn.Module) -> Iterator[list[str]]:
    """Put back every attribute that the block changes. Afterwards the list names the tensors among them."""
    containers: list[tuple[Any, Any]] = [
        (owner, dict(owner))
        for module in model.modules()
        for owner in (vars(module), module._parameters, module._buffers)
    ]
    before = {name: (owner, key, owner[key], owner[key].data) for name, owner, key in bindings(model)}
    rebound: list[str] = []
    try:
        yield rebound
    finally:
        # A new name for old memory needs no copy. The proof's real load makes it.
        old = {data.untyped_storage() for *_, data in before.values()}
        added = ((name, owner[key]) for name, owner, key in bindings(model) if name not in before)
        rebound += [name for name, tensor in added if tensor.untyped_storage() not in old]
        for name, (owner, key, tensor, data) in before.items():
            if not same_memory(owner[key], data):
                rebound.append(name)
            if owner[key] is not tensor:
                owner[key] = tensor
            if not same_memory(tensor, data):
                tensor.data = data
        for owner, saved in containers:
            owner.clear()
            owner.update(saved)
