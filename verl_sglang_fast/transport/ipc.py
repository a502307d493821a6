"""Memory that the trainer shares with the engine on the same device.

Only the engine opens the other's memory, since the memory saver's cannot be shared.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from verl_sglang_fast.errors import ConfigError, SyncError
from verl_sglang_fast.packages import ROCM_REFUSAL, torch_is_for_rocm


class Block(NamedTuple):
    """One allocation, as this process sees it."""

    address: int
    nbytes: int
    handle: bytes | None
    """What another process opens it with, never the same for two allocations; None if it cannot."""


class SharedMemory(ABC):
    @abstractmethod
    def allocate(self, nbytes: int) -> Block:
        """A new block that has a handle."""

    @abstractmethod
    def free(self, block: Block) -> None:
        """Give back a block from `allocate`. Other processes must have closed it."""

    @abstractmethod
    def find(self, address: int) -> Block | None:
        """The allocation around `address`, if it is known."""

    @abstractmethod
    def open(self, handle: bytes, nbytes: int) -> Block:
        """Map another process's block."""

    @abstractmethod
    def close(self, block: Block) -> None:
        """Unmap a block from `open`."""


@cache
def shared_memory(device: torch.device) -> SharedMemory:
    return _CudaMemory(device) if device.type == "cuda" else _HostMemory()


def cuda_driver() -> Any:
    """SGLang depends on cuda-python without a version, and before 12.6.1 the bindings had another name."""
    for name in ("cuda.bindings.driver", "cuda.cuda"):
        with suppress(ImportError):
            return import_module(name)
    if torch_is_for_rocm():  # the driver may have had another PyTorch
        raise ConfigError(ROCM_REFUSAL)
    raise ConfigError("sglang_fast needs CUDA's Python bindings. Install the cuda-python of your CUDA's major version.")


class _HostMemory(SharedMemory):
    """Anonymous files, which leave nothing behind when a process dies."""

    def __init__(self) -> None:
        self._mapped: dict[Block, tuple[mmap.mmap, int]] = {}
        self._serials = itertools.count()

    def allocate(self, nbytes: int) -> Block:
        descriptor = os.memfd_create("sglang_fast")
        os.ftruncate(descriptor, nbytes)
        return self._map(descriptor, nbytes, f"/proc/{os.getpid()}/fd/{descriptor} {next(self._serials)}".encode())

    def free(self, block: Block) -> None:
        self.close(block)

    def find(self, address: int) -> Block | None:
        return next((block for block in self._mapped if 0 <= address - block.address < block.nbytes), None)

    def open(self, handle: bytes, nbytes: int) -> Block:
        return self._map(os.open(handle.split()[0], os.O_RDWR), nbytes, None)

    def close(self, block: Block) -> None:
        mapping, descriptor = self._mapped.pop(block)
        mapping.close()
        os.close(descriptor)

    def _map(self, descriptor: int, nbytes: int, handle: bytes | None) -> Block:
        mapping = mmap.mmap(descriptor, nbytes)
        block = Block(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), nbytes, handle)
        self._mapped[block] = mapping, descriptor
        return block


class _CudaMemory(SharedMemory):
    """CUDA IPC through the driver.

    PyTorch's own sharing counts references across processes and frees late, and for expandable
    segments it needs `pidfd_getfd`, which containers often deny. The driver's calls hold no such
    state, and a block from `allocate` can be shared however PyTorch's allocator is set.
    """

    def __init__(self, device: torch.device) -> None:
        self._driver = cuda_driver()
        self._device = device

    def allocate(self, nbytes: int) -> Block:
        address = int(self._call(f"allocate {nbytes >> 20} MiB of staging; lower bucket_mb", "cuMemAlloc", nbytes))
        handle = self._export(address)
        if handle is None:
            self._try("cuMemFree", address)
            raise SyncError("CUDA IPC is not available here, and SGLang needs it to receive weights")
        return Block(address, nbytes, handle)

    def free(self, block: Block) -> None:
        torch.cuda.synchronize(self._device)
        self._call("free staging memory", "cuMemFree", block.address)

    def find(self, address: int) -> Block | None:
        status, base, nbytes = self._try("cuMemGetAddressRange", address)
        return None if status else Block(int(base), nbytes, self._export(int(base)))

    def open(self, handle: bytes, nbytes: int) -> Block:
        opaque = self._driver.CUipcMemHandle()
        ctypes.memmove(opaque.getPtr(), handle.ljust(_HANDLE_BYTES, b"\0"), _HANDLE_BYTES)
        flags = self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return Block(int(self._call("open the trainer's memory", "cuIpcOpenMemHandle", opaque, flags)), nbytes, None)

    def close(self, block: Block) -> None:
        torch.cuda.synchronize(self._device)
        self._call("close the trainer's memory", "cuIpcCloseMemHandle", block.address)

    def _export(self, address: int) -> bytes | None:
        """None for memory that classic IPC cannot share, such as expandable segments."""
        status, handle = self._try("cuIpcGetMemHandle", address)
        if status:
            return None
        # The engine keeps blocks mapped by their handle. The driver never reuses this number; it may reuse a handle.
        which = self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        serial = self._call("identify an allocation", "cuPointerGetAttribute", which, address)
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES) + b"%d" % int(serial)

    def _call(self, purpose: str, function: str, *args: Any) -> Any:
        status, *results = self._try(function, *args)
        if status:
            raise SyncError(f"{status.name}: could not {purpose}")
        return results[0] if results else None

    def _try(self, function: str, *args: Any) -> Any:
        """The driver acts on the current device's context, and a thread has none until its first runtime call."""
        with torch.cuda.device(self._device):
            torch.cuda.current_stream().query()
            return getattr(self._driver, function)(*args)


_HANDLE_BYTES = 64
