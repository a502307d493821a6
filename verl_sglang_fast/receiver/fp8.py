"""The engine's side of FP8: say which exported tensors it holds quantized, and check that each code meets its scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import prod

from torch import Tensor, nn

from verl_sglang_fast.errors import SyncError, name_some
from verl_sglang_fast.layout.blocks import BLOCK, CODE_DTYPE, scale_name, scale_shape
from verl_sglang_fast.layout.dtypes import CASTABLE, dtype_name
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.layout.moves import Move
from verl_sglang_fast.layout.provenance import Piece, Provenance, Ref
from verl_sglang_fast.trace.dry_runs import LoadTrace, Unsure, trace_load

Shape = tuple[int, ...]


def held_in_fp8(model: nn.Module, manifest: list[Spec], load: Callable[[Weights], object]) -> list[bool]:
    """For each tensor of an export that is not quantized, whether `load` puts some of it into an FP8 tensor."""
    # Every matrix goes in FP8: SGLang's loaders widen such a tensor without a word, and some refuse to narrow one.
    narrowed = []
    for spec in manifest:
        narrowed.append(spec._replace(dtype=CODE_DTYPE) if _may_be_quantized(spec) else spec)
    try:
        probe = trace_load(model, narrowed, partial(_load_without_scales, load))
    except Unsure as unsure:
        probe = unsure.trace  # a wrong answer shows in the next trace, as a cast into or out of FP8
    names = set()
    for target, pieces in probe.wanted.items():
        if _is_fp8(probe.targets[target]):
            names |= {origin.tensor for origin, _ in pieces if isinstance(origin, Ref)}
    return [spec.name in names and _may_be_quantized(spec) for spec in manifest]


def check_precision(trace: LoadTrace) -> None:
    """A loader casts into and out of FP8 without a word, and without the scale that gives the values their size."""
    narrowed: set[str] = set()
    widened: set[str] = set()
    for name, pieces in trace.wanted.items():
        held_narrow = _is_fp8(trace.targets[name])
        for origin, _ in pieces:
            if isinstance(origin, Ref) and origin.dtypes[0].startswith("float8") != held_narrow:
                (narrowed if held_narrow else widened).add(origin.tensor)
    if narrowed or widened:
        held, sent = ("in FP8", "unquantized") if narrowed else ("unquantized", "in FP8")
        raise SyncError(
            f"the engine holds {name_some(sorted(narrowed or widened))} {held}, but the sync sends them {sent}. "
            "Set actor_rollout_ref.rollout.quantization=fp8 if it is not set, and otherwise name these layers in "
            "SGLANG_FP8_IGNORED_LAYERS."
        )


def check_blocks(model: nn.Module, trace: LoadTrace, manifest: list[Spec]) -> None:
    """Both paths would put a code beside another block's scale alike, so no proof could see it."""
    shapes = {spec.name: spec.shape for spec in manifest}
    pieces = {trace.targets[name].untyped_storage(): found for name, found in trace.wanted.items()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    wrong = []
    dropped = []
    for name, codes in parameters.items():
        scales = parameters.get(scale_name(name))
        if scales is not None and _is_fp8(codes) and codes.untyped_storage() in pieces:
            if scales.untyped_storage() not in pieces:
                dropped.append(name)
                continue
            written = Provenance()
            for piece in pieces[scales.untyped_storage()]:
                written.add(piece)
            if not all(
                _meets_its_scale(each, codes, scales, written, shapes) for each in pieces[codes.untyped_storage()]
            ):
                wrong.append(name)
    if dropped:
        raise SyncError(
            f"the engine's loader drops the FP8 scales of {name_some(dropped)}, so any sync would leave it wrong. "
            "Turn off actor_rollout_ref.rollout.quantization for this model."
        )
    if wrong:
        raise SyncError(
            f"the engine's loader does not keep the FP8 blocks of {name_some(wrong)} together with their scales. "
            f"Choose a rollout layout whose shards are multiples of {BLOCK}, or name these layers in "
            "SGLANG_FP8_IGNORED_LAYERS."
        )


def _load_without_scales(load: Callable[[Weights], object], weights: Weights) -> None:
    """A loader may end by checking that it has had every parameter."""
    ended = False

    def watched() -> Weights:
        nonlocal ended
        yield from weights
        ended = True

    try:
        load(watched())
    except Exception:
        if not ended:
            raise


def _meets_its_scale(
    piece: Piece, codes: Tensor, scales: Tensor, written: Provenance, shapes: Mapping[str, Shape]
) -> bool:
    origin, move = piece
    if not isinstance(origin, Ref):
        return True
    for here, there in _corners(move):
        block, inside = _locate(here - int(codes.storage_offset()), tuple(codes.shape))
        exported_block, exported_inside = _locate(there, shapes[origin.tensor])
        found = written.read(Move(int(scales.storage_offset()) + block, 0, ()))
        got = [(scale.tensor, at.there) for scale, at in found if isinstance(scale, Ref)]
        if got != [(scale_name(origin.tensor), exported_block)] or inside != exported_inside:
            return False
    return True


def _corners(move: Move) -> Iterator[tuple[int, int]]:
    """Its first element, and its last along each axis."""
    yield move.here, move.there
    for count, a, b in move.dims:
        yield move.here + (count - 1) * a, move.there + (count - 1) * b


def _locate(element: int, shape: Shape) -> tuple[int, set[int]]:
    """The number of its block, and its row and column in that, unordered since a loader may transpose."""
    matrix, inside = divmod(element, prod(shape[-2:]))
    (row, column) = divmod(inside, shape[-1])
    (down, across) = scale_shape(shape)[-2:]
    return (matrix * down + row // BLOCK) * across + column // BLOCK, {row % BLOCK, column % BLOCK}


def _may_be_quantized(spec: Spec) -> bool:
    return len(spec.shape) >= 2 and spec.dtype in CASTABLE


def _is_fp8(tensor: Tensor) -> bool:
    return dtype_name(tensor.dtype).startswith("float8")
