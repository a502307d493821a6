"""Keep an engine from generating with weights that are wrong in ways that the proof cannot see."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor, nn

from verl_sglang_fast.errors import NotDirect, SyncError, name_some
from verl_sglang_fast.layout.dtypes import dtype_name
from verl_sglang_fast.layout.moves import make_move, overlap
from verl_sglang_fast.layout.provenance import Opaque, Ref
from verl_sglang_fast.layout.trace import LoadTrace, trace_load


class ForwardGuard:
    """From a sync's first write until all ranks have finished it, the model cannot run."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = vars(model)
        self._forward: Any = None

    def close(self) -> None:
        if self._attributes.get("forward") is not _refuse:
            self._forward, self._attributes["forward"] = self._attributes.get("forward"), _refuse

    def open(self) -> None:
        del self._attributes["forward"]
        if self._forward is not None:
            self._attributes["forward"] = self._forward


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise SyncError("a sync failed half-way, so this engine's weights are a mixture and it must not generate")


def check_reloadable(model: nn.Module) -> None:
    """SGLang lets each layer's back end rearrange its weights once, after the first load, and never again."""
    try:
        trace = trace_load(model, [], lambda _: _after_loading(model))
        changed = [*trace.wanted, *trace.rebound]
        what = f"rearranges {name_some(changed)} after loading" if changed else None
    except NotDirect as obstacle:
        what = f"does something to its weights after loading ({obstacle})"
    if what:
        raise SyncError(
            f"the engine {what}, so any sync would leave it wrong. Choose a back end that does not, as with "
            "+actor_rollout_ref.rollout.engine_kwargs.sglang.moe_runner_backend=triton, and a model folder that "
            "is not quantised."
        )


def check_precision(trace: LoadTrace) -> None:
    """A loader casts into and out of FP8 without a word, and without the scale that gives the values their size."""
    narrowed: set[str] = set()
    widened: set[str] = set()
    for name, pieces in trace.wanted.items():
        held_narrow = dtype_name(trace.targets[name].dtype).startswith("float8")
        for origin, _ in pieces:
            if isinstance(origin, Ref) and origin.dtypes[0].startswith("float8") != held_narrow:
                (narrowed if held_narrow else widened).add(origin.tensor)
    if narrowed or widened:
        held, sent = ("in FP8", "unquantised") if narrowed else ("unquantised", "in FP8")
        raise SyncError(
            f"the engine holds {name_some(sorted(narrowed or widened))} {held}, but the sync sends them {sent}. "
            "Set actor_rollout_ref.rollout.quantization=fp8 if it is not set, and otherwise name these layers in "
            "SGLANG_FP8_IGNORED_LAYERS."
        )


def unwritten(model: nn.Module, trace: LoadTrace) -> list[str]:
    """The parameters, and the parts of parameters, that still depend on the engine's own values after a load."""
    targets = {flat.untyped_storage(): name for name, flat in trace.targets.items()}
    overwritten, rebound = set(trace.overwritten), set(trace.rebound)
    found = []
    for name, parameter in model.named_parameters():
        is_weight = not hasattr(parameter, "_skip_weight_check")  # SGLang's mark on the KV cache's scales
        if not (is_weight and parameter.numel()) or name in rebound:
            continue
        target = targets.get(parameter.untyped_storage())
        pieces = trace.wanted[target] if target else []
        fresh = [move for origin, move in pieces if not (isinstance(origin, Opaque) and origin.keeps_old)]
        if target in overwritten and len(fresh) == len(pieces):
            continue
        region = make_move(int(parameter.storage_offset()), 0, ((n, a, a) for n, a in _axes(parameter)))
        if target and parameter.dtype != trace.targets[target].dtype:
            found.append(f"perhaps part of {name}")
        elif sum(overlap(region, move) for move in fresh) < region.numel:
            found.append(f"part of {name}" if any(overlap(region, piece.move) for piece in pieces) else name)
    return found


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    return [(count, stride) for count, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]


def _after_loading(model: nn.Module) -> None:
    for layer in model.modules():
        # Attention has such a step too, which only looks at the KV cache's scales.
        has_matrices = any(parameter.dim() > 1 for parameter in layer.parameters(recurse=False))
        if has_matrices and (method := getattr(layer, "quant_method", None)) is not None:
            method.process_weights_after_loading(layer)
