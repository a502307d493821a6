"""PyTorch's fused AdamW, for state that lies in pinned host memory. It passes through the device in chunks.

Chunks pass through the slots in and out at once. `memory.job` has their size and the number of slots.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from verl_sglang_fast.memory.job import ADAM_CHUNK, ADAM_SLOTS
from verl_sglang_fast.offload.pinned import PinnedMemory
from verl_sglang_fast.schedule.rounds import aligned
from verl_sglang_fast.transport.async_copies import AsyncCopies

_ALIGNMENT = 128
"""In elements. A tensor is cut only at multiples of it, since a kernel may round a vector's tail in another way."""
_AHEAD = 2
"""How many chunks are asked for before they are needed. The other slots are on their way out."""
_ITEMSIZE = torch.float32.itemsize


class Update(NamedTuple):
    """One step of the weights of a `Run`."""

    gradients: Sequence[Tensor | None]
    """A weight without one is left as it is."""
    numbers: Sequence[int]
    """For each weight, which of its steps this is, from 1."""
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class _Piece(NamedTuple):
    """The part of one weight that lies in one chunk."""

    weight: int
    in_weight: slice
    in_chunk: slice


class _Chunk(NamedTuple):
    start: int
    length: int
    pieces: list[_Piece]


class Run:
    """Contiguous weights of one dtype, which share their settings and the place of their state.

    Each has two moments and, unless it is in fp32 itself, a master in fp32. On the host, each of these kinds fills
    one plane, so that a chunk of many weights takes one copy for each kind.
    """

    def __init__(self, weights: Sequence[Tensor], on_host: bool, device: torch.device) -> None:
        self.weights = weights
        self.on_host = on_host
        self.kinds = 2 if weights[0].dtype == torch.float32 else 3
        self.state: list[list[Tensor]] = []
        """For each weight, once it is made: the mean, the variance and any master."""
        self._device = device
        *self._starts, self._length = accumulate((aligned(each.numel(), _ALIGNMENT) for each in weights), initial=0)
        self.chunks = _cut([weight.numel() for weight in weights], self._starts, self._length)
        self._memory: PinnedMemory | None = None

    def reserve(self) -> None:
        """Start to pin its host memory."""
        if self.on_host and self._length and self._memory is None:
            self._memory = PinnedMemory(self.kinds * self._length * _ITEMSIZE, self._device)

    def make_state(self) -> None:
        """As before the first step, from the weights as they are now."""
        self.reserve()
        self.state = [[self._zeros(kind, number) for kind in range(self.kinds)] for number in range(len(self.weights))]
        self.take_weights()

    def take_weights(self) -> None:
        """Set the masters to the weights."""
        for number, (_, _, *masters) in enumerate(self.state):
            for master in masters:
                master.copy_(self.weights[number].detach())

    def places(self, chunk: _Chunk, slot: Tensor) -> list[tuple[int, int, int]]:
        """For each kind: its address in the slot, its address on the host, and its bytes."""
        assert self._memory is not None
        planes = self._memory.tensor(torch.float32).view(self.kinds, self._length)
        nbytes = chunk.length * _ITEMSIZE
        return [(slot[kind].data_ptr(), planes[kind, chunk.start].data_ptr(), nbytes) for kind in range(self.kinds)]

    def _zeros(self, kind: int, number: int) -> Tensor:
        weight = self.weights[number]
        if self._memory is None or not weight.numel():
            return torch.zeros(weight.shape, dtype=torch.float32, device="cpu" if self.on_host else self._device)
        offset = (kind * self._length + self._starts[number]) * _ITEMSIZE
        return self._memory.tensor(torch.float32, offset, weight.numel()).view(weight.shape)  # new pages are zero


@dataclass(frozen=True)
class _Work:
    run: Run
    update: Update
    chunk: _Chunk


class Step:
    """Making it takes all the memory that it needs, and changes nothing. Only `apply` does."""

    def __init__(self, updates: Sequence[tuple[Run, Update]], device: torch.device) -> None:
        work = [_Work(run, update, chunk) for run, update in updates for chunk in run.chunks]
        self._resident = [each for each in work if not each.run.on_host]
        self._streamed = [each for each in work if each.run.on_host]
        longest = max((each.chunk.length for each in work), default=0)
        slots = min(ADAM_SLOTS, len(self._streamed))
        self._slots = torch.empty(slots, 3, longest, dtype=torch.float32, device=device)
        self._gradients = torch.empty(longest, dtype=torch.float32, device=device)
        numbers = {number for _, update in updates for number in update.numbers}
        self._numbers = {number: torch.full((), number, dtype=torch.float32, device=device) for number in numbers}

    @torch.no_grad()
    def apply(self, inward: AsyncCopies, outward: AsyncCopies) -> None:
        """When it returns, the host has the new state."""
        try:
            for work in self._resident:
                state = work.run.state
                self._adam(work, [[t.view(-1)[p.in_weight] for t in state[p.weight]] for p in work.chunk.pieces])
            self._stream(inward, outward)
        finally:  # also after an error, since the slots are freed next
            inward.synchronize()
            outward.synchronize()

    def _stream(self, inward: AsyncCopies, outward: AsyncCopies) -> None:
        """Each copy waits for the current stream's work so far, so all ordering goes through that stream."""
        arrivals: list[torch.cuda.Event | None] = []
        departures: list[torch.cuda.Event | None] = []
        for number, work in enumerate(self._streamed):
            for coming in range(len(arrivals), min(number + _AHEAD, len(self._streamed))):
                if coming >= ADAM_SLOTS:
                    outward.wait_for(departures[coming - ADAM_SLOTS])
                arrivals.append(inward.copy(self._places(coming)))
            inward.wait_for(arrivals[number])
            slot = self._slots[number % ADAM_SLOTS, : work.run.kinds]
            self._adam(work, [slot[:, piece.in_chunk].unbind() for piece in work.chunk.pieces])
            departures.append(outward.copy((host, here, nbytes) for here, host, nbytes in self._places(number)))

    def _places(self, number: int) -> list[tuple[int, int, int]]:
        work = self._streamed[number]
        return work.run.places(work.chunk, self._slots[number % ADAM_SLOTS])

    def _adam(self, work: _Work, states: Sequence[Sequence[Tensor]]) -> None:
        """`states` has the state of each piece, on the device."""
        update = work.update
        rows = list(self._operands(work, states))
        if not rows:
            return
        weights, given, gradients, means, variances, masters, numbers = map(list, zip(*rows, strict=True))
        torch._foreach_copy_(gradients, given)
        torch._fused_adamw_(
            masters,
            gradients,
            means,
            variances,
            [],
            numbers,
            lr=update.lr,
            beta1=update.betas[0],
            beta2=update.betas[1],
            weight_decay=update.weight_decay,
            eps=update.eps,
            amsgrad=False,
            maximize=False,
        )
        if work.run.kinds == 3:
            torch._foreach_copy_(weights, masters)

    def _operands(self, work: _Work, states: Sequence[Sequence[Tensor]]) -> Iterator[tuple[Tensor, ...]]:
        for piece, (mean, variance, *masters) in zip(work.chunk.pieces, states, strict=True):
            gradient = work.update.gradients[piece.weight]
            if gradient is not None:
                weight = work.run.weights[piece.weight].detach().view(-1)[piece.in_weight]
                given = gradient.view(-1)[piece.in_weight]
                number = self._numbers[work.update.numbers[piece.weight]]
                yield weight, given, self._gradients[piece.in_chunk], mean, variance, (*masters, weight)[0], number


def _cut(sizes: list[int], starts: list[int], length: int) -> list[_Chunk]:
    chunks = [_Chunk(start, min(ADAM_CHUNK, length - start), []) for start in range(0, length, ADAM_CHUNK)]
    for weight, (size, start) in enumerate(zip(sizes, starts, strict=True)):
        done = 0
        while done < size:
            number, at = divmod(start + done, ADAM_CHUNK)
            count = min(size - done, ADAM_CHUNK - at)
            chunks[number].pieces.append(_Piece(weight, slice(done, done + count), slice(at, at + count)))
            done += count
    return chunks
