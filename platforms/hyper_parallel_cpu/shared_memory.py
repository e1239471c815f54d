"""Passes tensors to ranks on the same host through shared memory, with no thread and no rendezvous."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections import defaultdict
from datetime import timedelta

import torch

from hyper_parallel.distributed.local_link import LocalLink, Message

AVAILABLE = hasattr(os, "memfd_create")
MAX_BYTES = 16 * 2**20
"""The largest message that goes through shared memory. Segments last for the whole job, so gloo takes more.
"""

_NOTICE = struct.Struct("<II")  # segment, bytes in it
_HEADER_BYTES = 64


class _Segment:
    def __init__(self, file: int) -> None:
        total = os.fstat(file).st_size
        mapped = torch.from_file(f"/proc/self/fd/{file}", True, total, dtype=torch.uint8, device="cpu")
        # Unlike Python's own mapping, torch's keeps no descriptor open.
        self._mapping, self.size = mapped.untyped_storage(), total - _HEADER_BYTES
        self._bytes = (ctypes.c_char * self.size).from_address(mapped.data_ptr() + _HEADER_BYTES)
        self.is_lent = ctypes.c_bool.from_address(mapped.data_ptr())
        """Whether the segment holds an unread message. The receiver clears this flag in place of a reply."""

    def like(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return consecutive views of this shared memory, with the sizes and dtype of the flat `tensors`.

        The views must not outlive this object.
        """
        sizes = [tensor.numel() for tensor in tensors]
        whole = torch.frombuffer(self._bytes, dtype=tensors[0].dtype, count=sum(sizes))
        return [whole] if len(sizes) == 1 else list(whole.split_with_sizes(sizes))


class SharedMemory:
    """Sends tensors to ranks on the same host through shared memory.

    The sender copies them into a segment that it owns. The receiver reads it, and marks it free for reuse.
    """

    def __init__(self, link: LocalLink) -> None:
        self._link = link
        self._ours: dict[int, list[_Segment]] = defaultdict(list)
        self._theirs: dict[tuple[int, int], _Segment] = {}
        self._choosing = threading.Lock()

    def close(self) -> None:
        self._ours.clear()
        self._theirs.clear()

    def send(
        self, tensors: list[torch.Tensor], nbytes: int, peer: int, topic: int, timeout: timedelta
    ) -> None:
        ours, file = self._ours[peer], None
        try:
            # Two threads that took one segment would overwrite each other's message.
            with self._choosing:
                fitting = [
                    (s.size, at) for at, s in enumerate(ours) if s.size >= nbytes and not s.is_lent.value
                ]
                index = min(fitting)[1] if fitting else len(ours)
                if not fitting:
                    # Unlike a file in /dev/shm, this has no quota, and goes when its last process does.
                    file = os.memfd_create("hyper_parallel")
                    os.ftruncate(file, _HEADER_BYTES + max(2**16, 1 << (nbytes - 1).bit_length()))
                    ours.append(_Segment(file))
                ours[index].is_lent.value = True
            sources = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
            torch._foreach_copy_(ours[index].like(tensors), sources)
            self._link.send(peer, topic, _NOTICE.pack(index, nbytes), timeout, file)
        finally:
            if file is not None:
                os.close(file)

    def open(self, peer: int, notice: Message, expected_bytes: int) -> _Segment:
        """Return the shared memory that `peer` announced in `notice`. Clear its `is_lent` after reading."""
        index, nbytes = _NOTICE.unpack(notice.body)
        if notice.file is not None:
            self._theirs[peer, index] = _Segment(notice.file)
            os.close(notice.file)
        if nbytes != expected_bytes:
            raise RuntimeError(
                f"Rank {peer} sent {nbytes} bytes where {expected_bytes} were expected. "
                "All ranks must run the same collectives, in the same order."
            )
        return self._theirs[peer, index]
