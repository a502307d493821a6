"""Carry across a sleep whatever shares the weights' memory and is not overwritten by the next sync."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, nn

from verl_sglang_fast.layout.learn import flat_storages
from verl_sglang_fast.transport.shared_memory import bytes_at


class Keepsakes:
    """A list of memory to save. Tensors that are made later lie outside the memory that sleep frees."""

    def __init__(self, model: nn.Module, device: torch.device, overwritten: Collection[Tensor] = ()) -> None:
        storages = [flat for flat in flat_storages(model).values() if flat.device == device]
        # SGLang saves registered buffers itself.
        whole_buffers = [b for b in model.buffers() if b.nbytes == b.untyped_storage().nbytes() and b.is_contiguous()]
        safe = {tensor.data_ptr() for tensor in (*overwritten, *whole_buffers)}
        self._tensors = [flat for flat in storages if flat.data_ptr() not in safe]
        if device.type == "cuda":
            self._tensors += _unlisted_neighbours([*storages, *overwritten], next(model.parameters()))
        self._saved: list[Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def save(self) -> None:
        self._saved = [tensor.to("cpu", copy=True) for tensor in self._tensors]

    def restore(self) -> None:
        if self._saved is not None:
            for tensor, saved in zip(self._tensors, self._saved, strict=True):
                tensor.copy_(saved)
        self._saved = None


def _unlisted_neighbours(listed: list[Tensor], weight: Tensor) -> list[Tensor]:
    """Live memory in the weights' pool that no module lists: tensors held by helper objects, closures or C++."""
    segments = torch.cuda.memory_snapshot()
    pools = {
        segment["segment_pool_id"]
        for segment in segments
        if 0 <= weight.data_ptr() - segment["address"] < segment["total_size"]
    } - {(0, 0)}  # the default pool never sleeps
    known = {tensor.data_ptr() for tensor in listed}
    return [
        bytes_at(block["address"], block["size"], weight.device)
        for segment in segments
        if segment["segment_pool_id"] in pools
        for block in segment["blocks"]
        if block["state"] == "active_allocated" and block["address"] not in known
    ]
