"""A private Unix socket between a trainer rank and its engine rank. Messages are typed MessagePack, never pickles.

An engine rank finds its trainer rank by their host and GPU. The socket checks the user and a token.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
from typing import Protocol

import msgspec

from verl_sglang_fast.errors import EngineLost, SyncError
from verl_sglang_fast.transport.messages import Failure, Hello, Message
from verl_sglang_fast.transport.waiting import LOOK_S, Patience

_LENGTH = struct.Struct("!I")
_LARGEST_MESSAGE = 1 << 30
_LARGEST_GREETING = 1 << 10
_GREETING_S = 10.0
_CREDENTIALS = struct.Struct("3i")
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


class Selectable(Protocol):
    def fileno(self) -> int: ...


class Channel:
    def __init__(
        self, connection: socket.socket, peer: str, timeout_s: float, lost: type[SyncError] = SyncError
    ) -> None:
        """It raises `lost` if the peer is gone or silent."""
        self._lost = lost
        self._socket = connection
        self._peer = peer
        connection.settimeout(timeout_s)

    @classmethod
    def connect(cls, address: str, timeout_s: float) -> Channel:
        channel = cls(socket.socket(socket.AF_UNIX), "the trainer", timeout_s)
        try:
            channel._socket.connect(_abstract(address))
            if not _same_user(channel._socket):
                raise PermissionError("it belongs to another user")
        except OSError as error:
            channel.close()
            raise SyncError(f"could not reach the trainer's socket: {error}") from error
        return channel

    def send(self, message: Message) -> None:
        body = _encoder.encode(message)
        try:
            self._socket.sendall(_LENGTH.pack(len(body)) + body)
        except (BrokenPipeError, ConnectionResetError):
            while True:  # raises with the peer's own account of why it left, if it gave one
                self.receive()
        except OSError as error:
            raise self._lost(f"could not write to {self._peer}: {error}") from error

    def receive(self, largest: int = _LARGEST_MESSAGE) -> Message:
        """The next message. A `Failure` is raised instead."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > largest:
            raise SyncError(f"{self._peer} announced a message of {length} bytes")
        try:
            message: Message = _decoder.decode(self._read(length))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise SyncError(f"{self._peer} sent a malformed message: {error}") from error
        if isinstance(message, Failure):
            raise SyncError(f"{self._peer} failed: {message.reason}")
        return message

    def close(self) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except TimeoutError as error:
                raise self._lost(f"{self._peer} was silent for {self._socket.gettimeout():g} s") from error
            except ConnectionResetError:
                count = 0
            if count == 0:
                raise self._lost(f"{self._peer} went away; its own log has the cause")
            rest = rest[count:]
        return data


class Listener:
    """The trainer's end. Its name is in the abstract namespace, so no file outlives the process."""

    def __init__(self) -> None:
        self.address = f"sglang_fast-{secrets.token_hex(12)}"
        self.token = secrets.token_hex(16)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(_abstract(self.address))
        self._socket.listen()

    def accept(self, patience: Patience, unless: Selectable | None = None) -> tuple[Channel, Hello] | None:
        """Wait for the engine, and turn anyone else away. None if `unless` becomes readable first."""
        poller = select.poll()  # select() cannot take the descriptor numbers of a large job
        for watched in filter(None, (self._socket, unless)):
            poller.register(watched.fileno(), select.POLLIN)
        accepted = None

        def is_over() -> bool:
            nonlocal accepted
            ready = dict(poller.poll(LOOK_S * 1000))
            if self._socket.fileno() not in ready:
                return bool(ready)
            accepted = self._greet(patience.timeout_s)
            return accepted is not None

        patience.until(is_over, "connect")
        return accepted

    def close(self) -> None:
        self._socket.close()

    def _greet(self, timeout_s: float) -> tuple[Channel, Hello] | None:
        connection, _ = self._socket.accept()
        channel = Channel(connection, "the engine", min(timeout_s, _GREETING_S), EngineLost)
        if _same_user(connection) and (hello := self._greeting(channel)):
            connection.settimeout(timeout_s)
            return channel, hello
        channel.close()
        return None

    def _greeting(self, channel: Channel) -> Hello | None:
        try:
            hello = channel.receive(_LARGEST_GREETING)
        except SyncError:
            return None
        if isinstance(hello, Hello) and secrets.compare_digest(hello.token.encode(), self.token.encode()):
            return hello
        return None


def _abstract(address: str) -> str:
    return "\0" + address


def _same_user(connection: socket.socket) -> bool:
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())
