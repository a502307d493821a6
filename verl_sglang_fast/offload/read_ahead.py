"""Bring host memory that the next sync will read to the device, while the trained parameters go the other way.

To find a delta, an offloaded trainer reads both its weights and their last copy from the host. The link to the device
is idle during the offload, and the gradients' memory is free until the next pass, so the copy comes then.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from verl_sglang_fast.transport.async_copies import AsyncCopies
from verl_sglang_fast.transport.device import release_cached_memory


class ReadAhead:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = AsyncCopies(device)
        self._wanted: weakref.ref[Tensor] | None = None
        self._arrived: Tensor | None = None
        self._trainings = 0
        """Since the last sync."""
        self._trainings_per_sync = 1
        """A job may train several times between two syncs. It is taken to do as it did last."""

    def want(self, host: Tensor) -> None:
        """At the end of a sync. Nothing may write these pinned bytes before `take`."""
        self._wanted = weakref.ref(host)
        self._arrived = None
        self._trainings_per_sync = max(1, self._trainings)
        self._trainings = 0

    def take(self, host: Tensor) -> Tensor:
        """The first bytes of `host`, on the device. There may be none."""
        arrived = self._arrived if self._wanted and self._wanted() is host else None
        self._wanted = self._arrived = None
        return torch.empty(0, dtype=torch.uint8, device=self._device) if arrived is None else arrived

    def drop(self) -> None:
        """Before anything but the sync needs the device's memory."""
        if self._arrived is not None:
            self._arrived = None
            release_cached_memory(self._device)

    def note_training(self) -> bool:
        """Whether a sync is expected next, with something to read."""
        self._trainings += 1
        return self._wanted is not None and self._trainings == self._trainings_per_sync

    @contextmanager
    def arriving(self, room: int) -> Iterator[None]:
        """At most `room` bytes come during the block."""
        host = self._wanted() if self._wanted else None
        buffer = None
        if host is not None and room:
            with suppress(torch.OutOfMemoryError):  # the sync then reads them from the host
                buffer = torch.empty(min(room, host.nbytes), dtype=torch.uint8, device=self._device)
                self._copies.copy([(buffer.data_ptr(), host.data_ptr(), buffer.nbytes)])
        try:
            yield
        finally:
            self._copies.synchronize()
        self._arrived = buffer


@functools.cache
def read_ahead(device: torch.device) -> ReadAhead:
    """One for this process, since a pass of any of its models must `drop` it."""
    return ReadAhead(device)
