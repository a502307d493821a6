"""bf16 matrix products on the CPU by way of float32, which is also how a GPU accumulates them.

On a processor without bf16 instructions, PyTorch's own kernel is 4 to 35 times slower. Tiny models do not notice.
"""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.library import Library

SWITCH = "VERL_SGLANG_FAST_MATMUL_IN_FLOAT32"


@functools.cache  # the kernels last only as long as the library that this returns
def multiply_in_float32() -> Library:
    import torch

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    # With `out`, each call goes to another of PyTorch's kernels, and not back here.
    def mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        wide = widened(left)
        return torch.mm(wide, widened(right), out=wide.new_empty(0)).to(left.dtype)

    def addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: float) -> torch.Tensor:
        wide = widened(left)
        return torch.addmm(widened(bias), wide, widened(right), **factors, out=wide.new_empty(0)).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        library.impl("mm", mm, "CPU")
        library.impl("addmm", addmm, "CPU")
    return library
