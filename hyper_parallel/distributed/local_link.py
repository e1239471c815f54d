"""Messages between ranks on one Linux host, over Unix sockets.

gloo passes each message through a second thread, which takes about a millisecond when the cores are busy.
Here the sender writes and the receiver reads, and a message takes some microseconds.
"""

from __future__ import annotations

import array
import os
import secrets
import select
import socket
import struct
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.distributed.sockets import network_identity

_HEADER = struct.Struct("<IIQI?")  # sender, topic, number, length, whether a file comes with it
_CREDENTIALS = struct.Struct("3i")  # process, user, group
_SECONDS_BETWEEN_LOOKS = 0.001


class Ticket(NamedTuple):
    """Identifies the `number`th message that global rank `peer` sends to this rank on `topic`."""

    peer: int
    topic: int
    number: int


class Message(NamedTuple):
    body: bytes
    file: int | None
    """A file descriptor that came with the message. The receiver must close it."""


@dataclass
class _Incoming:
    connection: socket.socket
    peer: int | None = None
    unread: bytearray = field(default_factory=bytearray)
    files: deque[int] = field(default_factory=deque)


def local_link() -> LocalLink:
    """Return this process's `LocalLink`, which lasts as long as the default process group."""
    world = dist.group.WORLD
    assert world is not None
    return owned_by(world, LocalLink, lambda: LocalLink(world.rank()))


class LocalLink:
    """Sends and receives messages among the ranks of one host. Failures raise `RuntimeError`, as in gloo.

    Threads may share a link, each with topics of its own.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._addresses: dict[int, str | None] = {}
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[int, _Incoming] = {}
        self._inbox: dict[Ticket, Message] = {}
        self._sent, self._expected = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        self._gone: set[int | None] = set()
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self._host, self._address = _host_identity(), f"hyper_parallel-{secrets.token_hex(16)}"
        if self._host:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(f"\0{self._address}")
            self._listener.listen(socket.SOMAXCONN)
            self._poller = select.poll()
            self._poller.register(self._listener, select.POLLIN)

    def publish(self, store: dist.Store) -> None:
        """Tell the other users of `store` where this rank listens."""
        store.set(f"local/{self._rank}", f"{self._host} {self._address}")

    def close(self) -> None:
        unread = [message.file for message in self._inbox.values() if message.file is not None]
        for incoming in self._incoming.values():
            incoming.connection.close()
            unread += incoming.files
        for connection in (*self._outgoing.values(), *([self._listener] if self._host else [])):
            connection.close()
        for file in unread:
            os.close(file)

    def reaches(self, peer: int, store: dist.Store, timeout: timedelta) -> bool:
        """Whether `peer` is on this host. Both ends give the same answer."""
        if peer not in self._addresses:
            store.wait([f"local/{peer}"], timeout)
            host, address = store.get(f"local/{peer}").decode().split(" ")
            self._addresses[peer] = f"\0{address}" if host and host == self._host else None
        return self._addresses[peer] is not None

    def send(self, peer: int, topic: int, body: bytes, timeout: timedelta, file: int | None = None) -> None:
        """Send `body`, and perhaps a file descriptor. This blocks only while the socket's buffer is full."""
        header = _HEADER.pack(self._rank, topic, self._sent[peer, topic], len(body), file is not None)
        self._sent[peer, topic] += 1
        rest = memoryview(header + body)
        files = [] if file is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file]))]
        deadline = time.monotonic() + timeout.total_seconds()
        with self._sending:
            while rest:
                try:
                    rest, files = rest[self._connection(peer).sendmsg([rest], files) :], []
                except BlockingIOError:
                    # The peer may be stuck in a send to us.
                    self._read(min(0.001, self._time_left(peer, deadline)))
                except OSError as error:
                    raise RuntimeError(f"The connection to rank {peer} failed: {error}") from error

    def expect(self, peer: int, topic: int) -> Ticket:
        """Reserve the next message from `peer` on `topic`, for a later `receive` or `poll`."""
        self._expected[peer, topic] += 1
        return Ticket(peer, topic, self._expected[peer, topic] - 1)

    def receive(self, ticket: Ticket, timeout: timedelta) -> Message:
        deadline = time.monotonic() + timeout.total_seconds()
        while ticket not in self._inbox:
            if ticket.peer in self._gone and ticket not in self._inbox:
                raise RuntimeError(f"Connection closed by rank {ticket.peer}.")
            self._read(min(60.0, self._time_left(ticket.peer, deadline)), ticket)
        return self._inbox.pop(ticket)

    def poll(self, ticket: Ticket) -> Message | None:
        """Return the message of `ticket` if it has arrived, and None otherwise."""
        if ticket not in self._inbox:
            self._read(0)
        return self._inbox.pop(ticket, None)

    def _time_left(self, peer: int, deadline: float) -> float:
        if (seconds := deadline - time.monotonic()) > 0:
            return seconds
        # Ranks that wait for this one need not sit out their own timeouts.
        for connection in self._outgoing.values():
            connection.close()
        raise RuntimeError(f"Timed out waiting for rank {peer}.")

    def _connection(self, peer: int) -> socket.socket:
        if peer not in self._outgoing:
            self._outgoing[peer] = socket.socket(socket.AF_UNIX)
            self._outgoing[peer].connect(str(self._addresses[peer]))
            self._outgoing[peer].setblocking(False)
        return self._outgoing[peer]

    def _read(self, seconds: float, wanted: Ticket | None = None) -> None:
        """Move arrived messages to the inbox. If another thread is doing that, wait only briefly for it."""
        if not self._reading.acquire(timeout=min(seconds, _SECONDS_BETWEEN_LOOKS)):
            return
        try:
            for descriptor, _ in () if wanted in self._inbox else self._poller.poll(1000 * seconds):
                if descriptor in self._incoming:
                    self._read_from(self._incoming[descriptor])
                else:
                    self._accept()
        finally:
            self._reading.release()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            return connection.close()
        self._incoming[connection.fileno()] = _Incoming(connection)
        self._poller.register(connection, select.POLLIN)

    def _read_from(self, incoming: _Incoming) -> None:
        data, files, _, _ = socket.recv_fds(incoming.connection, 2**16, 1)
        if not data:
            self._gone.add(incoming.peer)
            self._poller.unregister(incoming.connection)
            return self._incoming.pop(incoming.connection.fileno()).connection.close()
        incoming.files += files
        incoming.unread += data
        while len(incoming.unread) >= _HEADER.size:
            incoming.peer, topic, number, length, has_file = _HEADER.unpack_from(incoming.unread)
            if len(incoming.unread) < (end := _HEADER.size + length):
                break
            file = incoming.files.popleft() if has_file else None
            self._inbox[Ticket(incoming.peer, topic, number)] = Message(
                bytes(incoming.unread[_HEADER.size : end]), file
            )
            del incoming.unread[:end]


def _host_identity() -> str:
    """Return a string that is equal for processes that can reach each other's sockets, or "" if unknown."""
    network = network_identity()
    return network and f"{network}/{socket.gethostname()}/{os.geteuid()}"
