"""The tensors of an export, by name."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from torch import Tensor

from verl_sglang_fast.layout.dtypes import dtype_name, dtype_named

Weights = Iterable[tuple[str, Tensor]]


class Spec(NamedTuple):
    """One exported tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Spec:
        return cls(name, tuple(tensor.shape), dtype_name(tensor.dtype))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtype_named(self.dtype).itemsize
