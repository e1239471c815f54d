"""How this rank reaches each other rank of a group: by shared memory, or by gloo."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.distributed.local_link import Ticket, local_link
from hyper_parallel.distributed.mesh import group_timeout
from hyper_parallel_cpu.shared_memory import AVAILABLE, SharedMemory

# A message's tag is this prime plus its size. That keeps it apart from a user's own sends, and from a
# receive of another size, on which gloo would abort the process before anyone could say what went wrong.
_TAG = 1_000_000_007

Parts = Sequence[torch.Tensor]


class Routes:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.peers = [(group.rank() + distance) % group.size() for distance in range(1, group.size())]
        self.timeout, self._max_shared_bytes = group_timeout(group), 0
        self._topic = zlib.crc32(f"collectives {group.group_name}".encode())
        self._local: dict[int, int] = {}
        if self.peers and AVAILABLE and dist.get_backend(group) != "fake":
            self._link, ranks = local_link(), dist.get_process_group_ranks(group)
            self.memory = owned_by(None, SharedMemory, lambda: SharedMemory(self._link))
            self._local = {p: ranks[p] for p in self.peers if self._link.reaches(ranks[p], self.timeout)}

    @staticmethod
    def of(group: dist.ProcessGroup, max_shared_bytes: int) -> Routes:
        routes = owned_by(group, Routes, lambda: Routes(group))
        # Sends and receives do not see a timeout that was set on the group after it was made.
        routes.timeout, routes._max_shared_bytes = group_timeout(group), max_shared_bytes
        return routes

    def is_local(self, peer: int, part: torch.Tensor) -> bool:
        return peer in self._local and part.nbytes <= self._max_shared_bytes

    def start(
        self, incoming: Sequence[Parts], outgoing: Sequence[Parts], group: dist.ProcessGroup
    ) -> Exchange:
        """Send `outgoing[r]` to each other rank r, and expect parts like `incoming[r]` from it."""
        exchange = Exchange(self, incoming, group)
        for peer in self.peers:
            parts = incoming[peer]
            shared, by_gloo = self._messages(peer, parts)
            exchange.tickets[peer] = [
                (self._link.expect(self._local[peer], self._topic), at) for at in shared
            ]
            exchange.receives[peer] = [(group.recv([parts[at]], peer, _tag(parts[at])), at) for at in by_gloo]
        for peer in self.peers:
            parts = outgoing[peer]
            shared, by_gloo = self._messages(peer, parts)
            for places in shared:
                self.memory.send([parts[at] for at in places], self._local[peer], self._topic, self.timeout)
            exchange.sends += [group.send([parts[at]], peer, _tag(parts[at])) for at in by_gloo]
        return exchange

    def _messages(self, peer: int, parts: Parts) -> tuple[list[list[int]], list[int]]:
        """The places of the parts that share each segment, and of those that go by gloo."""
        shared: list[list[int]] = []
        by_gloo, room = [], 0
        for at, part in enumerate(parts):
            if not (nbytes := part.nbytes):
                continue
            if not self.is_local(peer, part):
                by_gloo.append(at)
                continue
            if nbytes > room:
                shared.append([])
                room = self._max_shared_bytes
            shared[-1].append(at)
            room -= nbytes
        return shared, by_gloo


class Exchange:
    """Messages in flight between this rank and all others of a group."""

    def __init__(self, routes: Routes, incoming: Sequence[Parts], group: dist.ProcessGroup) -> None:
        self._routes, self._incoming, self._group = routes, incoming, group
        self.tickets: dict[int, list[tuple[Ticket, list[int]]]] = {}
        self.receives: dict[int, list[tuple[dist.Work, int]]] = {}
        self.sends: list[dist.Work] = []

    def arrivals(self, peer: int) -> Iterator[tuple[list[int], list[torch.Tensor]]]:
        """Each message's places and parts: in `incoming` itself, or in memory that is lent until the next."""
        routes, incoming = self._routes, self._incoming[peer]
        routes.timeout = group_timeout(self._group)
        for ticket, places in self.tickets[peer]:
            yield places, routes.memory.receive(ticket, [incoming[at] for at in places], routes.timeout)
            routes.memory.give_back(ticket.peer, routes.timeout)
        for work, at in self.receives[peer]:
            work.wait(routes.timeout)
            yield [at], [incoming[at]]

    def wait_for_sends(self) -> None:
        for work in self.sends:
            work.wait(self._routes.timeout)


def _tag(part: torch.Tensor) -> int:
    return _TAG + part.nbytes % _TAG
