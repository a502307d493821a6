"""Write a checkpoint's Hugging Face folder, and check it by its headers."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

import torch.distributed as dist

from verl_sglang_fast.errors import CheckpointError, name_some
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.weight_files import Header, read_headers, write_weights

_UNQUANTIZED = {"BF16", "F16", "F32", "F64", "I64", "BOOL"}


def write_export(export: Weights, folder: Path) -> list[str]:
    """A collective. The first rank writes, and gets the tensors' names."""
    if dist.get_rank() == 0:
        return write_weights(export, folder)
    deque(export, maxlen=0)  # its gathers need every rank
    return []


def check_names(folder: Path, names: Collection[str], remedy: str = "") -> None:
    headers = read_headers(folder)
    missing = [name for name in names if name not in headers]
    if missing:
        raise CheckpointError.about(folder, f"lacks {name_some(missing)}", remedy)
    _correct_config(folder, headers)


def check_elements(folder: Path, elements: Mapping[str, int]) -> None:
    """For a writer that may rename, split and join the tensors that it is given, which have that many elements."""
    headers = read_headers(folder)
    saved = sum(math.prod(header.shape) for header in headers.values())
    lacking = sum(elements.values()) - saved
    if lacking > 0:
        absent = [name for name in elements if name not in headers] or list(elements)
        raise CheckpointError.about(folder, f"lacks {lacking:,} weights, among those of {name_some(absent)}")
    _correct_config(folder, headers)


def _correct_config(folder: Path, headers: Mapping[str, Header]) -> None:
    """Take a claim of quantization out of config.json, if no tensor bears it out."""
    path = folder / "config.json"
    fields = json.loads(path.read_bytes()) if path.exists() else {}
    if "quantization_config" in fields and all(header.dtype in _UNQUANTIZED for header in headers.values()):
        del fields["quantization_config"]
        path.write_text(json.dumps(fields, indent=2))
