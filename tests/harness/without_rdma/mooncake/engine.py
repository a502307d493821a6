"""Mooncake's transfer engine without an RDMA card: a process lets its peers write to it through a Unix socket."""

import ctypes
import os
import tempfile
import threading
from multiprocessing.connection import Client, Listener


def _socket(port):
    return os.path.join(tempfile.gettempdir(), f"rdma-{port}")


class TransferEngine:
    """As in Mooncake, 0 is success."""

    def initialize(self, *settings):
        self._regions = []
        threading.Thread(target=self._serve, args=[Listener(_socket(os.getpid()), backlog=64)], daemon=True).start()
        return 0

    def get_rpc_port(self):
        return os.getpid()

    def batch_register_memory(self, starts, lengths):
        self._regions += zip(starts, lengths, strict=True)
        return 0

    def batch_transfer_sync_write(self, session, sources, targets, lengths):
        with Client(_socket(session.rpartition(":")[2])) as peer:
            peer.send([(to, ctypes.string_at(at, n)) for at, to, n in zip(sources, targets, lengths, strict=True)])
            return peer.recv()

    def _serve(self, listener):
        while True:
            with listener.accept() as peer:
                peer.send(min((self._write(*piece) for piece in peer.recv()), default=0))

    def _write(self, target, data):
        if not any(start <= target <= start + length - len(data) for start, length in self._regions):
            return -1
        ctypes.memmove(target, data, len(data))
        return 0
