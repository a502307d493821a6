"""Random values that stand in for the trainer's weights during the proof. The trainer's own memory is never written.

Real weights can hide a wrong schedule: at step 0 biases are zero, norms are one, and experts may all be equal.
"""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from verl_sglang_fast.kernels.pointers import PointerTable, bytes_at
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.layout.provenance import Ref
from verl_sglang_fast.layout.shard_index import Held
from verl_sglang_fast.sender.direct.sources import IpcExport, Location
from verl_sglang_fast.trace.operations import is_composite
from verl_sglang_fast.trace.state import ModelState, byte_span, is_plain, overlapping
from verl_sglang_fast.transport.device import release_cached_memory, synchronize
from verl_sglang_fast.transport.host_fetch import HostLayout
from verl_sglang_fast.transport.ipc import shared_memory
from verl_sglang_fast.transport.messages import CopyInPlace

_PERIOD = 1_048_573
"""The noise repeats after this many elements, so it takes the memory of one tensor, not of a model.

It is prime, so no shift by whole rows or shards gives the same values.
"""
_OUTLIER_PERIOD = 2039
"""Without a few larger values, all FP8 blocks would have one scale, and a scale in the wrong place would not show."""
_ALIGNMENT = 16
_LONGEST_VIEW = 16 << 20
"""Bytes. A smaller tensor, as an expert is, gets a view of the noise, since a copy would take longer to launch."""


class _Window(NamedTuple):
    """The bytes of a storage that some overlapping sources cover."""

    start: int
    stop: int
    dtype: torch.dtype
    phase: int
    """The byte of the noise that stands for `start`."""
    sources: list[int]


class Noise:
    def __init__(self, sources: ModelState, held: Held) -> None:
        """A source's noise follows from its place in the export, so replicas agree and shards do not."""
        self._sources = sources
        seeds: dict[str, int] = {}
        for name, pieces in held.items():
            for origin, move in pieces:
                if isinstance(origin, Ref) and origin.tensor not in seeds:
                    seeds[origin.tensor] = zlib.crc32(f"{name} {move.here}".encode())
        self._seeds = [seeds[name] for name in sources.names]

    def exported(self, weights: Weights) -> Weights:
        """What a lazy export that has not begun would yield if the trainer held the noise."""
        tensors = self._sources.tensors()
        windows = defaultdict(list)
        for window in self._windows(tensors):
            windows[tensors[window.sources[0]].untyped_storage()].append(window)
        substitution = _Substitution(windows)
        pending = iter(weights)
        while True:
            with substitution:
                pair = next(pending, None)
            if pair is None:
                return
            name, tensor = pair
            yield name, substitution.of(tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor)
            del pair, tensor

    @contextmanager
    def in_place_of(self, real: Location, device: torch.device) -> Iterator[Location]:
        """The same noise, for `direct` to read. The engine must have unmapped it by the end of the block."""
        tensors = self._sources.tensors()
        windows = self._windows(tensors)
        sizes: dict[torch.dtype, int] = defaultdict(int)
        for window in windows:
            nbytes = window.phase + window.stop - window.start
            sizes[window.dtype] = max(sizes[window.dtype], nbytes + -nbytes % _ALIGNMENT)
        starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
        offsets = np.zeros(len(tensors), dtype=np.int64)
        for window in windows:
            for number in window.sources:
                offsets[number] = starts[window.dtype] + window.phase + byte_span(tensors[number]).start - window.start

        release_cached_memory(device)
        memory = shared_memory(device)
        block = memory.allocate(max(_ALIGNMENT, sum(sizes.values())))
        try:
            for dtype, nbytes in sizes.items():
                _tile(bytes_at(block.address + starts[dtype], nbytes, device), _one_period(dtype).to(device), 0)
            synchronize(device)
            numbers = np.where(real.ipc_export.shared, 0, -1).astype(np.int64)
            shared_offsets = np.where(real.ipc_export.shared, offsets, 0)
            command = CopyInPlace([(block.handle or b"", block.nbytes)], numbers.tobytes(), shared_offsets.tobytes())
            # The sources overlap here, so each counts as an allocation of its own.
            layout = HostLayout(np.arange(len(offsets)), offsets)
            pointers = PointerTable(block.address + offsets, real.pointers.sizes, device)
            yield Location(pointers, layout, IpcExport(command, real.ipc_export.shared, [block], set()))
        finally:
            memory.free(block)

    def _windows(self, tensors: list[Tensor]) -> list[_Window]:
        """Those of one storage are in order."""
        windows = []
        for group in overlapping(tensors):
            spans = [byte_span(tensors[number]) for number in group]
            dtype = tensors[group[0]].dtype
            phase = self._seeds[min(group)] % _PERIOD * _ALIGNMENT
            windows.append(_Window(spans[0].start, max(span.stop for span in spans), dtype, phase, group))
        return windows


class _Substitution(TorchDispatchMode):
    """Each operation gets noise in place of the sources. Views pass unchanged, so only what is read is made."""

    def __init__(self, windows: dict[UntypedStorage, list[_Window]]) -> None:
        super().__init__()
        self._windows = dict(windows)
        self._tiled: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor not in types:  # DTensor works out shapes with these
            if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
                return NotImplemented  # a wrapper such as DTensor comes back here as plain operations
            if is_composite(op):
                with self:
                    return op.decompose(*args, **kwargs)
            if not op.is_view:
                of = partial(self.of, is_only_read=not (op._schema.is_mutable or op.namespace == "c10d"))
                args, kwargs = tree_map_only(Tensor, of, (args, kwargs))
        return op(*args, **kwargs)

    def of(self, tensor: Tensor, is_only_read: bool = True) -> Tensor:
        windows = self._windows.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if not windows or not (span := byte_span(tensor)):
            return tensor
        first = bisect_right(windows, span.start, key=attrgetter("stop"))
        met = windows[first : bisect_right(windows, span.stop - 1, key=attrgetter("start"))]
        if not met:
            return tensor
        is_inside = met[0].start <= span.start and span.stop <= met[0].stop
        if is_only_read and is_inside and met[0].dtype == tensor.dtype and len(span) <= _LONGEST_VIEW:
            offset = (met[0].phase + span.start - met[0].start) // tensor.itemsize % _PERIOD
            return self._noise(tensor.dtype, tensor.device).as_strided(tensor.shape, tensor.stride(), offset)
        values = torch.empty(len(span), dtype=torch.uint8, device=tensor.device)
        if not is_inside:
            values.copy_(values.new_empty(0).set_(tensor.untyped_storage())[span.start : span.stop])
        for window in met:
            start = max(window.start, span.start)
            stop = min(window.stop, span.stop)
            period = self._noise(window.dtype, tensor.device)[:_PERIOD].view(torch.uint8)
            _tile(values[start - span.start : stop - span.start], period, window.phase + start - window.start)
        return values.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def _noise(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Enough periods for a view that starts anywhere in the first."""
        if (dtype, device) not in self._tiled:
            period = _one_period(dtype).to(device)
            self._tiled[dtype, device] = period.repeat(2 + _LONGEST_VIEW // len(period)).view(dtype)
        return self._tiled[dtype, device]


@cache
def _one_period(dtype: torch.dtype) -> Tensor:
    """As bytes, and the same on all ranks. The values are finite, also after the arithmetic that `direct` repeats."""
    uniform = torch.from_numpy(np.random.default_rng(0).random(_PERIOD))
    if not dtype.is_floating_point:
        return (uniform * (2 if dtype == torch.bool else 128)).floor().to(dtype).view(torch.uint8)
    values = 4 * uniform - 2
    values[::_OUTLIER_PERIOD] *= 5
    return values.to(dtype).view(torch.uint8)


def _tile(target: Tensor, period: Tensor, phase: int) -> None:
    head = period[phase % len(period) :][: len(target)]
    target[: len(head)] = head
    if len(rest := target[len(head) :]):
        whole, tail = divmod(len(rest), len(period))
        rest[: len(rest) - tail].view(whole, len(period)).copy_(period)
        rest[len(rest) - tail :] = period[:tail]
