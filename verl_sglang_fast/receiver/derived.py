"""Tensors that a model's loader computes from its weights, such as MLA's `w_kc` from an FP8 `kv_b_proj`.

No copy can replay that. But SGLang's models do it in `post_load_weights`, which we can call again after the copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.provenance import Opaque, Piece
from verl_sglang_fast.trace.dry_runs import LoadTrace, trace_load
from verl_sglang_fast.trace.rebinding import bindings_of

_HOOK = "post_load_weights"


class DerivedTensors:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: list[Callable[[], object]] = []
        self._inside = self._rebinds = False
        self._targets: set[str] = set()
        """Those of the last trace that `compute` writes, and so the copies need not."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Put it around the loader's dry run, to learn which calls it makes, and with which arguments."""
        self._calls = []
        self._targets = set()
        with ExitStack() as stack:
            for module in self._model.modules():
                if hasattr(type(module), _HOOK) and _HOOK not in vars(module):
                    vars(module)[_HOOK] = partial(self._record, getattr(module, _HOOK))
                    stack.callback(vars(module).pop, _HOOK)
            yield

    def find(self, trace: LoadTrace) -> None:
        """A target counts only if those calls replace all of it without looking at it, so that they can be repeated."""
        opaque = set()
        for name, pieces in trace.wanted.items():
            if any(isinstance(piece.origin, Opaque) for piece in pieces):
                opaque.add(name)
        if not (opaque and self._calls):
            return
        try:
            alone = trace_load(self._model, [], lambda _: self._call_again())
        except NotDirect:
            return  # the planner then names a tensor that it cannot copy
        if not alone.obstacle and set(alone.overwritten) == alone.wanted.keys():
            self._targets = opaque & alone.wanted.keys()
            self._rebinds = bool(alone.copied_back)

    def left_to_copies(self, trace: LoadTrace) -> dict[str, list[Piece]]:
        """What each target wants. They all stay listed, since the copies know them by number."""
        left = {}
        for name, pieces in trace.wanted.items():
            left[name] = [] if name in self._targets else pieces
        return left

    def compute(self) -> None:
        """Into the old memory, which CUDA graphs go on reading."""
        if not self._targets:
            return
        before = bindings_of(self._model) if self._rebinds else None
        with torch.no_grad():
            self._call_again()
            if before is not None:
                before.copy_back(bindings_of(self._model))

    def _record(self, hook: Callable[..., object], *args: object, **kwargs: object) -> object:
        nested = self._inside
        self._inside = True
        if not nested:
            self._calls.append(partial(hook, *args, **kwargs))
        try:
            return hook(*args, **kwargs)
        finally:
            self._inside = nested

    def _call_again(self) -> None:
        for call in self._calls:
            call()
