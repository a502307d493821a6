"""Compile the kernels that most syncs and offloads use. The node's other processes then find them in Triton's cache."""

from __future__ import annotations

import torch

from verl_sglang_fast.kernels.checksum import checksums
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.fingerprint import fingerprint
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import make_table
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.schedule.planner import Copy

_DTYPES = (
    ("int8", "int8", "int8"),
    ("int16", "int16", "int16"),
    ("int32", "int32", "int32"),
    ("int64", "int64", "int64"),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "bfloat16", "bfloat16"),
    ("float32", "bfloat16", "float32"),
)
"""Of a copy: in the trainer, on the wire and in the engine."""
_WORDS = 16
"""Triton compiles a kernel apart for multiples of 16, which Megatron's padded buffers are."""


def compile_usual_kernels(device: torch.device) -> None:
    source, target = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
    table = make_table(Copy(0, 0, make_move(0, 0, []), dtypes) for dtypes in _DTYPES)
    Copier(table, device).run(PointerTable.of([source], device), PointerTable.of([target], device))
    checksums({"": source})
    fingerprint(torch.zeros(_WORDS, dtype=torch.int64, device=device).untyped_storage())
