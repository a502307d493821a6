"""Notice code that takes a tensor's values out of PyTorch, which the dispatcher does not see."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from verl_sglang_fast.trace.state import is_plain

_SHARING = frozenset((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__))
"""Their results are the tensor's own memory."""
_UNDISPATCHED = _SHARING | {Tensor.tolist}
_VIEWS = frozenset((Tensor.narrow, Tensor.__getitem__, vars(torch._C.TensorBase)["data"].__get__))
_SCALAR_READS = frozenset(
    (Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.equal, torch.equal)
)


class ValueReads(TorchFunctionMode):
    """For a dry run. `on_read` gets the function's name and the tensor, and says whether the tensor is a weight."""

    def __init__(self, on_read: Callable[[str, Tensor], bool]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is Tensor.data_ptr and args[0].is_meta:
            raise RuntimeError("it asks for a weight's address, as for a kernel of its own")
        if function in _VIEWS and not kwargs and is_plain(args[0]) and _are_basic_indices(args[1:]):
            with torch._C._DisableTorchDispatch():  # the tracer would only pass it on, and these are most of its calls
                return function(*args)
        if function in _UNDISPATCHED and is_plain(args[0]):
            with torch._C._DisableTorchDispatch():
                if self._on_read(f"{function.__name__}()", args[0]) and function in _SHARING:
                    args = (args[0].detach().clone(), *args[1:])  # the code may write to the result
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class EagerValueReads(TorchFunctionMode):
    """For code that really runs. It follows what is computed from the weights."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._storages = WeakSet(map(Tensor.untyped_storage, weights))
        self.blind_spot: str | None = None

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        reads = function in _UNDISPATCHED or function in _SCALAR_READS
        results = _storages_of(result)
        if (reads or results) and any(storage in self._storages for storage in _storages_of((args, kwargs))):
            self._storages.update(results)
            if reads:
                self.blind_spot = depends_on_values(f"{function.__name__}()")
        return result


def depends_on_values(operation: object) -> str:
    return f"{operation} makes the code depend on the values of the weights"


def _are_basic_indices(indices: Sequence[object]) -> bool:
    """Any other kind, such as a tensor or a list, may make a copy or read values."""
    for index in indices:
        if type(index) is tuple:
            is_basic = _are_basic_indices(index)
        elif type(index) is slice:
            is_basic = _are_basic_indices((index.start, index.stop, index.step))
        else:
            is_basic = type(index) is int or index is None or index is Ellipsis
        if not is_basic:
            return False
    return True


def _storages_of(tree: object) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if is_plain(leaf)]
