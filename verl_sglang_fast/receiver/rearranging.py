"""Layers whose back end rearranges their weights after loading, which SGLang has it do only once.

For a sync, such a layer takes the form in which it was built again, over the same memory. Afterwards its back end's own
code runs, and the results go where the first ones lie.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from verl_sglang_fast.errors import NotDirect, SyncError, name_some
from verl_sglang_fast.trace.dry_runs import trace_load
from verl_sglang_fast.trace.state import is_plain, same_memory

_MOST_EXTRA = 1 / 16
"""Of a layer's bytes, the share that may need memory in both forms, as scales do that are packed after loading."""


class _Form:
    """All that a layer and its back end hold directly, at one moment."""

    def __init__(self, layer: Any) -> None:
        holders = {"": vars(layer), "parameter ": layer._parameters, "buffer ": layer._buffers}
        holders["back end's "] = vars(layer.quant_method)
        values = {label + key: value for label, holder in holders.items() for key, value in holder.items()}
        self.tensors: dict[str, Tensor] = {name: value for name, value in values.items() if is_plain(value)}
        self.others = {name: value for name, value in values.items() if name not in self.tensors}
        self.data = {name: tensor.data for name, tensor in self.tensors.items()}
        self._contents = [(holder, dict(holder)) for holder in (*holders.values(), *map(vars, self.tensors.values()))]

    def restore(self) -> None:
        for holder, contents in self._contents:
            holder.clear()
            holder.update(contents)
        for name, tensor in self.tensors.items():
            tensor.data = self.data[name]

    def is_current(self) -> bool:
        """Whether the layer still holds the same objects, over the same memory."""
        for holder, contents in self._contents:
            if holder.keys() != contents.keys() or any(holder[key] is not value for key, value in contents.items()):
                return False
        return all(same_memory(tensor.data, self.data[name]) for name, tensor in self.tensors.items())

    def has_the_tensors_of(self, other: _Form) -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            tensor is other.tensors[name] and same_memory(self.data[name], other.data[name])
            for name, tensor in self.tensors.items()
        )

    def move_into(self, later: _Form) -> bool:
        """Give up memory that the later form has replaced, for views of the new. False if too much would be left."""
        theirs = {data.untyped_storage() for data in later.data.values()}
        free = theirs - {data.untyped_storage() for data in self.data.values()}
        extra = 0
        total = sum(data.nbytes for data in self.data.values())
        for name, data in self.data.items():
            if data.untyped_storage() in theirs:
                continue
            storage = later.data[name].untyped_storage() if name in later.data else None
            if storage in free and storage.nbytes() >= data.nbytes and data.is_contiguous():
                free.remove(storage)
                self.data[name] = data.new_empty(0).set_(storage, 0, data.shape, data.stride())
            else:
                extra += data.nbytes
        self.restore()
        later.restore()
        return extra <= _MOST_EXTRA * total


class _Step:
    """Stands in for a back end's `process_weights_after_loading`, to note each layer's form before its first call."""

    def __init__(self, process: Callable[[nn.Module], object]) -> None:
        self.process = process
        self.as_built: dict[nn.Module, _Form | None] = {}
        """None if the two forms cannot share their memory."""
        self.keep_their_form: set[nn.Module] = set()
        """No form is noted for these. SGLang may yet replace their tensors, as a draft takes the target's embedding."""

    def __call__(self, layer: nn.Module) -> object:
        if layer in self.as_built or layer in self.keep_their_form:
            return self.process(layer)
        before = _Form(layer)
        result = self.process(layer)
        if before.is_current():
            self.keep_their_form.add(layer)
        else:
            self.as_built[layer] = before if before.move_into(_Form(layer)) else None
        return result


def watch_back_ends(model: nn.Module) -> None:
    """Call it on a model that has been built, and not yet loaded."""
    for _, layer in _layers(model):
        method = layer.quant_method
        if not isinstance(method.process_weights_after_loading, _Step):
            method.process_weights_after_loading = _Step(method.process_weights_after_loading)


class RearrangedLayers:
    def __init__(self, model: nn.Module) -> None:
        """It raises if a back end does something that we cannot repeat."""
        self._layers: dict[str, tuple[Any, _Form]] = {}
        others = {}
        for name, layer in _layers(model):
            step = layer.quant_method.process_weights_after_loading
            known = step.as_built if isinstance(step, _Step) else {}
            built = _Form(layer) if isinstance(step, _Step) and layer in step.keep_their_form else known.get(layer)
            if layer in known and built is None:
                _refuse(f"replaces the weights of {name} by others that cannot share their memory")
            if built is not None and not built.has_the_tensors_of(_Form(layer)):
                self._layers[name] = layer, built
            else:
                others[name] = layer, built
        other_layers = [layer for layer, _ in others.values()]
        if _dry_run(model, other_layers):  # only then are they told apart, which takes longer
            for name, (layer, built) in others.items():
                what = _dry_run(layer, [layer], f"{name}.")
                if what and built is None:
                    _refuse(what)
                elif what and built is not None:
                    self._layers[name] = layer, built

    @property
    def names(self) -> list[str]:
        return list(self._layers)

    @contextmanager
    def as_built(self) -> Iterator[None]:
        """Within the block the layers take weights as a checkpoint has them. Call `rearrange` after writing them."""
        with ExitStack() as stack:
            for layer, built in self._layers.values():
                stack.callback(_Form(layer).restore)
                built.restore()
            yield

    def check_written(self, unwritten: Collection[str] | None) -> None:
        """These are parameters, or parts of them, that a load leaves. None if its dry run failed."""
        for name in self._layers:
            if unwritten is None or any(each.rpartition(" ")[2].startswith(f"{name}.") for each in unwritten):
                _refuse(f"rearranges {name} after loading, and we cannot show that a sync writes all of it first")

    def rearrange(self) -> None:
        """A layer at a time, so that only one layer's results need memory."""
        with torch.no_grad():
            for name, (layer, built) in self._layers.items():
                served = _Form(layer)
                built.restore()
                try:
                    layer.quant_method.process_weights_after_loading(layer)
                    results = _Form(layer)
                finally:
                    built.restore()  # or its tensors would keep the results alive
                    served.restore()
                _copy_results(name, results, built, served)
                del results


def _copy_results(layer: str, results: _Form, built: _Form, served: _Form) -> None:
    for name, value in results.others.items():
        is_new = value is not built.others.get(name)
        if is_new and not (_is_a_setting(value) and value == served.others.get(name)):
            _refuse(f"makes a new {name} of {layer} after loading, which we cannot put in the old one's place")
    old = {data.untyped_storage() for data in served.data.values()}
    copies = []
    for name, value in results.data.items():
        place = served.data.get(name)
        if place is None or (place.shape, place.dtype) != (value.shape, value.dtype):
            _refuse(f"gives {layer} another form of its {name} after each load")
        if not same_memory(value, place):
            copies.append((place, value.clone() if value.untyped_storage() in old else value))
    for place, value in copies:
        place.copy_(value)


def _is_a_setting(value: object) -> bool:
    """Any other object may hold tensors, whose addresses a CUDA graph has captured."""
    if isinstance(value, list | tuple):
        return all(map(_is_a_setting, value))
    return isinstance(value, bool | int | float | str | None)


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, layer in model.named_modules():
        # Attention has such a step too, which only looks at the KV cache's scales.
        has_matrices = any(parameter.dim() > 1 for parameter in layer.parameters(recurse=False))
        if has_matrices and getattr(layer, "quant_method", None) is not None:
            yield name, layer


def _dry_run(model: nn.Module, layers: list[Any], prefix: str = "") -> str | None:
    """What the back ends of these layers would do to the model, if anything."""

    def process(_: object) -> None:
        for layer in layers:
            layer.quant_method.process_weights_after_loading(layer)

    try:
        trace = trace_load(model, [], process)
    except NotDirect as obstacle:
        return f"does something to its weights after loading ({obstacle})"
    changed = [prefix + name for name in (*trace.wanted, *trace.rebound)]
    return f"rearranges {name_some(changed)} after loading" if changed else None


def _refuse(what: str) -> NoReturn:
    raise SyncError(
        f"the engine {what}, so any sync would leave it wrong. Choose another back end, as with "
        "+actor_rollout_ref.rollout.engine_kwargs.sglang.moe_runner_backend=triton, and a model folder that "
        "is not quantized."
    )
