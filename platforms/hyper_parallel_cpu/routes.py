"""How this rank reaches each other rank of a group: by shared memory, or by gloo."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel.distributed.attempt import attempt_store
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.distributed.local_link import Ticket, local_link
from hyper_parallel.distributed.mesh import group_timeout
from hyper_parallel_cpu.shared_memory import AVAILABLE, SharedMemory

# A message's tag is this prime plus its size. That keeps it apart from a user's own sends, and from a
# receive of another size, on which gloo would abort the process before anyone could say what went wrong.
_TAG = 1_000_000_007

Parts = Sequence[torch.Tensor]


@dataclass(slots=True)
class Message:
    """The tensors of one send to a peer, or of one receive from it."""

    peer: int
    is_shared: bool
    places: list[int]
    parts: list[torch.Tensor]
    nbytes: int
    ticket: Ticket | None = None
    work: dist.Work | None = None


class Routes:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self._send_timeout = group_timeout(group)
        self._topic = zlib.crc32(f"collectives {group.group_name}".encode())
        self._local: dict[int, int] = {}
        if self.peers and AVAILABLE and dist.get_backend(group) != "fake":
            self._link, ranks = local_link(), dist.get_process_group_ranks(group)
            self._memory = owned_by(None, SharedMemory, lambda: SharedMemory(self._link))
            store = attempt_store(group, self._send_timeout)
            self._link.publish(store)
            self._local = {
                p: ranks[p] for p in self.peers if self._link.reaches(ranks[p], store, self._send_timeout)
            }

    @staticmethod
    def of(group: dist.ProcessGroup) -> Routes:
        return owned_by(group, Routes, lambda: Routes(group))

    def messages(self, peer: int, parts: Parts, max_shared_bytes: int) -> list[Message]:
        """Group the tensors `parts` into messages to or from `peer`.

        For a peer on this host, they are packed into shared memory, up to `max_shared_bytes` a message. Any
        other tensor is a gloo message of its own.
        """
        messages: list[Message] = []
        for at, part in enumerate(parts):
            if not (nbytes := part.nbytes):
                continue
            last, is_shared = (
                messages[-1] if messages else None,
                peer in self._local and nbytes <= max_shared_bytes,
            )
            if is_shared and last and last.is_shared and last.nbytes + nbytes <= max_shared_bytes:
                last.places.append(at)
                last.parts.append(part)
                last.nbytes += nbytes
            else:
                messages.append(Message(peer, is_shared, [at], [part], nbytes))
        return messages

    def expect(self, message: Message) -> None:
        if message.is_shared:
            message.ticket = self._link.expect(self._local[message.peer], self._topic)
        else:
            message.work = self.group.recv(message.parts, message.peer, _TAG + message.nbytes % _TAG)

    def send(self, message: Message) -> None:
        if message.is_shared:
            peer = self._local[message.peer]
            self._memory.send(message.parts, message.nbytes, peer, self._topic, self._send_timeout)
        else:
            message.work = self.group.send(message.parts, message.peer, _TAG + message.nbytes % _TAG)

    def receive(self, message: Message, use: Callable[[Message, list[torch.Tensor]], None]) -> None:
        """Wait for `message`, and call `use` with its tensors, which may be views of shared memory."""
        if message.ticket is None:
            self.wait(message)
            return use(message, message.parts)
        notice = self._link.poll(message.ticket) or self._link.receive(
            message.ticket, group_timeout(self.group)
        )
        segment = self._memory.open(message.ticket.peer, notice, message.nbytes)
        use(message, segment.like(message.parts))
        segment.is_lent.value = False

    def wait(self, message: Message) -> None:
        if message.work is not None:
            # Sends and receives do not see a timeout that was set on the group after it was made.
            message.work.wait(group_timeout(self.group))
