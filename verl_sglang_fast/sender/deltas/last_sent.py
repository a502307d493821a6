"""A trainer rank's copy, on the host, of all that it last sent, in the form and the order in which that travelled."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from verl_sglang_fast.kernels.delta_format import record_bounds
from verl_sglang_fast.kernels.delta_packer import measure, pack
from verl_sglang_fast.offload.pinned import PinnedMemory
from verl_sglang_fast.sender.deltas.strips import Integers, bounds_of
from verl_sglang_fast.sender.direct.copy_schedule import CopySchedule
from verl_sglang_fast.sender.direct.rounds import Rounds
from verl_sglang_fast.transport.async_copies import AsyncCopies

_BUFFERS = 3
"""One is arriving, one is compared and one is leaving. With two, both copies would wait for each comparison."""


class Found(NamedTuple):
    """If the records did not fit, the figures are those of the rounds until then."""

    fits: bool
    changed_words: int
    words: int


class _Fetched(NamedTuple):
    number: int
    new: Tensor
    old: Tensor
    altered: bool


def fetched_bytes(schedule: CopySchedule) -> list[int]:
    return [step.fetched for stage in schedule.stages for step in stage.exchanged]


class LastSent:
    """Each pass replaces the copy by the trainer's present values. The schedule must be `ready_to_fetch`."""

    def __init__(self, schedule: CopySchedule, strips: list[Integers], device: torch.device) -> None:
        """`strips` are by round."""
        self._schedule = schedule
        self._device = device
        self._offsets = bounds_of(fetched_bytes(schedule)).tolist()
        self._firsts = bounds_of([len(each) for each in strips]).tolist()
        self._strips = [torch.from_numpy(each).to(device) for each in strips]
        self._memory = PinnedMemory(self._offsets[-1], device) if self._offsets[-1] else None
        self._to_device = AsyncCopies(device)
        self._to_host = AsyncCopies(device)

    def renew(self) -> None:
        for _ in self._pass(with_old=False):
            pass

    def find_delta(self, headers: Tensor, records: Tensor) -> Found:
        """It stops at the first round whose records do not fit, and the copy is then of no use."""
        used = changed = words = 0
        with closing(self._pass(with_old=True)) as rounds:
            for number, new, old, altered in rounds:
                strips = self._strips[number]
                own = headers[self._firsts[number] : self._firsts[number + 1]]
                changed += int(measure(new, old, strips, own, altered))
                words += len(new) // 2
                bounds = record_bounds(own) + used
                used = int(bounds[-1])
                if used > len(records):
                    return Found(False, changed, words)
                pack(new, old, strips, own, bounds[:-1], records)
        return Found(True, changed, words)

    def _pass(self, with_old: bool) -> Generator[_Fetched, None, None]:
        first = 0
        for stage in self._schedule.stages:
            if any(step.fetched for step in stage.exchanged):
                yield from self._pass_over(stage, first, with_old)
            first += len(stage.exchanged)

    def _pass_over(self, stage: Rounds, first: int, with_old: bool) -> Generator[_Fetched, None, None]:
        """The buffers take turns. A round's old bytes arrive in one, and its new bytes leave from the same."""
        assert self._memory is not None
        host = self._memory.tensor(torch.uint8).data_ptr()
        sizes = [step.fetched for step in stage.exchanged]
        with stage.fetching(self._schedule.sources, [max(sizes)] * _BUFFERS) as (fetches, inbox, buffers):

            def bring(turn: int) -> torch.cuda.Event | None:
                if not with_old or turn == len(sizes) or not sizes[turn]:
                    return None
                source = host + self._offsets[first + turn]
                return self._to_device.copy([(buffers[turn % _BUFFERS].data_ptr(), source, sizes[turn])])

            try:
                arriving = bring(0)
                leaving: dict[int, torch.cuda.Event | None] = {}
                for turn, nbytes in enumerate(sizes):
                    self._to_host.wait_for(leaving.pop(turn + 1 - _BUFFERS, None))  # which frees the next turn's buffer
                    arrived = arriving
                    arriving = bring(turn + 1)
                    new = inbox[:nbytes].zero_()  # the padding between regions must never change, nor count
                    next(fetches)
                    if not nbytes:
                        continue
                    old = buffers[turn % _BUFFERS][:nbytes]
                    self._to_device.wait_for(arrived)
                    yield _Fetched(first + turn, new, old, stage.altered)
                    target = host + self._offsets[first + turn]
                    leaving[turn] = self._to_host.copy([(target, old.copy_(new).data_ptr(), nbytes)])
            finally:  # the buffers are about to be freed
                self._to_device.synchronize()
                self._to_host.synchronize()
