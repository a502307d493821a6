"""Give each engine parameter its value: from the syncs, or else from the model's files. No pass may use the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.layout.dtypes import CASTABLE
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.layout.moves import make_move, overlap
from verl_sglang_fast.layout.provenance import Opaque, Provenance, Ref
from verl_sglang_fast.receiver.inspection import has_poison, poison, shows_poison
from verl_sglang_fast.receiver.loading import Loader
from verl_sglang_fast.receiver.passes import PassWatch
from verl_sglang_fast.trace.dry_runs import LoadTrace
from verl_sglang_fast.transport.messages import Uncovered
from verl_sglang_fast.weight_files import read_headers, read_weights

_PART = "part of "
_START = "_sglang_fast_start"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn", "I64": "int64"}


@dataclass(frozen=True)
class Start:
    """How an engine's model began."""

    passes: PassWatch
    folder: Path | None = None
    is_dummy: bool = False
    """Its parameters were given random values, and not those of the files."""


def set_start(model: nn.Module, start: Start) -> None:
    vars(model)[_START] = start


def has_start(model: nn.Module) -> bool:
    return _START in vars(model)


def start_of(model: nn.Module) -> Start:
    """If nothing has noted one, the model counts as loaded from files that we do not know."""
    if not has_start(model):
        set_start(model, Start(PassWatch(model)))
    start: Start = vars(model)[_START]
    return start


class Coverage:
    def __init__(self, loader: Loader, starts: dict[nn.Module, Start], load: Callable[[Weights], None]) -> None:
        """`starts` has the target first, and then its draft if a sync writes that too. `load` is a real one."""
        self._loader = loader
        self._starts = starts
        self._start = next(iter(starts.values()))
        self._load = load
        self._is_known = not self._start.is_dummy
        self._poisoned: dict[str, Tensor] = {}
        self._needed: list[Spec] = []

    def examine(self, trace: LoadTrace, manifest: list[Spec]) -> Uncovered:
        """After a dry run of a sync, find what it leaves out, and which of that the files have."""
        self._is_known = True
        self._poisoned = {}
        model = self._loader.model
        with self._loader.rearranged.as_built():
            missed = unwritten(model, trace)
            self._loader.rearranged.check_written(missed)
            in_files = self._in_files() if missed else []
            self._needed, files = self._find_needed(trace, manifest, in_files)
            left = missed if files is None else unwritten(model, _joined(trace, files))
        if files is None and not self._start.is_dummy:
            left = []  # SGLang has read the files, and we cannot tell what they lacked
        parameters = dict(model.named_parameters())
        valueless = [name for name in left if name.removeprefix(_PART) in parameters]  # a buffer keeps its first value
        self._forbid({name: parameters[name.removeprefix(_PART)] for name in valueless})
        from_files = [name for name in missed if name not in left]
        known = {spec.name for spec in in_files}
        renamed = []
        if in_files:
            renamed = [spec.name for spec in manifest if spec.name not in known]
        return Uncovered(from_files, valueless, renamed)

    def before_load(self) -> None:
        """If no dry run has shown what a load writes, poison shows it. Random values are no loss."""
        if self._is_known:
            return
        self._is_known = True
        for name, tensor in _weights(self._loader.model):
            if isinstance(tensor, nn.Parameter) and tensor.is_contiguous() and shows_poison(tensor):
                self._poisoned[name] = tensor
        poison(tensor.data.view(-1) for tensor in self._poisoned.values())

    def complete(self) -> None:
        """At the end of each request, so that its checks see only what a sync writes."""
        if self._needed:
            self._load(self._read(self._needed))
            self._needed = []
        if self._poisoned:
            self._forbid({name: tensor for name, tensor in self._poisoned.items() if has_poison(tensor.data.view(-1))})
            self._poisoned = {}
        for start in self._starts.values():
            start.passes.check_none_was_read()

    def _forbid(self, valueless: dict[str, Tensor]) -> None:
        for model, start in self._starts.items():
            own = set(map(id, model.parameters()))
            start.passes.forbid({name: tensor for name, tensor in valueless.items() if id(tensor) in own})

    def _in_files(self) -> list[Spec]:
        headers = read_headers(self._start.folder) if self._start.folder else {}
        return [Spec(name, shape, _DTYPES[dtype]) for name, (shape, dtype) in headers.items() if dtype in _DTYPES]

    def _find_needed(
        self, sync: LoadTrace, manifest: list[Spec], in_files: list[Spec]
    ) -> tuple[list[Spec], LoadTrace | None]:
        """The files' tensors that fill gaps, and a dry run of their load. That is None if we cannot tell."""
        if not in_files:
            return [], None
        exported = {spec.name for spec in manifest}
        others = [spec for spec in in_files if spec.name not in exported]
        try:
            trace = self._loader.dry_run(others)
            if not self._start.is_dummy:
                return [], trace
            fitting = _filling_gaps(trace, sync)
            needed = [spec for spec in others if spec.name in fitting]
            return needed, self._loader.dry_run(needed)
        except NotDirect:
            return [], None

    def _read(self, needed: list[Spec]) -> Weights:
        assert self._start.folder is not None
        device = next(self._loader.model.parameters()).device
        for name, tensor in read_weights(self._start.folder, {spec.name for spec in needed}):
            yield name, tensor.to(device)


def unwritten(model: nn.Module, trace: LoadTrace) -> list[str]:
    """The weights, and the parts of weights, that still depend on the engine's own values after a load."""
    targets = {flat.untyped_storage(): name for name, flat in trace.targets.items()}
    overwritten = set(trace.overwritten)
    rebound = set(trace.rebound)
    found = []
    for name, tensor in _weights(model):
        target = targets.get(tensor.untyped_storage())
        pieces = trace.wanted[target] if target else []
        fresh = [move for origin, move in pieces if not (isinstance(origin, Opaque) and origin.keeps_old)]
        if name in rebound or (target in overwritten and len(fresh) == len(pieces)):
            continue
        region = make_move(int(tensor.storage_offset()), 0, ((n, a, a) for n, a in _axes(tensor)))
        if target and tensor.dtype != trace.targets[target].dtype:
            found.append(_PART + name)
        elif sum(overlap(region, move) for move in fresh) < region.numel:
            is_touched = any(overlap(region, piece.move) for piece in pieces)
            found.append(_PART + name if is_touched else name)
    return found


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, and the buffers that a checkpoint may hold."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if id(buffer) in saved]
    for name, tensor in (*model.named_parameters(), *buffers):
        if tensor.numel() and not hasattr(tensor, "_skip_weight_check"):  # SGLang's mark on the KV cache's scales
            yield name, tensor


def _filling_gaps(files: LoadTrace, sync: LoadTrace) -> set[str]:
    """The files' tensors that the loader puts only where a sync puts none, with no cast that would need scales."""
    used = set()
    unfit = set()
    for target, pieces in files.wanted.items():
        synced = Provenance()
        for piece in sync.wanted.get(target, ()):
            if not (isinstance(piece.origin, Opaque) and piece.origin.keeps_old):
                synced.add(piece)
        for origin, move in pieces:
            if isinstance(origin, Ref):
                used.add(origin.tensor)
                dtypes = set(origin.dtypes)
                if synced.touches(move) or (len(dtypes) > 1 and not dtypes <= set(CASTABLE)):
                    unfit.add(origin.tensor)
    return used - unfit


def _joined(sync: LoadTrace, files: LoadTrace) -> LoadTrace:
    wanted = dict(sync.wanted)
    for target, pieces in files.wanted.items():
        if target not in sync.overwritten:
            wanted[target] = [*wanted.get(target, ()), *(piece for piece in pieces if isinstance(piece.origin, Ref))]
    return replace(sync, targets=sync.targets | files.targets, wanted=wanted)


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    return [(count, stride) for count, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
