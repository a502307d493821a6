"""The `ParameterStore`s of a Megatron model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from verl_sglang_fast.kernels.pointers import bytes_at, set_data
from verl_sglang_fast.log import logger
from verl_sglang_fast.offload.packed import pack_on_device


class DdpBuffer(Protocol):
    param_data: Tensor | None


class DdpChunk(Protocol):
    """One virtual stage of a model, in Megatron's DDP."""

    buffers: Sequence[DdpBuffer]
    expert_parallel_buffers: Sequence[DdpBuffer]

    def parameters(self) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class ReloadingStore:
    """For parameters whose host copy we cannot read. They return to the GPU for the sync."""

    offloads: bool
    load: Callable[[], None]
    offload: Callable[[], None] | None = None
    """None if the caller offloads them again."""

    @contextmanager
    def readable(self) -> Iterator[None]:
        if self.offloads:
            self.load()
        yield
        if self.offloads and self.offload:
            self.offload()


class HostCopyStore:
    """Reads an offloaded model where it lies, in pinned host memory.

    In Megatron's DDP, the parameters that train are views of a few flat buffers.

    A buffer is freed only once `cpu_data` has its values, by verl's offload and by ours. So that copy is current
    whenever the buffer is empty, whatever wrote the parameters last: an optimizer or a checkpoint.
    """

    def __init__(self, chunks: Sequence[DdpChunk], offloads: Callable[[], bool], device: torch.device) -> None:
        self._offloads = offloads
        self._device = device
        buffers = [buffer for chunk in chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]
        self._flats = [buffer.param_data for buffer in buffers if buffer.param_data is not None]
        members: dict[torch.UntypedStorage, list[Tensor]] = {}
        self._members = [members.setdefault(flat.untyped_storage(), []) for flat in self._flats]
        self._frozen: list[Tensor] = []
        for chunk in chunks:
            for parameter in chunk.parameters():
                members.get(parameter.untyped_storage(), self._frozen).append(parameter)
        self._views: dict[int, tuple[int, list[Tensor], list[Tensor]]] = {}

    @property
    def offloads(self) -> bool:
        return self._offloads()

    def pack_frozen(self) -> None:
        """If they stay on the GPU. An engine reads in place only from a few allocations, and LoRA freezes all."""
        try:
            pack_on_device(self._frozen, self._device)
        except torch.OutOfMemoryError:
            logger.info("sglang_fast: there is no room to pack the frozen weights, so syncs take them in buckets")

    @contextmanager
    def readable(self) -> Iterator[None]:
        """Within the block, offloaded parameters are device tensors over the host copy. Nothing is copied back."""
        with ExitStack() as stack:
            for number, (flat, members) in enumerate(zip(self._flats, self._members, strict=True)):
                if members and members[0].untyped_storage().nbytes() == 0:
                    on_host, emptied = self._views_of(number, flat, members)
                    set_data(members, on_host)
                    stack.callback(set_data, members, emptied)
            # Frozen parameters are offloaded one by one, and need not be pinned.
            away = [parameter for parameter in self._frozen if parameter.device != self._device]
            stack.callback(set_data, away, [parameter.data for parameter in away])
            set_data(away, [parameter.data.to(self._device) for parameter in away])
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
