"""Watch an engine's forward passes: for what they keep of the weights, and for any use of one that has no value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from verl_sglang_fast.errors import SyncError, name_some
from verl_sglang_fast.trace.caches import Cache, CacheRecorder
from verl_sglang_fast.trace.operations import tensors_in
from verl_sglang_fast.trace.state import flat_storages

Forward = Callable[..., object]

_ASK_ONLY_THE_FORM = frozenset(
    ("__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride")
)


class PassWatch:
    """A watched pass is several times slower, so only the first of each kind is watched."""

    def __init__(self, model: nn.Module, kind_of: Callable[..., Hashable] | None = None) -> None:
        """Make it before the first pass. `kind_of` takes a pass's arguments. Without it, no cache is found."""
        self._model = model
        self._kind_of = kind_of
        self._kinds: set[Hashable] = set()
        self._caches: list[Cache] = []
        self._read: WeakSet[UntypedStorage] = WeakSet()
        self._valueless: dict[str, Tensor] = {}
        self._recording = False
        self._layers: list[nn.Module] = []
        if kind_of is not None:
            self._watch_layers()
        self._watch_model()

    def renew_caches(self, written: list[Tensor]) -> None:
        """After a sync, which has written the parameters and these tensors."""
        self._caches = [cache for cache in self._caches if cache.is_in_use]
        if not self._caches:
            return
        changed = set(map(Tensor.untyped_storage, (*self._model.parameters(), *written)))
        with torch.no_grad():
            for cache in self._caches:
                storage = cache.storage
                if storage is not None and cache.follows(changed):
                    cache.renew()
                    changed.add(storage)

    def forbid(self, valueless: Mapping[str, Tensor]) -> None:
        """From now on, a pass that uses one of these parameters raises. It replaces those of an earlier call."""
        self._valueless = dict(valueless)

    def check_none_was_read(self) -> None:
        """A pass that a CUDA graph replays runs no Python, but the passes before its capture were watched."""
        read = [name for name, tensor in self._valueless.items() if tensor.untyped_storage() in self._read]
        if read:
            raise _no_value(read)

    def _watch_model(self) -> None:
        original = self._model.forward
        # SGLang may give `forward` to torch.compile, which must leave these two as they are.
        is_ordinary = torch.compiler.disable(self._is_ordinary)
        run_watched = torch.compiler.disable(self._run_watched)

        @functools.wraps(original)  # SGLang reads its signature
        def forward(*args: object, **kwargs: object) -> object:
            if is_ordinary(*args, **kwargs):
                return original(*args, **kwargs)
            return run_watched(original, *args, **kwargs)

        vars(self._model)["forward"] = forward

    def _watch_layers(self) -> None:
        """A warm-up may run a layer alone. This ends at the first whole pass, before anything is compiled."""
        for layer in self._model.modules():
            if layer is not self._model and layer._parameters and "forward" not in vars(layer):
                vars(layer)["forward"] = functools.wraps(layer.forward)(functools.partial(self._record, layer.forward))
                self._layers.append(layer)

    def _is_ordinary(self, *args: object, **kwargs: object) -> bool:
        is_new = self._kind_of is not None and self._kind_of(*args, **kwargs) not in self._kinds
        return not (is_new or self._valueless)

    def _run_watched(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        while self._layers:
            attributes = vars(self._layers.pop())
            if getattr(attributes.get("forward"), "func", None) == self._record:
                del attributes["forward"]
        with _raising_on_use(self._valueless):
            if self._kind_of is None or (kind := self._kind_of(*args, **kwargs)) in self._kinds:
                return forward(*args, **kwargs)
            self._kinds.add(kind)
            return self._record(forward, *args, **kwargs)

    def _record(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        if self._recording:
            return forward(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            sources = [flat.untyped_storage() for flat in flat_storages(self._model).values()]
        recorder = CacheRecorder(sources + [cache.storage for cache in self._caches if cache.storage is not None])
        del sources  # one that the pass replaces must be freed
        self._recording = True
        try:
            with _keeping_functions_compilable(), recorder:
                result = forward(*args, **kwargs)
        finally:
            self._recording = False
        self._caches += recorder.caches()
        self._read |= recorder.read
        return result


def _keeping_functions_compilable() -> AbstractContextManager[object]:
    """An older PyTorch gives up compiling a function for good, if that first runs under a dispatch mode."""
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return nullcontext()
    stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance


@contextmanager
def _raising_on_use(valueless: Mapping[str, Tensor]) -> Iterator[None]:
    """By their class, which also reaches a helper that holds one, and a kernel that asks for its address."""
    names = {id(tensor): name for name, tensor in valueless.items()}

    class Valueless(nn.Parameter):
        @classmethod
        def __torch_function__(
            cls,
            function: Callable[..., object],
            types: Collection[type],
            args: Sequence[object] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
            if function.__name__ in _ASK_ONLY_THE_FORM and not isinstance(result, Tensor):
                return result
            raise _no_value([names[id(tensor)] for tensor in tensors_in((args, kwargs)) if id(tensor) in names])

    classes = [(tensor, type(tensor)) for tensor in valueless.values()]
    for tensor, _ in classes:
        tensor.__class__ = Valueless
    try:
        yield
    finally:
        for tensor, own in classes:
            tensor.__class__ = own


def _no_value(names: list[str]) -> SyncError:
    return SyncError(
        f"the engine computes with {name_some(names)}, which gets no value from the trainer's export, and none that "
        "we can read from the model's files. If the files have it, set actor_rollout_ref.rollout.load_format=auto. "
        "Otherwise the model's config.json asks for something that its weights lack."
    )
