"""Share memory with a second process, as a sync does.

Run as a module, it does so on each GPU and prints their number.
"""

from __future__ import annotations

import multiprocessing
import secrets
from concurrent.futures import ProcessPoolExecutor

import torch

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.pointers import bytes_at
from verl_sglang_fast.transport.ipc import shared_memory

_BYTES = 1 << 20


def share_and_read(devices: list[torch.device]) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        for device in devices:
            memory = shared_memory(device)
            written = secrets.token_bytes(_BYTES)
            block = memory.allocate(_BYTES)
            assert block.handle is not None
            bytes_at(block.address, _BYTES, device).copy_(torch.frombuffer(bytearray(written), dtype=torch.uint8))
            read = other.submit(_read, block.handle, device).result()
            memory.free(block)
            if read != written:
                raise SyncError(f"on {device}, the second process read other bytes than the first had written")


def _read(handle: bytes, device: torch.device) -> bytes:
    memory = shared_memory(device)
    block = memory.open(handle, _BYTES)
    found = bytes_at(block.address, _BYTES, device).cpu().numpy().tobytes()
    memory.close(block)
    return found


if __name__ == "__main__":
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    share_and_read([torch.device("cuda", index) for index in range(count)])
    print(count)
