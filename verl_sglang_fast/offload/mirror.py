"""One buffer on the device, and its copy in pinned host memory."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from verl_sglang_fast.kernels.fingerprint import fingerprint
from verl_sglang_fast.offload.allocation import allocate
from verl_sglang_fast.offload.pinned import PinnedMemory
from verl_sglang_fast.transport.async_copies import AsyncCopies

_CHUNK = 32 << 20
"""A pass's own small copies can run only between two of these. The copy engine may still finish one stream's first.

See https://github.com/meta-pytorch/torchrec/pull/4315
"""


class Offloadable(Protocol):
    """Tensors that leave and return together. A transfer is started, and takes effect once `finish` has returned."""

    @property
    def device_bytes(self) -> int: ...

    def start_fetch(self) -> None: ...

    def start_offload(self) -> None:
        """All work on the tensors must have ended, on every stream."""

    def finish(self) -> None: ...

    def mark_changed(self) -> None:
        """The next offload must copy, and so need not look for writes."""

    def notice_writes(self) -> None:
        """During a transfer: the current stream's later work may write the tensors, and that will not be lost."""

    def release_host(self) -> None:
        """For tensors that are on the device, and will stay."""


class Mirror:
    """Offloading empties the storage, so views of it are valid again after a fetch.

    It copies back only what has changed. Any code may write a parameter, so the bits themselves are compared.
    """

    def __init__(self, storage: torch.UntypedStorage, nbytes: int, copies: AsyncCopies) -> None:
        self.storage = storage
        self.nbytes = nbytes
        self._copies = copies
        self._host: Tensor | None = None
        self._queued: torch.cuda.Event | None = None
        self._leaving = False
        self._arriving = False
        """No other code has had it since our copy from the host began."""
        self._hosts_fingerprint: Tensor | None = None

    @property
    def host(self) -> Tensor | None:
        return self._host

    @host.setter
    def host(self, tensor: Tensor | None) -> None:
        self._host = tensor

    @property
    def device_bytes(self) -> int:
        return self.storage.nbytes()

    def start_fetch(self) -> None:
        if self._leaving:
            self._wait()
            self._leaving = False
        if self.nbytes and not self.device_bytes:
            assert self.host is not None
            allocate(self.storage, self.nbytes)
            self._copy(self.storage.data_ptr(), self.host.data_ptr())
            self._arriving = True
            self._hosts_fingerprint = None

    def start_offload(self) -> None:
        if self._leaving or not self.device_bytes:
            return
        self._wait()
        if not (self._arriving or self._equals_host()):
            self._copy_to_host()
        self.mark_changed()
        self._leaving = True

    def finish(self) -> None:
        self._wait()
        if self._arriving:
            self.notice_writes()
        if self._leaving:
            if self._hosts_fingerprint is not None and not self._equals_host():
                self._copy_to_host()
                self._wait()
            self.storage.resize_(0)
            self._leaving = False
            self._hosts_fingerprint = None

    def mark_changed(self) -> None:
        self._arriving = False
        self._hosts_fingerprint = None

    def notice_writes(self) -> None:
        if self._arriving:
            self._copies.wait_for(self._queued)
        if self._arriving or self._leaving:
            self._arriving = False
            self._hosts_fingerprint = fingerprint(self.storage)

    def release_host(self) -> None:
        self._wait()
        if self.device_bytes:
            self.host = None
            self.mark_changed()

    def _equals_host(self) -> bool:
        return self._hosts_fingerprint is not None and self._hosts_fingerprint.equal(fingerprint(self.storage))

    def _copy_to_host(self) -> None:
        if self.host is None:
            self.host = PinnedMemory(self.nbytes, self.storage.device).tensor(torch.uint8)
        self._copy(self.host.data_ptr(), self.storage.data_ptr())

    def _copy(self, target: int, source: int) -> None:
        offsets = range(0, self.nbytes, _CHUNK)
        self._queued = self._copies.copy((target + at, source + at, min(_CHUNK, self.nbytes - at)) for at in offsets)

    def _wait(self) -> None:
        """On the host, so that it holds for every stream that Megatron may use next."""
        if self._queued is not None:
            self._queued.synchronize()
            self._queued = None
