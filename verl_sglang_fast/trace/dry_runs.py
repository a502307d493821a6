"""The two dry runs: the trainer's export, and the engine's `load_weights`. Each leaves its model as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from verl_sglang_fast.errors import NotDirect, describe, name_some
from verl_sglang_fast.layout.dtypes import dtype_name, dtype_named
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.layout.merges import Merge, operands_of
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Held, source_names
from verl_sglang_fast.trace.merges import MergeTracer
from verl_sglang_fast.trace.object_graph import ObjectGraph
from verl_sglang_fast.trace.outside import OutsideInputs
from verl_sglang_fast.trace.rebinding import Bindings, bindings_of
from verl_sglang_fast.trace.snapshot import Snapshot
from verl_sglang_fast.trace.state import ModelState, storages_in
from verl_sglang_fast.trace.tracer import Tracer
from verl_sglang_fast.trace.value_reads import EagerValueReads, ValueReads
from verl_sglang_fast.trace.watch import TrainerWatch


@dataclass
class ExportTrace:
    manifest: list[Spec]
    held: Held
    state: ModelState
    """All the trainer's tensors."""
    sources: ModelState
    """Those that `held` and `merges` refer to. Without merges, they are in the order of `source_names`."""
    watch: TrainerWatch
    obstacle: str | None
    """Something that the export does and that no copy can replay."""
    merges: dict[str, Merge]
    """By the names under which `held` refers to them."""

    @property
    def unexported(self) -> list[str]:
        """Parameters that are trained, and that no exported tensor is seen to come from."""
        sources = set(self.sources.names)
        found = []
        for binding in self.state.bindings:
            tensor = binding.value
            # Megatron marks the last stage's copy of a tied embedding as shared.
            is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad and not hasattr(tensor, "shared")
            if is_trained and binding.name not in sources and getattr(tensor, "_local_tensor", tensor).numel():
                found.append(binding.name)
        return found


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
    writes_outside: bool
    """The loader also writes a tensor that the model does not hold, so nothing shows when that is replaced."""
    inputs: OutsideInputs

    @property
    def obstacle(self) -> str | None:
        """Something that the loader does and that no copy can replay."""
        if self.rebound:
            return f"the engine's loader binds new tensors to {name_some(self.rebound)}"
        return "the engine's loader writes a tensor that its model does not hold" if self.writes_outside else None


class Unsure(NotDirect):
    """The loader's dry run ended, but a real one may differ from it. Its trace shows only what is written."""

    def __init__(self, reason: str, trace: LoadTrace) -> None:
        super().__init__(reason)
        self.trace = trace


def trace_export(
    models: Sequence[nn.Module], export: Callable[[], Weights], follow: Callable[[Weights], Weights] = iter
) -> ExportTrace:
    """Dry-run the export, and pass its tensors through `follow`. Call it on all trainer ranks together."""
    tracer = MergeTracer()
    manifest: list[Spec] = []
    held: Held = {}
    with _following("the trainer's export"):
        # First and for real: the trainer keeps what it sets up here, and FSDP puts its shards back in place.
        with EagerValueReads(ModelState.of(ObjectGraph(models)).tensors()) as eager:
            weights = export()
        graph = ObjectGraph(models)
        everything = ObjectGraph(models, deep=True)
        everything.add_callable(export)
        state = ModelState.of(graph)
        before = Bindings(graph)
        _declare_sources(tracer, state)
        with _undoing(everything, tracer):
            with _tracing(tracer):
                _record_export(tracer, follow(weights), manifest, held)
            changed = before.rebound(Bindings(ObjectGraph(models)))
        del weights  # what the export's first part made must not look like state that outlives it
    blind_spot = eager.blind_spot or _blind_spot(tracer)
    if blind_spot:
        raise NotDirect(f"in the trainer's export, {blind_spot}")
    changed += [name for name, tensor in zip(state.names, state.tensors(), strict=True) if tracer.track(tensor).written]
    obstacle = f"the trainer's export changes its own {name_some(changed)}" if changed else None
    sources = state.pick(source_names(operands_of(held, tracer.merges)))
    watch = TrainerWatch(graph, sources, tracer.outside.inputs())
    return ExportTrace(manifest, held, state, sources, watch, obstacle, tracer.merges)


def trace_load(model: Any, manifest: list[Spec], load: Callable[[Weights], object] | None = None) -> LoadTrace:
    """Dry-run `load`, or else `model.load_weights`, on meta tensors."""
    tracer = Tracer(gaps_are_remote=False)
    graph = ObjectGraph([model], deep=True)
    storages = storages_in(graph)
    before = Bindings(graph)
    buffers = {name: tracer.track(flat) for name, flat in storages.items()}

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, shape, dtype in manifest:
            with _untraced():
                tensor = torch.empty(shape, dtype=dtype_named(dtype), device="meta")
                tracer.declare(tensor, Ref(name, (dtype,)))
            yield name, tensor

    with _undoing(graph, tracer), _following("the engine's load_weights"):
        with _tracing(tracer):
            (load or model.load_weights)(weights())
        after = bindings_of(model)
        with tracer:
            copied_back = before.copy_back(after)
        rebound = before.rebound(bindings_of(model) if copied_back else after)
        del after

    wanted = {}
    overwritten = []
    for name, buffer in buffers.items():
        pieces = list(buffer.contents)
        if not pieces:
            continue
        wanted[name] = pieces
        if not buffer.old_values_used and sum(piece.move.numel for piece in pieces) == storages[name].numel():
            overwritten.append(name)
    targets = {name: storages[name] for name in wanted}
    outside = tracer.outside
    trace = LoadTrace(targets, wanted, overwritten, rebound, copied_back, outside.any_written, outside.inputs())
    blind_spot = _blind_spot(tracer)
    if blind_spot:
        raise Unsure(f"in the engine's load_weights, {blind_spot}", trace)
    return trace


def _declare_sources(tracer: Tracer, state: ModelState) -> None:
    """Where tensors alias, the later declaration wins: a parameter over any other, and then the larger."""
    named = zip(state.names, state.tensors(), strict=True)
    for name, tensor in sorted(named, key=lambda item: (isinstance(item[1], nn.Parameter), item[1].numel())):
        buffer = tracer.track(tensor)
        if tensor.dtype == buffer.dtype and 0 not in tensor.stride():
            tracer.declare(tensor, Ref(name, (dtype_name(tensor.dtype),)))
        buffer.written = False


def _record_export(tracer: Tracer, weights: Weights, manifest: list[Spec], held: Held) -> None:
    for name, tensor in weights:
        with _untraced():
            manifest.append(Spec.of(name, tensor))
            held.pop(name, None)
            pieces = tracer.read(_plain(tensor))
            if pieces:
                held[name] = pieces


def _blind_spot(tracer: Tracer) -> str | None:
    if tracer.outside.read_too_much:
        return "large tensors are read that are not among the weights"
    return tracer.blind_spot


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
def _tracing(tracer: Tracer) -> Iterator[None]:
    with tracer, ValueReads(tracer.note_value_read):
        yield


@contextmanager
def _untraced() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def _undoing(graph: ObjectGraph, tracer: Tracer) -> Iterator[None]:
    snapshot = Snapshot(graph)
    try:
        yield
    finally:
        snapshot.restore()
        tracer.outside.undo_writes()
