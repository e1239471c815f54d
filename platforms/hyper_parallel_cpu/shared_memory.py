"""Passing tensors to ranks on the same host through shared memory, with no thread and no rendezvous."""

from __future__ import annotations

import os
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import torch

from hyper_parallel.distributed.local_link import LocalLink, Ticket

AVAILABLE = hasattr(os, "memfd_create")
MAX_BYTES = 16 * 2**20
"""Segments are kept for the whole job, so a larger message is better left to gloo."""

_NOTICE = struct.Struct("<II")  # segment, bytes in it
_RETURNS = 0  # The topic on which a receiver gives segments back.


class _Segment:
    def __init__(self, file: int) -> None:
        self.size = os.fstat(file).st_size
        with torch.inference_mode(False):
            self._bytes = torch.from_file(
                f"/proc/self/fd/{file}", True, self.size, dtype=torch.uint8, device="cpu"
            )
        self._layout: tuple[torch.dtype, list[int]] | None = None
        self._views: list[torch.Tensor] = []

    def like(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Views for flat `tensors` of one dtype, one after the other."""
        dtype, sizes = tensors[0].dtype, [tensor.numel() for tensor in tensors]
        if self._layout != (dtype, sizes):
            with torch.inference_mode(False):
                whole = self._bytes[: sum(sizes) * dtype.itemsize].view(dtype)
                self._views = [whole] if len(sizes) == 1 else list(whole.split_with_sizes(sizes))
            self._layout = dtype, sizes
        return self._views


@dataclass
class _Pair:
    """The segments between this rank and one other."""

    ours: list[_Segment] = field(default_factory=list)
    theirs: dict[int, _Segment] = field(default_factory=dict)
    idle: list[int] = field(default_factory=list)
    next_return: Ticket | None = None
    borrowed: bytes = b""
    """The notice of their segment that this rank is reading."""


class SharedMemory:
    """The sender copies a tensor into a segment of its own, which the receiver reads and gives back."""

    def __init__(self, link: LocalLink) -> None:
        self._link = link
        self._pairs: dict[int, _Pair] = defaultdict(_Pair)

    def close(self) -> None:
        self._pairs.clear()

    def send(self, tensors: list[torch.Tensor], peer: int, topic: int, timeout: timedelta) -> None:
        pair, file, nbytes = self._pairs[peer], None, sum(tensor.nbytes for tensor in tensors)
        index = self._idle_segment(peer, nbytes)
        if index is None:
            # Unlike a file in /dev/shm, this has no quota, and goes when its last process does.
            index, file = len(pair.ours), os.memfd_create("hyper_parallel")
            os.ftruncate(file, max(2**16, 1 << (nbytes - 1).bit_length()))
            pair.ours.append(_Segment(file))
        try:
            sources = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
            torch._foreach_copy_(pair.ours[index].like(tensors), sources)
            self._link.send(peer, topic, _NOTICE.pack(index, nbytes), timeout, file)
        finally:
            if file is not None:
                os.close(file)

    def receive(self, ticket: Ticket, like: list[torch.Tensor], timeout: timedelta) -> list[torch.Tensor]:
        """The tensors that `ticket` stands for, which can be read until `give_back`."""
        pair = self._pairs[ticket.peer]
        pair.borrowed, file = self._link.receive(ticket, timeout)
        index, nbytes = _NOTICE.unpack(pair.borrowed)
        if file is not None:
            pair.theirs[index] = _Segment(file)
            os.close(file)
        if nbytes != (expected := sum(tensor.nbytes for tensor in like)):
            raise RuntimeError(
                f"Rank {ticket.peer} sent {nbytes} bytes where {expected} were expected. "
                "All ranks must run the same collectives, in the same order."
            )
        return pair.theirs[index].like(like)

    def give_back(self, peer: int, timeout: timedelta) -> None:
        # A sender that has finished its job needs nothing back.
        with suppress(RuntimeError):
            self._link.send(peer, _RETURNS, self._pairs[peer].borrowed, timeout)

    def _idle_segment(self, peer: int, nbytes: int) -> int | None:
        pair = self._pairs[peer]
        pair.next_return = pair.next_return or self._link.expect(peer, _RETURNS)
        while returned := self._link.poll(pair.next_return):
            pair.idle.append(_NOTICE.unpack(returned.body)[0])
            pair.next_return = self._link.expect(peer, _RETURNS)
        fitting = [index for index in pair.idle if pair.ours[index].size >= nbytes]
        if not fitting:
            return None
        pair.idle.remove(index := min(fitting, key=lambda index: pair.ours[index].size))
        return index
