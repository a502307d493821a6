"""A communicator of the NCCL that PyTorch has loaded, through its C interface.

PyTorch's process groups do not serve. Their all-to-all sends empty messages, and so connects every pair of ranks.
Their sends and receives each take so long to queue that a round with hundreds of peers would wait for the CPU.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_sglang_fast.errors import SyncError

Run = tuple[int, int, int]
"""A peer, and the offset and the length of its bytes in a buffer."""

_SUCCESS = 0
_IN_PROGRESS = 7
_UINT8 = 1
_UNDEFINED = -(2**31)
_SPIN_S = 0.1
"""A round over NVLink takes a millisecond, which is as long as the shortest sleep."""


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class _Config(ctypes.Structure):
    """`ncclConfig_t` of NCCL 2.28. Other releases go by its size and its version."""

    _fields_ = [
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        *((name, c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
        ("netName", c_char_p),
        *((name, c_int) for name in ("splitShare", "trafficClass")),
        ("commName", c_char_p),
        *((name, c_int) for name in ("collnetEnable", "CTAPolicy", "shrinkShare", "nvlsCTAs")),
        *((name, c_int) for name in ("nChannelsPerNetPeer", "nvlinkCentricSched")),
    ]


def unique_id(device: torch.device) -> bytes:
    """The first member of a communicator makes this, and all members need it."""
    made = _UniqueId()
    with torch.cuda.device(device):
        _check(_library().ncclGetUniqueId(byref(made)))
    return bytes(made)


class NcclCommunicator:
    """Making one blocks until all members have come. So does the first use of each connection."""

    def __init__(
        self, name: bytes, rank: int, size: int, device: torch.device, channels: int, to_each_remote_peer: int
    ) -> None:
        """`name` is from `unique_id`."""
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._handle = c_void_p()
        config = _config(channels, to_each_remote_peer)
        unique = _UniqueId.from_buffer_copy(name)
        with torch.cuda.device(device):
            self._settle(_library().ncclCommInitRankConfig(byref(self._handle), size, unique, rank, byref(config)))

    def start(self, outgoing: Tensor, sends: Iterable[Run], incoming: Tensor, receives: Iterable[Run]) -> None:
        library = _library()
        stream = self._next_stream()
        with torch.cuda.device(self._device):
            _check(library.ncclGroupStart())
            try:
                for queue, buffer, runs in (
                    (library.ncclSend, outgoing, sends),
                    (library.ncclRecv, incoming, receives),
                ):
                    address = buffer.data_ptr()
                    for peer, offset, nbytes in runs:
                        _check(queue(address + offset, nbytes, _UINT8, peer, self._handle, stream))
            finally:
                status = library.ncclGroupEnd()  # an open group would swallow this thread's later collectives
            self._settle(status)

    def start_broadcast(self, data: Tensor) -> None:
        address = data.data_ptr()
        stream = self._next_stream()
        with torch.cuda.device(self._device):
            self._settle(_library().ncclBroadcast(address, address, data.nbytes, _UINT8, 0, self._handle, stream))

    def wait(self, deadline: float) -> None:
        done = self._stream.record_event()
        spin_until = time.monotonic() + _SPIN_S
        while not done.query():
            now = time.monotonic()
            if now > deadline:
                raise TimeoutError("another rank did not send or take its bytes within the time that timeout_s allows")
            if now > spin_until:
                _check(self._state())
                time.sleep(0.001)

    def close(self) -> None:
        """It also ends a kernel that waits for a peer, and needs no other member to be alive."""
        handle = self._handle
        self._handle = c_void_p()
        if handle:
            with torch.cuda.device(self._device):
                _library().ncclCommAbort(handle)

    def _next_stream(self) -> int:
        """Ours, behind the current stream's work so far."""
        if not self._handle:
            raise SyncError("the ranks' connections were closed after an earlier failure")
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return int(self._stream.cuda_stream)

    def _settle(self, status: int) -> None:
        while status == _IN_PROGRESS:  # only under NCCL_COMM_BLOCKING=0
            status = self._state()
        _check(status)

    def _state(self) -> int:
        state = c_int()
        _check(_library().ncclCommGetAsyncError(self._handle, byref(state)))
        return state.value


def _config(channels: int, to_each_remote_peer: int) -> _Config:
    config = _Config(size=ctypes.sizeof(_Config), magic=0xCAFEBEEF, version=22800)
    for name, kind, *_ in _Config._fields_:
        if kind is c_int:
            setattr(config, name, _UNDEFINED)
    config.minCTAs = 1
    config.maxCTAs = channels
    if to_each_remote_peer > 1:  # otherwise NCCL's own choice stands, which is one for each of the GPU's NICs
        config.nChannelsPerNetPeer = to_each_remote_peer
    return config


def _check(status: int) -> None:
    if status not in (_SUCCESS, _IN_PROGRESS):
        kind = _library().ncclGetErrorString(status)
        last = _library().ncclGetLastError(None)
        raise SyncError(f"NCCL failed: {kind.decode()}. {last.decode(errors='replace')}".strip())


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnccl.so.2")  # the loader knows PyTorch's copy by this name
    except OSError as error:
        raise SyncError(
            f"NCCL's library cannot be loaded ({error}). If your PyTorch has it built in, install NCCL of the same "
            "release, and put its folder on LD_LIBRARY_PATH."
        ) from error
    transfer: list[Any] = [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
    library.ncclSend.argtypes = library.ncclRecv.argtypes = transfer
    library.ncclBroadcast.argtypes = [c_void_p, *transfer]
    library.ncclCommInitRankConfig.argtypes = [POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)]
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    return library
