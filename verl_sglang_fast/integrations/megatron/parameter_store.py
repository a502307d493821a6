"""Read an offloaded Megatron model where it lies, in pinned host memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from verl_sglang_fast.kernels.pointers import bytes_at


class ParameterStore:
    """In Megatron's DDP, the parameters that train are views of a few flat buffers.

    verl offloads a buffer by copying it to `cpu_data` and then freeing it, every time. So the copy is
    current exactly when the buffer is empty, whatever wrote the parameters last: an optimizer or a checkpoint.
    """

    def __init__(self, flats: Sequence[Tensor], parameters: Iterable[Tensor], device: torch.device) -> None:
        self._device = device
        self._flats = flats
        members: dict[torch.UntypedStorage, list[Tensor]] = {}
        self._members = [members.setdefault(flat.untyped_storage(), []) for flat in flats]
        self._frozen: list[Tensor] = []
        for parameter in parameters:
            members.get(parameter.untyped_storage(), self._frozen).append(parameter)
        self._views: dict[int, tuple[int, list[Tensor], list[Tensor]]] = {}

    @classmethod
    def of(cls, chunks: Sequence[Any], device: torch.device) -> ParameterStore:
        """For a model whose chunks are each in Megatron's DDP."""
        buffers = [buffer for chunk in chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]
        flats = [buffer.param_data for buffer in buffers if buffer.param_data is not None]
        return cls(flats, (parameter for chunk in chunks for parameter in chunk.parameters()), device)

    @contextmanager
    def in_place_of_parameters(self) -> Iterator[None]:
        """Within the block, offloaded parameters are device tensors over the host copy. Nothing is copied back."""
        with ExitStack() as stack:
            for number, (flat, members) in enumerate(zip(self._flats, self._members, strict=True)):
                if members and members[0].untyped_storage().nbytes() == 0:
                    on_host, emptied = self._views_of(number, flat, members)
                    _point(members, on_host)
                    stack.callback(_point, members, emptied)
            # Frozen parameters are offloaded one by one, and need not be pinned.
            away = [parameter for parameter in self._frozen if parameter.device != self._device]
            stack.callback(_point, away, [parameter.data for parameter in away])
            _point(away, [parameter.data.to(self._device) for parameter in away])
            yield

    def _views_of(self, number: int, flat: Any, members: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        host = flat.cpu_data
        # By address: verl 0.5 makes a new copy at each offload, and holding the old one would keep it pinned.
        if number not in self._views or self._views[number][0] != host.data_ptr():
            whole = bytes_at(host.data_ptr(), host.nbytes, self._device).view(host.dtype)
            on_host = [
                whole.as_strided(p.shape, p.stride(), p.storage_offset() - flat.storage_offset()) for p in members
            ]
            self._views[number] = host.data_ptr(), on_host, [parameter.data for parameter in members]
        return self._views[number][1:]


def _point(parameters: list[Tensor], data: list[Tensor]) -> None:
    deque(map(setattr, parameters, repeat("data"), data), maxlen=0)  # at each sync, so with no Python loop
