"""Tensors by their addresses."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from verl_sglang_fast.errors import SyncError


class PointerTable:
    """Where a numbered list of tensors lies right now. Tables hold no addresses, since offloading changes them."""

    def __init__(self, addresses: ArrayLike, sizes: ArrayLike, device: torch.device) -> None:
        self.addresses = np.array(addresses, dtype=np.int64)
        self.sizes = np.array(sizes, dtype=np.int64)
        self._device = device

    @classmethod
    def of(cls, contiguous: Sequence[Tensor], device: torch.device) -> PointerTable:
        return cls([tensor.data_ptr() for tensor in contiguous], [tensor.nbytes for tensor in contiguous], device)

    @cached_property
    def on_device(self) -> Tensor:
        return torch.from_numpy(self.addresses).to(self._device)


def bytes_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    """A byte tensor over memory that it does not own or keep alive."""
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if nbytes and view.data_ptr() != address:  # PyTorch has made a copy, which would never see a later write
        raise SyncError(f"memory that {device} must read was allocated, or pinned, while another GPU was current")
    return view


def set_data(tensors: Sequence[Tensor], places: Sequence[Tensor]) -> None:
    """Each tensor keeps its identity and takes the memory of its place."""
    assert len(tensors) == len(places)
    deque(map(setattr, tensors, repeat("data"), places), maxlen=0)  # at each sync, so with no Python loop
