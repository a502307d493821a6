"""The rounds in which rollout ranks pass on to each other what they took from the trainer."""

from __future__ import annotations

import torch

from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.sender.direct.collectives import exchange_rounds
from verl_sglang_fast.sender.direct.exchange import scratch
from verl_sglang_fast.transport.device import synchronize
from verl_sglang_fast.transport.exchange_group import ExchangeGroup
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Pack, Scatter
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.ring import Ring

_PACKED, _ARRIVED = range(2)
"""The ring's slots."""


class Forwarding:
    """Making one and running it are collectives. The bytes are in the engine, so it runs each round's `fetch`."""

    def __init__(self, group: RankGroup, pulls: dict[int, list[Copy]], round_bytes: int, device: torch.device) -> None:
        self.rounds = exchange_rounds(group, pulls, round_bytes, whole_tensors=False)
        self.slot_bytes = max((max(step.fetched, step.received.total) for step in self.rounds), default=0)
        self.outbox_bytes = max((step.sent.total for step in self.rounds), default=0)
        self._fan_outs = [Copier(step.fan_out, device) for step in self.rounds]
        self._device = device

    def run(self, peers: ExchangeGroup, link: Link, ring: Ring, first: int) -> None:
        """After all that comes from the trainer. The engine knows the scatters by numbers from `first` on."""
        if not self.rounds:
            return
        with scratch([self.outbox_bytes], self._device) as (outgoing,):
            inbox, outbox = (PointerTable.of([buffer], self._device) for buffer in (ring.slots[_PACKED], outgoing))
            packed = scattered = link.post(Pack(_PACKED, 0))
            for number, (step, fan_out) in enumerate(zip(self.rounds, self._fan_outs, strict=True)):
                link.wait(packed)
                fan_out.run(inbox, outbox)
                synchronize(self._device)
                if number + 1 < len(self.rounds):
                    packed = link.post(Pack(_PACKED, number + 1))
                link.wait(scattered)
                with peers.carrying(outgoing, step.sent, ring.slots[_ARRIVED], step.received):
                    pass
                synchronize(self._device)
                scattered = link.post(Scatter(_ARRIVED, first + number))
