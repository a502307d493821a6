"""Which ranks get which strips. A delta takes the same ways as a whole sync, and forwarding passes it on unread."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.delta_format import STRIP_BYTES
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import SOURCE_OFFSET, block_table, load_table
from verl_sglang_fast.schedule.planner import PostOp
from verl_sglang_fast.sender.deltas.strips import Integers, bounds_of, multipliers, received_strips, sent_strips
from verl_sglang_fast.sender.direct.collectives import tell_each
from verl_sglang_fast.sender.direct.copy_schedule import CopySchedule
from verl_sglang_fast.transport.exchange_group import ExchangeGroup, Splits
from verl_sglang_fast.transport.rank_group import RankGroup


class _Share(msgspec.Struct, array_like=True):
    """What one rollout rank takes from the trainer. Its peers have the same tensors, so its rows serve them too."""

    strips: int
    rows: bytes
    is_checked: bytes
    post_ops: list[PostOp]


class Outbox(NamedTuple):
    data: Tensor
    splits: Splits


class Routes:
    """Making one and `carry` are collectives."""

    def __init__(self, group: RankGroup, peers: ExchangeGroup, schedule: CopySchedule) -> None:
        self._peers = peers
        rounds = [step for stage in schedule.stages for step in stage.exchanged]
        is_checked = np.array([not stage.altered for stage in schedule.stages for _ in stage.exchanged], dtype=bool)
        self.sent = sent_strips(rounds)
        told = tell_each(group, {rank: each.tobytes() for rank, each in self.sent.told.items()}, bytes)
        own = received_strips(
            rounds, {rank: np.frombuffer(data, np.int64).reshape(-1, 2) for rank, data in told.items()}
        )

        share = _Share(int(own.bounds[-1]), own.rows.tobytes(), is_checked[own.rounds].tobytes(), schedule.post_ops)
        shares = {group.rank: share, **tell_each(group, dict.fromkeys(schedule.forwards_to, share), _Share)}
        self._sharers = np.array(sorted(shares), dtype=np.int64)
        self._own = sorted(shares).index(group.rank)
        self._forwards_to = np.array(schedule.forwards_to, dtype=np.int64)
        self._senders = own.senders
        in_order = [shares[rank] for rank in sorted(shares)]
        firsts = bounds_of([each.strips for each in in_order])
        self.strips = int(firsts[-1])
        """That this rank receives."""
        self.cuts = np.concatenate([firsts, firsts[self._own] + own.bounds])
        """The strips between the shares, and then those between the senders of this rank's own."""

        tables = [load_table(each.rows) for each in in_order]
        for table, first in zip(tables, firsts, strict=False):
            table[:, SOURCE_OFFSET] += first * STRIP_BYTES
        self.rows = np.concatenate(tables)
        self.multipliers, self.times_counted = multipliers(self.rows)
        self.multipliers *= np.frombuffer(b"".join(each.is_checked for each in in_order), dtype=bool)
        self.post_ops = [post_op for each in in_order for post_op in each.post_ops]

    def fan_out(self, data: Tensor, bounds: Integers) -> Outbox:
        """Of the sender's headers or records. `bounds` are the offsets in `data` of the strips `sent.bounds`."""
        sizes = np.diff(bounds)[self.sent.portions]
        in_outbox = bounds_of(sizes)
        outbox = data.new_empty(int(in_outbox[-1]))
        used = sizes > 0
        table = block_table(bounds[self.sent.portions][used], in_outbox[:-1][used], sizes[used])
        Copier(table, data.device).run(*(PointerTable.of([each], data.device) for each in (data, outbox)))
        ranks, firsts = np.unique(self.sent.ranks, return_index=True)
        return Outbox(outbox, Splits(ranks, np.add.reduceat(sizes, firsts)))

    def carry(self, outbox: Outbox, incoming: Tensor, cuts: Integers) -> None:
        """`cuts` are the offsets in `incoming` of the strips `self.cuts`."""
        shares, senders = np.split(cuts, [len(self._sharers) + 1])
        from_trainer = Splits(self._senders, np.diff(senders), senders[:-1])
        with self._peers.carrying(*outbox, incoming, from_trainer, beside_passes=True):
            pass
        sizes = np.diff(shares)
        own = np.full(len(self._forwards_to), self._own)
        others = np.delete(np.arange(len(self._sharers)), self._own)
        passed_on = Splits(self._forwards_to, sizes[own], shares[own])
        from_peers = Splits(self._sharers[others], sizes[others], shares[others])
        with self._peers.carrying(incoming, passed_on, incoming, from_peers, beside_passes=True):
            pass


def offsets_at(bounds: Tensor, strips: Integers) -> Integers:
    """Of a device's `record_bounds`, the few that the host needs."""
    return bounds[torch.from_numpy(strips).to(bounds.device)].cpu().numpy()
