"""Pinned host memory of an exact size. PyTorch's own would be rounded up to a power of two, and never given back."""

from __future__ import annotations

import mmap
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.report import gib
from verl_sglang_fast.transport.device import use_device

_PORTABLE_AND_MAPPED = 3
"""Flags of cudaHostRegister. A sync's kernel reads this memory where it lies."""
_pinner = ThreadPoolExecutor(1, "sglang_fast_pin")


class PinnedMemory:
    """Pinning takes a second for 2 or 3 GB, so it goes on in a thread until the memory is first needed."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        free = measure_host().free
        if nbytes > free:
            raise ConfigError(
                f"Offloading the trainer needs {gib(nbytes)} GiB more of pinned host memory for this rank, and the "
                f"host has {gib(free)} GiB free. Give it more, use more nodes, or offload less."
            )
        self.nbytes = nbytes
        self._pages: Future[_Pages] = _pinner.submit(_pin, nbytes, device)

    def tensor(self, dtype: torch.dtype, offset: int = 0, count: int = -1) -> Tensor:
        """It keeps the memory alive. Its storage is exactly its size, or Megatron would clone it to save it."""
        return torch.frombuffer(self._pages.result(), dtype=dtype, offset=offset, count=count)


class _Pages(mmap.mmap):
    """A shared mapping, like CUDA's own. After a fork, a write would move a private page away from the GPU."""

    registration: tuple[int, torch.device] | None = None

    def __del__(self) -> None:
        if self.registration is not None:
            address, device = self.registration
            with torch.cuda.device(device):  # any thread may drop the last reference
                torch.cuda.cudart().cudaHostUnregister(address)


def _pin(nbytes: int, device: torch.device) -> _Pages:
    pages = _Pages(-1, nbytes)
    if device.type == "cuda":
        address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
        use_device(device)
        status = torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE_AND_MAPPED)
        if int(status):
            raise ConfigError(
                f"CUDA could not pin {gib(nbytes)} GiB of host memory for the trainer ({status}). "
                "Free some host memory, or set the option offload=stock."
            )
        pages.registration = address, device
    return pages
