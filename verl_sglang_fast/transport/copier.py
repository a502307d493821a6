"""Run a table of copies: with the Triton kernel on a GPU, and with its plain-PyTorch twin on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.transport.shared_memory import bytes_at
from verl_sglang_fast.transport.table import DTYPE_CODES, SOURCE, TARGET, Table, reach


class Places:
    """Where a numbered list of tensors lies right now. Tables hold no addresses, since offloading changes them."""

    def __init__(self, addresses: ArrayLike, sizes: ArrayLike, device: torch.device) -> None:
        self.addresses = np.array(addresses, dtype=np.int64)
        self.sizes = np.array(sizes, dtype=np.int64)
        self._device = device

    @classmethod
    def of(cls, contiguous: Sequence[Tensor], device: torch.device) -> Places:
        return cls([tensor.data_ptr() for tensor in contiguous], [tensor.nbytes for tensor in contiguous], device)

    @cached_property
    def on_device(self) -> Tensor:
        return torch.from_numpy(self.addresses).to(self._device)


class Copier:
    """A table that is ready to run. The work is queued on the current stream."""

    def __init__(self, table: Table, device: torch.device) -> None:
        self._table = table
        self._source_reach, self._target_reach = reach(table, SOURCE), reach(table, TARGET)
        self._checked: tuple[Places, Places] | None = None
        self._launches = None
        if device.type == "cuda":
            from verl_sglang_fast.transport.kernel import prepare_launches

            self._launches = prepare_launches(table, device)

    def run(self, sources: Places, targets: Places) -> None:
        if self._checked != (sources, targets):
            check_reach("read", self._source_reach, sources)
            check_reach("write", self._target_reach, targets)
            self._checked = sources, targets
        if self._launches is None:
            _copy_rows(self._table, sources, targets)
        else:
            for launch in self._launches:
                launch.run(sources.on_device, targets.on_device)


def check_reach(verb: str, needed: NDArray[np.int64], places: Places) -> None:
    """No way of copying checks its bounds, and a stray write would corrupt weights silently."""
    if len(needed) > len(places.sizes) or (needed > places.sizes[: len(needed)]).any():
        raise SyncError(f"a planned copy would {verb} outside its tensor")


def _copy_rows(table: Table, sources: Places, targets: Places) -> None:
    for source, source_offset, target, target_offset, *rest in table.tolist():
        counts, source_strides, target_strides, codes = (rest[start : start + 3] for start in range(0, 12, 3))
        source_dtype, wire_dtype, target_dtype = (DTYPE_CODES[code] for code in codes)
        values = _box(int(sources.addresses[source]) + source_offset, counts, source_strides, source_dtype)
        box = _box(int(targets.addresses[target]) + target_offset, counts, target_strides, target_dtype)
        box.copy_(values.to(wire_dtype))


def _box(address: int, counts: list[int], strides: list[int], dtype: torch.dtype) -> Tensor:
    nbytes = dtype.itemsize + sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))
    flat = bytes_at(address, nbytes, torch.device("cpu")).view(dtype)
    return flat.as_strided(counts, [stride // dtype.itemsize for stride in strides])
