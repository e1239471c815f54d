"""The streams and staging buffers that all units on a platform share."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.platform import Platform, Stream

NOTHING = nullcontext()


class CommContext:
    """HSDP's communication streams.

    The caller's stream allocates and frees all memory, and these only borrow it.
    """

    def __init__(self, platform: Platform) -> None:
        self.platform, self.device = platform, platform.device
        self.all_gather_stream = platform.new_comm_stream()
        self.reduce_scatter_stream = platform.new_comm_stream()
        self.replica_stream = platform.new_comm_stream()
        """The stream of the replicas' collectives: their sums in backward, and their gathers in forward."""
        self.launch_lock = threading.Lock() if self.device.type == "cpu" else NOTHING
        """Makes threads launch CPU collectives one at a time.

        The CPU backend makes its sockets and shared memory at first use, for all groups, and without a lock.
        """
        self.pool = Pool(self.device)
        self.unit_of_storage: dict[int, int] = {}
        """The id of the unit whose unsharded parameters lie at each `storage_address`."""
        self.is_reading_host_memory = False
        """Whether the all-gather stream has copies from offloaded shards in its queue."""

    def lend_to(self, stream: Stream) -> AbstractContextManager[Any]:
        """Return a context that runs on `stream`, after all that the caller's stream has queued so far."""
        stream.wait_stream(self.platform.current_stream())
        return self.platform.stream(stream)

    def finish_reading_host_memory(self) -> None:
        """Block the host until queued copies from offloaded shards are done, so that those may change."""
        if self.is_reading_host_memory:
            self.is_reading_host_memory = False
            self.all_gather_stream.synchronize()


class Staging:
    """A staging buffer on the device, with a cache of the views that earlier users made of it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.storage, self.nbytes = self.bytes.untyped_storage(), nbytes
        self.views: dict[Hashable, Any] = {}


@dataclass
class Flat:
    """A flat tensor, borrowed from a pool or newly allocated."""

    tensor: torch.Tensor
    loan: tuple[Pool, Staging] | None = None

    def release(self) -> None:
        """Return a borrowed tensor to its pool. A second call does nothing."""
        loan, self.loan = self.loan, None
        if loan:
            loan[0].give_back(loan[1])


class Pool:
    """A pool of staging buffers. The caller's stream gives one back once it has waited for its last use.

    An idle buffer's storage is resized to 0, so that it adds nothing to the peak. Only its views are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: dict[int, list[Staging]] = defaultdict(list)

    def take(self, nbytes: int) -> Staging:
        try:
            staging = self._idle[nbytes].pop()
        except IndexError:
            return Staging(nbytes, self._device)
        staging.storage.resize_(nbytes)
        return staging

    def give_back(self, staging: Staging) -> None:
        staging.storage.resize_(0)
        self._idle[staging.nbytes].append(staging)

    def flat(self, numel: int, dtype: torch.dtype, borrowed: bool = True) -> Flat:
        if not borrowed:
            return Flat(torch.empty(numel, dtype=dtype, device=self._device))
        staging = self.take(numel * dtype.itemsize)
        if dtype not in staging.views:
            staging.views[dtype] = staging.bytes.view(dtype)
        return Flat(staging.views[dtype], (self, staging))


def profiled(stage: str, unit: str) -> AbstractContextManager[Any]:
    """Open a profiler range. It costs next to nothing while no profiler runs."""
    return torch.profiler.record_function(f"HSDP::{stage} ({unit})") if compat.is_profiling() else NOTHING


def outside_autograd() -> AbstractContextManager[Any]:
    """Return a context without grad mode or inference mode, for work on our own buffers."""
    if torch.is_inference_mode_enabled():
        return _outside_inference_mode()
    return torch.set_grad_enabled(False) if torch.is_grad_enabled() else NOTHING


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    # A buffer made under inference mode could not be written to afterwards.
    with torch.inference_mode(False), torch.no_grad():
        yield
