"""Take over the moves of verl's Megatron trainers. verl still says when a model is needed, and a store moves it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from verl.utils.device import get_device_id, get_torch_device

from verl_sglang_fast.integrations.seam import Function, Seam
from verl_sglang_fast.integrations.verl.v09 import seams
from verl_sglang_fast.layout.trace import Weights
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory.job import OPTIMIZER, TrainerPart
from verl_sglang_fast.offload.meter import Meter
from verl_sglang_fast.offload.store import ModelStore, Use

_USES = {"eval": Use.SCORING, "train": Use.TRAINING}
"""By the trainer's `mode`."""


class _Moves:
    """What stands in for verl's four functions, for one trainer."""

    def __init__(self, trainer: Any, store: ModelStore) -> None:
        self.store = store
        self._trainer = trainer
        self._only_reads = self._fetched_frozen = False

    def load_model(self, load_grad: bool = True, load_frozen_params: bool = True) -> None:
        self._fetched_frozen = load_frozen_params
        self.store.fetch_model(self._use(), load_grad, load_frozen_params)

    def offload_model(self) -> None:
        self.store.offload_model()

    def load_optimizer(self) -> None:
        self.store.fetch_optimizer(self._use())

    def offload_optimizer(self) -> None:
        self.store.offload_optimizer()

    def export(self, verls_export: Function, *args: Any, **kwargs: Any) -> tuple[Weights, Any]:
        """verl fetches the parameters in this call and reads them later. In between, `auto` may send them away."""
        with self.reading():
            weights, peft_config = verls_export(*args, **kwargs)
        fetched_frozen = self._fetched_frozen

        def read() -> Iterator[tuple[str, torch.Tensor]]:
            self.store.fetch_model(Use.READING, gradients=False, frozen=fetched_frozen)
            yield from weights

        return read(), peft_config

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._only_reads = True
        try:
            yield
        finally:
            self._only_reads = False

    @contextmanager
    def after_transfers(self) -> Iterator[None]:
        with meter().waiting():
            self.store.finish()
        yield

    @contextmanager
    def saving(self) -> Iterator[None]:
        """An asynchronous save goes on reading host tensors, which the next offload would overwrite."""
        with self.after_transfers(), self.reading():
            lend = self._trainer.checkpoint_config.async_save and not self.store.device_bytes(OPTIMIZER)
            if lend:
                self.load_optimizer()  # Megatron makes its own copy of what is on the GPU
            yield
            if lend:
                self.offload_optimizer()

    def _use(self) -> Use:
        return Use.READING if self._only_reads else _USES.get(self._trainer.mode, Use.ANY)


_moves: dict[int, _Moves] = {}
"""By the id of the list of chunks, or of the optimizer, that verl passes to its functions."""


@functools.cache
def meter() -> Meter:
    return Meter(torch.device(get_device_id()), get_torch_device())


def initialize_with_store(trainer: Any, initialize: Callable[[], None], mode: str) -> None:
    """Under `auto`, all that we can move leaves the GPU until the budget has decided."""
    from verl_sglang_fast.integrations.megatron.offload import (
        tensors_of,
        why_model_cannot_move,
        why_optimizer_cannot_move,
    )

    parameters_leave, optimizer_leaves = trainer._is_offload_param, trainer._is_offload_optimizer
    trainer._is_offload_param = trainer._is_offload_optimizer = False  # or verl would pin copies of its own
    initialize()
    auto, optimizer = mode == "auto", trainer.optimizer
    reason = why_model_cannot_move(trainer.module, trains=optimizer is not None)
    if reason:
        _say_verl_moves("a Megatron model", reason, auto or parameters_leave or optimizer_leaves)
    else:
        reason = optimizer and why_optimizer_cannot_move(optimizer)
        if reason:
            _say_verl_moves("an optimizer", reason, auto or optimizer_leaves)
            optimizer = None
        device = torch.device(get_device_id())
        _take_over(trainer, optimizer, ModelStore(tensors_of(trainer.module, optimizer, device), device))
        parameters_leave |= auto
        optimizer_leaves |= auto and optimizer is not None
    trainer._is_offload_param, trainer._is_offload_optimizer = parameters_leave, optimizer_leaves
    trainer.to("cpu", model=parameters_leave, optimizer=optimizer_leaves, grad=parameters_leave)


def store_of(trainer: Any) -> ModelStore | None:
    moves = _moves.get(id(trainer.module))
    return moves.store if moves else None


def stores_of(trainers: Mapping[str, Any]) -> dict[str, ModelStore]:
    stores = {role: store_of(trainer) for role, trainer in trainers.items()}
    return {role: store for role, store in stores.items() if store}


def movable_parts(trainers: Mapping[str, Any]) -> frozenset[TrainerPart]:
    return frozenset(TrainerPart(role, kind) for role, store in stores_of(trainers).items() for kind in store.kinds)


def measure_moves(trainer: Any, role: str) -> None:
    """For a trainer of any kind, whoever moves it."""

    @contextmanager
    def measured() -> Iterator[None]:
        with meter().waiting():
            meter().note_peak(role)
            yield

    trainer.to = measured()(trainer.to)


def _say_verl_moves(what: str, reason: str, matters: bool) -> None:
    if matters:
        logger.warning("sglang_fast: verl moves %s itself, as its offload flags say, because %s", what, reason)


def _take_over(trainer: Any, optimizer: Any, store: ModelStore) -> None:
    _divert_verls_functions()
    moves = _moves[id(trainer.module)] = _Moves(trainer, store)
    trainer.get_per_tensor_param = functools.partial(moves.export, trainer.get_per_tensor_param)
    trainer.save_checkpoint = moves.saving()(trainer.save_checkpoint)
    trainer.load_checkpoint = moves.after_transfers()(trainer.load_checkpoint)
    if optimizer is not None:
        _moves[id(optimizer)] = moves
        optimizer.step = moves.after_transfers()(optimizer.step)


@functools.cache
def _divert_verls_functions() -> None:
    _divert(seams.RELOAD_PARAMETERS, _Moves.load_model)
    _divert(seams.OFFLOAD_PARAMETERS, _Moves.offload_model)
    _divert(seams.RELOAD_OPTIMIZER, _Moves.load_optimizer)
    _divert(seams.OFFLOAD_OPTIMIZER, _Moves.offload_optimizer)


def _divert(seam: Seam, ours: Function) -> None:
    verls = seam.get()

    def move(owner: object, *args: Any, **kwargs: Any) -> None:
        if id(owner) in _moves:
            ours(_moves[id(owner)], *args, **kwargs)
        else:
            verls(owner, *args, **kwargs)

    seam.set(move)
