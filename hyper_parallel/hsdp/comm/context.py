"""The streams and staging buffers that all units on a platform share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.pool import Pool
from hyper_parallel.platform import Platform, Stream

_NOTHING = nullcontext()


class CommContext:
    """All memory is allocated and freed on the caller's stream. Other streams borrow it until a wait."""

    def __init__(self, platform: Platform) -> None:
        self.platform, self.device = platform, platform.device
        self.all_gather_stream = platform.new_comm_stream()
        self.reduce_scatter_stream = platform.new_comm_stream()
        self.all_reduce_stream = platform.new_comm_stream()
        self.pool = Pool(self.device)
        self.unit_of_storage: dict[int, int] = {}
        """Whose unsharded parameters lie at each `storage_address`."""
        self.is_reading_host_memory = False
        """The all-gather stream has copies from offloaded shards in its queue."""

    def lend_to(self, stream: Stream) -> AbstractContextManager[Any]:
        """Work on `stream`, after all that the caller's stream has allocated and written so far."""
        stream.wait_stream(self.platform.current_stream())
        return self.platform.stream(stream)

    def finish_reading_host_memory(self) -> None:
        if self.is_reading_host_memory:
            self.all_gather_stream.synchronize()
            self.is_reading_host_memory = False


def profiled(stage: str, unit: str) -> AbstractContextManager[Any]:
    """A profiler range. It costs next to nothing while no profiler runs."""
    return torch.profiler.record_function(f"HSDP::{stage} ({unit})") if compat.is_profiling() else _NOTHING


def outside_autograd() -> AbstractContextManager[Any]:
    if torch.is_inference_mode_enabled():
        return _outside_inference_mode()
    return torch.set_grad_enabled(False) if torch.is_grad_enabled() else _NOTHING


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    # A buffer made under inference mode could not be written to afterwards.
    with torch.inference_mode(False), torch.no_grad():
        yield
