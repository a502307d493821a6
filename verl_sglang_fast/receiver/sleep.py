"""Carry across a sleep whatever shares the weights' memory and is not overwritten by the next sync.

Sleep drops only the floating-point tensors that a sync overwrites whole. So an export that loses a tensor is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor, nn

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.pointers import bytes_at
from verl_sglang_fast.trace.state import flat_storages


class SleepBackup:
    """The memory that sleep saves: everything, until `drop`. Tensors that are made later lie outside what it frees."""

    def __init__(
        self, model: nn.Module, device: torch.device, never_saved: Collection[Tensor] = (), may_drop: bool = True
    ) -> None:
        self._model = model
        self._device = device
        self._never_saved = list(never_saved)
        self._may_drop = may_drop
        self._saved: list[tuple[Tensor, Tensor]] | None = None
        self._restored = self._was_bypassed = False
        self.dropped: list[Tensor] = []
        """By the last sleep. The receiver empties it when a sync has written them."""
        self.drop([], lambda: False)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._listed, *self.unlisted))

    def drop(self, overwritten: Collection[Tensor], model_is_intact: Callable[[], bool]) -> None:
        """From now on these are not saved, as long as the model is the one that a sync overwrites them in."""
        self._droppable = list(overwritten) if self._may_drop else []
        self._model_is_intact = model_is_intact
        self._listed, self.unlisted = self._all_but(self._droppable)

    def save(self) -> None:
        intact = self._model_is_intact()
        listed, unlisted = (self._listed, self.unlisted) if intact else self._all_but([])
        self._saved = [(tensor, tensor.to("cpu", copy=True)) for tensor in (*listed, *unlisted)]
        if intact:
            self.dropped = self._droppable

    def restore(self) -> None:
        for tensor, saved in self._saved or ():
            tensor.copy_(saved)
        self._restored = self._saved is not None
        self._saved = None

    def confirm(self, slept: bool) -> None:
        """Call it at each sync. Once it has raised it always does, since what was not saved is gone."""
        self._was_bypassed |= self._saved is not None or (slept and not self._restored)
        self._restored = False
        if self._was_bypassed:
            raise SyncError(
                "the engine's weights slept without sglang_fast's save and restore, so tensors that no sync writes "
                "may be garbage. This SGLang sleeps in another way, or another plugin has replaced our hooks. Use "
                "a supported SGLang, or set actor_rollout_ref.rollout.free_cache_engine=False."
            )

    def _all_but(self, dropped: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that the model lists, and their neighbours."""
        model = self._model
        skipped = [*dropped, *self._never_saved]
        storages = [flat for flat in flat_storages(model).values() if flat.device == self._device]
        # SGLang saves registered buffers itself.
        whole_buffers = [b for b in model.buffers() if b.nbytes == b.untyped_storage().nbytes() and b.is_contiguous()]
        safe = {tensor.data_ptr() for tensor in (*skipped, *whole_buffers)}
        listed = [flat for flat in storages if flat.data_ptr() not in safe]
        if self._device.type != "cuda":
            return listed, []
        return listed, _unlisted_neighbours([*storages, *skipped], list(model.parameters()))


def _unlisted_neighbours(listed: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """Live memory in the weights' pool that no module lists: tensors held by helper objects, closures or C++."""
    segments = torch.cuda.memory_snapshot()
    addresses = np.array([weight.data_ptr() for weight in weights])
    pools = {
        segment["segment_pool_id"]
        for segment in segments
        if ((addresses >= segment["address"]) & (addresses < segment["address"] + segment["total_size"])).any()
    } - {(0, 0)}  # the default pool never sleeps
    known = {tensor.data_ptr() for tensor in listed}
    neighbours = []
    for segment in segments:
        if segment["segment_pool_id"] not in pools:
            continue
        for block in segment["blocks"]:
            if block["state"] == "active_allocated" and block["address"] not in known:
                neighbours.append(bytes_at(block["address"], block["size"], weights[0].device))
    return neighbours
