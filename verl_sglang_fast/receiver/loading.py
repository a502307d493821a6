"""How an engine rank calls `load_weights`: once if it can, and for its draft model too."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import groupby, tee
from queue import Queue
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from verl_sglang_fast.errors import NotDirect, SyncError, name_some
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.layout.provenance import Opaque
from verl_sglang_fast.log import logger
from verl_sglang_fast.receiver.derived import DerivedTensors
from verl_sglang_fast.receiver.fp8 import held_in_fp8
from verl_sglang_fast.receiver.rearranging import RearrangedLayers
from verl_sglang_fast.trace.dry_runs import LoadTrace, Unsure, trace_load

Load = Callable[[Weights], object]

_PROBES = [Spec(f"model.layers.0.probe{number}.weight", (1, 1), "bfloat16") for number in range(3)]
_LAYER = re.compile(r".*?\.\d+\.")


class Loadable(Protocol):
    """All that we ask of an engine's model, beside being a module."""

    def load_weights(self, weights: Weights, /) -> object: ...


class Loader:
    """Loaders join tensors only within one call, and drop a lone half silently, so a sync is one call.
    See https://github.com/sgl-project/sglang/pull/38298

    The exception is a loader that collects its tensors before it loads any, which would hold the whole model
    twice. That gets one call for each layer, if dry runs show the result to be the same.
    """

    def __init__(self, model: nn.Module, draft: nn.Module | None = None) -> None:
        self.model = model if draft is None else nn.ModuleDict({"target": model, "draft": draft})
        """All that a load writes."""
        self._parts = cast(list[Loadable], [model] if draft is None else [model, draft])
        self.rearranged = RearrangedLayers(self.model)
        self.derived = DerivedTensors(self.model)
        self._collects = any(map(_collects, self._parts))
        self._by_layer = self._collects
        self._traced = self._on_trust = False

    def load(self, weights: Weights) -> None:
        """Before the first `trace`, calls by layer are taken on trust, since one call may not fit in memory."""
        self._on_trust = self._by_layer and not self._traced
        with self.rearranged.as_built():
            if self._by_layer:
                _by_layer(self._load_all, weights)
            else:
                self._load_all(weights)
        self.rearranged.rearrange()

    def after_copies(self) -> None:
        """Run the engine's own code for what a load computes."""
        with self.rearranged.as_built():
            self.derived.compute()
        self.rearranged.rearrange()

    def find_quantized(self, manifest: list[Spec]) -> list[bool]:
        """For each tensor of an export that is not quantized, whether this rank holds some of it in FP8."""
        try:
            with self.rearranged.as_built():
                return held_in_fp8(self.model, manifest, self._load_in_turn)
        except NotDirect as obstacle:
            raise SyncError(
                f"we cannot tell which tensors the engine holds in FP8, since {obstacle}. "
                "Turn off actor_rollout_ref.rollout.quantization for this model."
            ) from obstacle

    def trace(self, manifest: list[Spec]) -> LoadTrace:
        """The rearranged layers must be as they were built."""
        self._traced = True
        try:
            with self.derived.recording():
                trace = trace_load(self.model, manifest, self._load_in_turn)
        except NotDirect as obstacle:
            self._choose_calls(str(obstacle))
            raise
        self._choose_calls(self._doubt_about_layers(manifest, trace) if self._collects else None)
        self.derived.find(trace)
        return trace

    def dry_run(self, manifest: list[Spec]) -> LoadTrace:
        """Of a load that is no sync. The rearranged layers must be as they were built."""
        try:
            return trace_load(self.model, manifest, self._load_in_turn)
        except Unsure as unsure:
            return unsure.trace

    def _choose_calls(self, doubt: str | None) -> None:
        self._by_layer = self._collects and not doubt
        if doubt and self._on_trust:
            raise SyncError(
                f"the engine's loader cannot take one layer at a time: {doubt}. "
                "Set actor_rollout_ref.rollout.name=sglang for this model."
            )
        self._on_trust = False
        if doubt and self._collects:
            logger.warning(
                "sglang_fast: the engine's loader collects its tensors, and a load will hold the whole model twice. "
                "It cannot take one layer at a time: %s",
                doubt,
            )

    def _doubt_about_layers(self, manifest: list[Spec], whole: LoadTrace) -> str | None:
        """None only if dry runs show that calls by layer give the same result as one call."""
        try:
            cut = trace_load(self.model, manifest, partial(_by_layer, self._load_in_turn))
        except NotDirect as obstacle:
            return str(obstacle)
        names = sorted(cut.wanted.keys() | whole.wanted.keys())
        wrong = [name for name in names if set(cut.wanted.get(name, ())) != set(whole.wanted.get(name, ()))]
        if wrong:
            return f"it would get {name_some(wrong)} wrong"
        unknown = []
        for name in names:
            if any(isinstance(origin, Opaque) for origin, _ in cut.wanted[name]):
                unknown.append(name)
        if unknown:
            return f"a dry run cannot show that it would get {name_some(unknown)} right"
        return whole.obstacle or cut.obstacle

    def _load_all(self, weights: Weights) -> None:
        if len(self._parts) == 1:
            self._parts[0].load_weights(weights)
        else:
            _feed_both(*(part.load_weights for part in self._parts), weights=weights)

    def _load_in_turn(self, weights: Weights) -> None:
        """For a dry run, whose tensors take no memory and whose tracer sees only one thread."""
        streams = tee(weights) if len(self._parts) > 1 else [weights]
        for part, own in zip(self._parts, streams, strict=True):
            part.load_weights(own)


def _by_layer(load: Load, weights: Weights) -> None:
    for _, layer in groupby(weights, _layer_of):
        load(layer)


def _layer_of(pair: tuple[str, Tensor]) -> str:
    layer = _LAYER.match(pair[0])
    return layer[0] if layer else ""


def _collects(model: Loadable) -> bool:
    """Whether the loader still has every tensor when it asks for one past the last. Others skip or refuse these."""
    kept: list[bool] = []

    def watched(weights: Weights) -> Iterator[tuple[str, Tensor]]:
        given = []
        for name, tensor in weights:
            given.append(weakref.ref(tensor))
            yield name, tensor
        kept.extend(reference() is not None for reference in given)
        raise NotDirect("the probe is complete")

    with suppress(NotDirect):
        trace_load(cast(nn.Module, model), _PROBES, lambda weights: model.load_weights(watched(weights)))
    return bool(kept) and all(kept)


def _feed_both(first: Load, second: Load, *, weights: Weights) -> None:
    """Each loader wants to pull the whole stream, which passes only once, so the second runs in a thread."""
    queue: Queue[tuple[str, Tensor] | None] = Queue(maxsize=1)
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    ended = False

    def taking() -> Iterator[tuple[str, Tensor]]:
        while (pair := queue.get()) is not None:
            yield pair
        nonlocal ended
        ended = True

    def load_second() -> None:
        try:
            if stream is not None:
                torch.cuda.set_device(stream.device)
            with torch.no_grad(), nullcontext() if stream is None else torch.cuda.stream(stream):
                second(taking())
        finally:
            while not ended and queue.get() is not None:  # or the first would wait for ever
                pass

    def passing_on() -> Iterator[tuple[str, Tensor]]:
        for pair in weights:
            queue.put(pair)
            yield pair

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_second)
        try:
            first(passing_on())
        finally:
            queue.put(None)
        loading.result()
