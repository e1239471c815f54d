"""Small JSON messages between the ranks' processes, which never touch the device. `Agreement` uses them."""

from __future__ import annotations

import json
import operator
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel._torch_compat import group_timeout, registered_store
from hyper_parallel.distributed.attempt import attempt_store
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.distributed.local_link import local_link
from hyper_parallel.distributed.sockets import sparse_gloo

# gloo's receiver must know a message's size, so each starts with one frame that holds its length.
_FRAME_BYTES = 512
_LENGTH_BYTES = 4
_encode = json.JSONEncoder(separators=(",", ":")).encode


class PeerLost(RuntimeError):
    """Another rank died, or did not arrive within the timeout."""


class HostChannel:
    """Exchanges JSON values among all ranks that `groups` span, one mesh axis after the other.

    An exchange takes log2(ranks) rounds of point-to-point messages, where gloo's own ring takes 2 * ranks.
    Channels with different topics never see each other's messages, nor a user's collectives. Every rank of
    the groups makes the same calls, in the same order. Making a channel sends nothing.
    """

    def __init__(self, groups: Sequence[dist.ProcessGroup], topic: str) -> None:
        # torch's fake group has no peers to ask.
        self._groups = [g for g in groups if g.size() > 1 and dist.get_backend(g) != "fake"]
        self._topic = zlib.crc32(topic.encode()) >> 1
        # A mesh's groups do not inherit the timeout that the user gave init_process_group.
        timed = [*self._groups, dist.group.WORLD] if self._groups else []
        self.timeout = min((group_timeout(group) for group in timed if group), default=timedelta.max)

    def merge(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Merge every rank's JSON `value` into one. `combine` must not depend on order or repeats."""
        for group in self._groups:
            for step in range((group.size() - 1).bit_length()):
                value = combine(value, json.loads(self._shift(group, 1 << step, _encode(value).encode())))
        return value

    def union(self, bits: int) -> int:
        """Return the bitwise OR of every rank's `bits`."""
        return int(self.merge(hex(bits), either_mask), 16)

    def gather(self, value: Any) -> dict[int, Any]:
        """Return every rank's JSON `value`, by global rank.

        Its cost grows with the job, so avoid it in steps.
        """
        known = self.merge(
            {str(dist.get_rank() if dist.is_initialized() else 0): _encode(value)}, operator.or_
        )
        return {int(rank): json.loads(known[rank]) for rank in sorted(known, key=int)}

    def _shift(self, group: dist.ProcessGroup, distance: int, message: bytes) -> bytes:
        """Send `message` to the rank `distance` ahead, and return that of the rank as far behind."""
        ahead, behind = (group.rank() + distance) % group.size(), (group.rank() - distance) % group.size()
        if registered_store(group) is None:
            raise RuntimeError("The process group has been destroyed. Make a new mesh.")
        try:
            route = owned_by(group, _Route, lambda: _Route(group, self.timeout))
            sending = route.send(ahead, self._topic, message, self.timeout)
            received = route.receive(behind, self._topic, self.timeout)
            for work in sending:
                work.wait(self.timeout)
        except RuntimeError as error:
            peers = " or ".join(str(dist.get_global_rank(group, peer)) for peer in sorted({ahead, behind}))
            raise PeerLost(
                f"rank {peers}, or a rank that it waits for, has died "
                f"or did not arrive within {self.timeout.total_seconds():g} s"
            ) from error
        return received


class _Route:
    """Carries one group's messages: over Unix sockets to ranks on this host, and over gloo to the others."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self._ranks, self._local = dist.get_process_group_ranks(group), local_link()
        self._name = zlib.crc32(group.group_name.encode())
        self._store = attempt_store(group, timeout)
        self._local.publish(self._store)
        store = dist.PrefixStore(f"host/{group.group_name}/{self._ranks[0]}", self._store)
        self._gloo: Any = sparse_gloo(store, group.rank(), group.size(), timeout)

    def send(self, peer: int, topic: int, message: bytes, timeout: timedelta) -> list[dist.Work]:
        if self._local.reaches(self._ranks[peer], self._store, timeout):
            self._local.send(self._ranks[peer], topic ^ self._name, message, timeout)
            return []
        framed = bytearray(len(message).to_bytes(_LENGTH_BYTES, "little") + message).ljust(_FRAME_BYTES)
        parts = [part for part in (framed[:_FRAME_BYTES], framed[_FRAME_BYTES:]) if part]
        return [self._gloo.send([torch.frombuffer(part, dtype=torch.uint8)], peer, topic) for part in parts]

    def receive(self, peer: int, topic: int, timeout: timedelta) -> bytes:
        if self._local.reaches(self._ranks[peer], self._store, timeout):
            return self._local.receive(
                self._local.expect(self._ranks[peer], topic ^ self._name), timeout
            ).body
        framed = self._receive_by_gloo(peer, topic, _FRAME_BYTES, timeout)
        end = _LENGTH_BYTES + int.from_bytes(framed[:_LENGTH_BYTES], "little")
        if end > _FRAME_BYTES:
            framed += self._receive_by_gloo(peer, topic, end - _FRAME_BYTES, timeout)
        return framed[_LENGTH_BYTES:end]

    def _receive_by_gloo(self, peer: int, topic: int, size: int, timeout: timedelta) -> bytes:
        received = bytearray(size)
        self._gloo.recv([torch.frombuffer(received, dtype=torch.uint8)], peer, topic).wait(timeout)
        return bytes(received)


def either_mask(ours: str, theirs: str) -> str:
    """OR two bit masks in hex. They travel so because Python refuses to parse very long decimal numbers."""
    return hex(int(ours, 16) | int(theirs, 16))
