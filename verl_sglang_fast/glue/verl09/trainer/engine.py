"""What our subclass of each of verl's trainers has, whatever its back end. verl's name for a trainer is "engine"."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from verl.utils.device import get_device_id, get_device_name, get_torch_device
from verl.workers.engine.base import BaseEngine

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.glue.verl09.trainer.agreement import FirstStep
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.memory.job import TrainerPart
from verl_sglang_fast.offload.meter import Meter
from verl_sglang_fast.offload.store import ModelStore, make_room_for
from verl_sglang_fast.sender.trainer import Trainer

if TYPE_CHECKING:
    from tensordict import TensorDict


@functools.cache
def meter() -> Meter:
    """One for all the models of this process."""
    return Meter(torch.device(get_device_id()), get_torch_device())


class FastEngine(BaseEngine):
    offload_mode: str
    """`registry` makes a class for each."""
    store: ModelStore | None = None
    """None if verl offloads this model."""
    metered_as: str | None = None
    """Its role, from when an engine shares its GPU."""
    first_step: FirstStep | None = None
    """Only the actor has one."""
    sends_adapter_apart = False
    """Then verl asks at each sync for base weights, which our checkpoint engine reads only for new engines."""

    def for_syncs(self) -> Trainer | NotDirect:
        """How the sender sees it, or why it cannot be traced."""
        return NotDirect(f"direct needs Megatron or FSDP2, and this is a {type(self).__name__}")

    def export(self) -> Weights:
        weights: Weights = self.get_per_tensor_param(base_sync_done=True)[0]
        return weights

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        if is_accelerator(device):
            make_room_for(self.store)
        if self.metered_as is None:
            self._transfer(device, model, optimizer, grad)
            return
        with meter().waiting():
            meter().note_peak(self.metered_as)
            self._transfer(device, model, optimizer, grad)

    def forward_backward_batch(
        self, data: TensorDict, loss_function: Callable[..., object], forward_only: bool = False
    ) -> object:
        if forward_only or self.first_step is None or not self.first_step.begin():
            return super().forward_backward_batch(data, loss_function, forward_only=forward_only)
        result = super().forward_backward_batch(data, self.first_step.comparing(loss_function), forward_only=False)
        self.first_step.judge()
        return result

    def _transfer(self, device: str, model: bool, optimizer: bool, grad: bool) -> None:
        super().to(device, model=model, optimizer=optimizer, grad=grad)


def is_accelerator(device: str) -> bool:
    return bool(device == get_device_name())


def trainer_of(engine: object) -> Trainer | NotDirect:
    if isinstance(engine, FastEngine):
        return engine.for_syncs()
    return NotDirect(f"{type(engine).__name__} was not in verl's EngineRegistry when the worker started")


def stores_of(engines: Mapping[str, object]) -> dict[str, ModelStore]:
    """By role, for the models that we offload."""
    stores = {}
    for role, engine in engines.items():
        if isinstance(engine, FastEngine) and engine.store is not None:
            stores[role] = engine.store
    return stores


def offloadable_parts(engines: Mapping[str, object]) -> frozenset[TrainerPart]:
    return frozenset(TrainerPart(role, kind) for role, store in stores_of(engines).items() for kind in store.kinds)
