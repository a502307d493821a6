"""Where one model's parameters, gradients and optimizer state are, and when they leave and return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from weakref import WeakSet

import torch
from torch import Tensor

from verl_sglang_fast.memory.job import GRADIENTS, OPTIMIZER, PARAMETERS
from verl_sglang_fast.offload.allocation import allocate
from verl_sglang_fast.offload.mirror import Offloadable
from verl_sglang_fast.offload.tripwire import Tripwire
from verl_sglang_fast.transport.device import release_cached_memory, synchronize_all_streams


class Use(Enum):
    """What a model is fetched for. That says what will surely be written, and so must be copied back."""

    SCORING = auto()
    """A forward pass."""
    READING = auto()
    """An export, or saving a checkpoint."""
    TRAINING = auto()
    ANY = auto()


def _nothing(*_: object) -> None:
    pass


@dataclass
class OptimizerState:
    parts: Sequence[Offloadable]
    reserve: Callable[[bool], None] = _nothing
    """Start to pin the memory for the state that its first step will make. It is told whether `parts` will leave."""
    free_workspaces: Callable[[], None] = _nothing


@dataclass
class ModelTensors:
    trained: Sequence[Offloadable]
    frozen: Offloadable
    parameters: Sequence[Tensor] = ()
    """The model's own, which lie in `trained` and `frozen`."""
    gradients: Sequence[Tensor] = ()
    """Whole buffers. They are freed, and never copied."""
    optimizer: OptimizerState | None = None
    """None if there is none, or if it is not ours to offload."""
    free_workspaces: Callable[[], None] = _nothing


@dataclass(frozen=True)
class Overlaps:
    lingers: bool = False
    """After scoring, the parameters stay for training."""
    next_to_score: ModelStore | None = None
    """Its parameters are fetched behind this model's scoring."""
    leaves_late: bool = False
    """The optimizer's state leaves behind whatever follows its training."""


class ModelStore:
    """The trainer says when a part is needed and when it may go. `keep` and `set_overlaps` make exceptions to that."""

    waits_for_syncs = False
    """After the last training before a sync to engines apart, the parameters stay until `after_sync`.

    To find a delta from the host, both they and their last copy would have to cross to the device.
    """

    def __init__(self, tensors: ModelTensors, device: torch.device) -> None:
        self._tensors = tensors
        self._parameters = [*tensors.trained, tensors.frozen]
        self._optimizer = tensors.optimizer or OptimizerState([])
        self._device = device
        self._gradients = [(buffer, buffer.untyped_storage().nbytes()) for buffer in tensors.gradients]
        self._use: Use | None = None
        """That of the pass in progress."""
        self._overdue = False
        self._trainings = self._trainings_per_sync = 0
        """A job may train several times between two syncs. It is taken to do as it did last."""
        self._kept: set[str] = set()
        self._overlaps = Overlaps()
        self._is_leaving = False
        self._optimizer_has_left = False
        """verl offloads an optimizer as soon as it is built, if it ever will."""
        self._tripwire = Tripwire(tensors.parameters, self.notice_writes)

    @property
    def is_leaving(self) -> bool:
        """Its optimizer's state is on its way to the host."""
        return self._is_leaving

    def keeps(self, kind: str) -> bool:
        return kind in self._kept

    def set_overlaps(self, overlaps: Overlaps) -> None:
        self._overlaps = overlaps

    @property
    def kinds(self) -> set[str]:
        """Those that this store offloads."""
        present = {PARAMETERS: True, GRADIENTS: self._gradients, OPTIMIZER: self._tensors.optimizer}
        return {kind for kind, there in present.items() if there}

    def device_bytes(self, kind: str) -> int:
        if kind == GRADIENTS:
            return sum(buffer.untyped_storage().nbytes() for buffer, _ in self._gradients)
        return sum(part.device_bytes for part in self._parts(kind))

    def fetch_model(self, use: Use, gradients: bool, frozen: bool = True) -> None:
        make_room_for(self)
        parts = self._parameters if frozen else self._tensors.trained
        if self._may_be_away(PARAMETERS, use):
            _fetch(parts, will_change=self._tensors.trained if use is Use.TRAINING else ())
        for buffer, nbytes in self._gradients if gradients else ():
            if not buffer.untyped_storage().nbytes():
                allocate(buffer.untyped_storage(), nbytes)
                buffer.zero_()
        self._use = use
        self._overdue = False
        _waiting.discard(self)
        if use is Use.SCORING and self._overlaps.next_to_score:
            self._overlaps.next_to_score.prefetch()

    def prefetch(self) -> None:
        if not self.device_bytes(PARAMETERS):
            self._overdue = True
            for part in self._parameters:
                part.start_fetch()
            self._tripwire.set()  # a write before they have arrived would be overwritten

    def notice_writes(self) -> None:
        """After a `prefetch`, have later work on the device wait for the parameters, so that it may write them."""
        self._tripwire.lift()
        for part in self._parameters:
            part.notice_writes()

    def offload_model(self) -> None:
        use = self._use
        self._use = None
        _waiting.discard(self)
        if use is Use.SCORING and self._overlaps.next_to_score:
            self._overlaps.next_to_score.notice_writes()
        self._overdue = use is Use.SCORING and self._overlaps.lingers
        if self._overdue:
            return
        leaving = [GRADIENTS, PARAMETERS]
        if use is Use.TRAINING:
            self._trainings += 1
            if self.waits_for_syncs and self._trainings == self._trainings_per_sync:
                leaving.remove(PARAMETERS)
                self._overdue = True
                _waiting.add(self)
        self._offload([kind for kind in leaving if kind not in self._kept])

    def after_sync(self) -> None:
        """Of one to engines apart."""
        self._trainings_per_sync = self._trainings
        self._trainings = 0
        self.offload_overdue()

    def fetch_optimizer(self, use: Use) -> None:
        """For training it arrives behind the forward and backward passes, so call `finish` before the step."""
        self._is_leaving = False
        for part in self._optimizer.parts:
            if self._may_be_away(OPTIMIZER, use):
                part.start_fetch()
            if use is Use.TRAINING:
                part.mark_changed()
        if use is not Use.TRAINING:
            self.finish()

    def offload_optimizer(self) -> None:
        if OPTIMIZER in self._kept:
            return
        self._optimizer.free_workspaces()
        synchronize_all_streams(self._device)
        if self._overlaps.leaves_late:
            release_cached_memory(self._device)  # first, since freeing memory would wait for the copies
        for part in self._optimizer.parts:
            part.start_offload()
        self._is_leaving = self._optimizer_has_left = True
        if self._overlaps.leaves_late:
            for part in self._optimizer.parts:
                part.notice_writes()
        else:
            self.finish()

    def finish(self) -> None:
        """Wait for the optimizer's state to arrive, or to leave."""
        for part in self._optimizer.parts:
            part.finish()
        if self._is_leaving:
            self._is_leaving = False
            release_cached_memory(self._device)

    def offload_overdue(self) -> None:
        """Parameters may have stayed, or come early, for a pass or a sync that did not happen."""
        if self._overdue:
            self.offload_model()

    def keep(self, kinds: Iterable[str]) -> None:
        """From now on these stay on the device. Gradients come at the next training."""
        for kind in kinds:
            self._kept.add(kind)
            _fetch(self._parts(kind), will_change=self._parts(kind))
            for part in self._parts(kind):
                part.release_host()

    def stop_keeping(self, kind: str) -> None:
        """Between steps."""
        self._kept.discard(kind)
        self._offload([kind])

    def reserve_host(self) -> None:
        self._optimizer.reserve(self._optimizer_has_left and OPTIMIZER not in self._kept)

    def _may_be_away(self, kind: str, use: Use) -> bool:
        """A fetch takes milliseconds even if it finds nothing to do."""
        return kind not in self._kept or use is Use.ANY

    def _parts(self, kind: str) -> Sequence[Offloadable]:
        return {PARAMETERS: self._parameters, GRADIENTS: [], OPTIMIZER: self._optimizer.parts}[kind]

    def _offload(self, kinds: list[str]) -> None:
        if not any(map(self.device_bytes, kinds)):
            return
        synchronize_all_streams(self._device)
        for kind in kinds:
            for part in self._parts(kind):
                part.start_offload()
        if GRADIENTS in kinds and self.device_bytes(GRADIENTS):
            release_cached_memory(self._device)  # training's activations go behind the copies
        for buffer, _ in self._gradients if GRADIENTS in kinds else ():
            buffer.untyped_storage().resize_(0)
        self._tensors.free_workspaces()
        for kind in kinds:
            for part in self._parts(kind):
                part.finish()
        release_cached_memory(self._device)


_waiting: WeakSet[ModelStore] = WeakSet()
"""Those of this process whose parameters have stayed for a sync."""


def make_room_for(store: ModelStore | None) -> None:
    """Before a model is fetched, since no budget counts another's parameters then. None is for one that is not ours."""
    for other in list(_waiting):
        if other is not store:
            other.offload_overdue()


def _fetch(parts: Sequence[Offloadable], will_change: Sequence[Offloadable] = ()) -> None:
    for part in parts:
        part.start_fetch()
    for part in will_change:
        part.mark_changed()
    for part in parts:
        part.finish()
