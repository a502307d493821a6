"""One rank with nothing but our exchange. On a GPU, NCCL's own log says what it allocates and whom it connects."""

import os
import re
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from verl_sglang_fast.transport import communicator, exchange_group, through_hosts
from verl_sglang_fast.transport.exchange_group import ExchangeGroup, Splits, Traffic
from verl_sglang_fast.transport.rank_group import RankGroup


class ExchangeRank:
    def __init__(self, device, rank, size, folder):
        self.log, self.rank, self.size = Path(folder, f"nccl{rank}.log"), rank, size
        self.device = torch.device("cuda:0" if device == "cuda" else "cpu")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,ALLOC,ENV,NET,P2P", NCCL_DEBUG_FILE=str(self.log))
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        self.peers, self.used = None, set()
        kind = communicator.NcclCommunicator if device == "cuda" else communicator.GlooCommunicator
        start = kind.start

        def noting(one, outgoing, sends, incoming, receives):
            self.used |= {(id(one), peer) for peer, _, _ in (*sends, *receives)}
            start(one, outgoing, sends, incoming, receives)

        kind.start = noting

    def connect(self, matrix, hosts, room=1 << 40, timeout_s=60):
        """`matrix[a][b]` is what rank a sends to rank b. Gives the speeds."""
        if self.peers is not None:
            self.peers.close()
        self.peers, self.used = ExchangeGroup(RankGroup(timeout_s), self.device, room), set()
        self.earlier = self.log.stat().st_size if self.log.exists() else 0
        with mock.patch.object(exchange_group, "nvlink_domain", lambda device: hosts[self.rank]):
            self.peers.connect(self._traffic(matrix), 1 << 20)
        return self.peers.speeds

    def connect_hosts(self, slow_gb_per_s=1e9, most_slower=1e9):
        """Gives the kinds of link that go through the hosts. Their pieces are small, so that there are several."""
        limits = {"_SLOW_GB_PER_S": {self.device.type: slow_gb_per_s}, "_MOST_SLOWER": most_slower}
        pieces = {"_BYTES_AT_ONCE": 280_000, "_LEAST_PIECE": 1}
        with mock.patch.multiple(exchange_group, **limits), mock.patch.multiple(through_hosts, **pieces):
            self.peers.connect_hosts()
        return set(self.peers.host_speeds)

    def kinds_of_communicator(self):
        """That the last exchange used."""
        return {type(one).__name__ for one in self.last_used}

    def exchange(self, matrix, beside_passes=False):
        """Whether each rank's bytes arrived, in order of rank."""
        traffic = self._traffic(matrix)
        outgoing = torch.cat([self._bytes(self.rank, other, matrix) for other in range(self.size)])
        expected = torch.cat([self._bytes(other, self.rank, matrix) for other in range(self.size)])
        incoming = torch.zeros_like(expected)
        backwards = (Splits.of(dict(reversed(by_rank.items()))) for by_rank in traffic)
        with (
            mock.patch.object(exchange_group, "transfer", wraps=exchange_group.transfer) as transfer,
            self.peers.carrying(outgoing, next(backwards), incoming, next(backwards), beside_passes),
        ):
            self.last_used = transfer.call_args.args[0]
        return torch.equal(incoming, expected)

    def connections(self):
        """The communicators that it has used, and the peers in all of them."""
        return len({one for one, _ in self.used}), len(self.used)

    def hang_in_connecting(self, rank):
        if self.rank == rank:
            mock.patch.object(communicator, "_maker", self._never(communicator._maker)).start()

    def hang_in_the_first_transfer(self, rank):
        if self.rank == rank:
            for kind in (communicator.NcclCommunicator, communicator.GlooCommunicator):
                kind.start = lambda *args: time.sleep(1000)

    def allocated(self):
        sizes = self.said(r"(?i)Cuda (?:Host )?Alloc Size (\d+)|CuMem Alloc Size (\d+)")
        return sum(int("".join(size)) for size in sizes)

    def said(self, pattern):
        """Since it last connected."""
        return re.findall(pattern, self.log.read_bytes()[self.earlier :].decode())

    def free_bytes(self):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def close(self):
        self.peers.close()

    def _never(self, maker):
        def making(*args):
            maker(*args)
            return lambda: time.sleep(1000)

        return making

    def _traffic(self, matrix):
        return Traffic(dict(enumerate(matrix[self.rank])), {other: row[self.rank] for other, row in enumerate(matrix)})

    def _bytes(self, sender, receiver, matrix):
        generator = torch.Generator().manual_seed(sender * self.size + receiver)
        return torch.randint(256, (matrix[sender][receiver],), dtype=torch.uint8, generator=generator).to(self.device)
