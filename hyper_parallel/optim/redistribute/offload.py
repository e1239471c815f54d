"""Runs a function on shards that are offloaded to host memory, and waits for the device only once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hyper_parallel.optim.redistribute.function import Batch, MatrixFunction, Parts, Task
from hyper_parallel.platform import Event, Platform
from hyper_parallel.platform.transfers import empty_on_host


class OnHost:
    """Wraps a `MatrixFunction`, so that for offloaded parameters it sees pinned host copies of the buffers.

    A call that needs a device-to-host copy is deferred until that is done. `drain` runs the remaining calls.
    """

    def __init__(self, function: MatrixFunction, offloaded: Set[int], platform: Platform) -> None:
        self.ranges = function.ranges
        self._function, self._offloaded, self._platform = function, offloaded, platform
        self._later: deque[tuple[Event, Callable[[], None]]] = deque()

    def prepare(self, parts: Parts) -> None:
        on_device, on_host = self._split(parts)
        if on_device.params:
            self._function.prepare(on_device)
        if on_host.params:
            staged = (
                [empty_on_host(wire, self._platform) for wire in on_host.wire]
                if parts.is_sent
                else on_host.wire
            )
            self._function.prepare(replace(on_host, wire=staged))
            for wire, source in zip(on_host.wire, staged, strict=True) if parts.is_sent else ():
                wire.copy_(source, non_blocking=True)

    def prepared(self, param: int) -> None:
        self._function.prepared(param)

    def compute(self, batch: Batch) -> None:
        self._function.compute(batch)

    def take_vectors(self, task: Task, vectors: torch.Tensor) -> None:
        if task.param not in self._offloaded:
            return self._function.take_vectors(task, vectors)
        self._on_arrival(partial(self._function.take_vectors, task, *self._download([vectors])))

    def finish(self, parts: Parts) -> None:
        on_device, on_host = self._split(parts)
        if on_device.params:
            self._function.finish(on_device)
        if on_host.params:
            copies = replace(
                on_host, wire=self._download(on_host.wire), places=self._download(on_host.places)
            )
            self._on_arrival(partial(self._function.finish, copies))

    def finished(self, param: int) -> None:
        arrived = self._platform.current_stream().record_event()
        self._later.append((arrived, partial(self._function.finished, param)))

    def drain(self) -> None:
        if self._later:
            self._later[-1][0].synchronize()
        while self._later:
            self._later.popleft()[1]()

    def _on_arrival(self, action: Callable[[], None]) -> None:
        self._later.append((self._platform.current_stream().record_event(), action))
        while self._later and self._later[0][0].query():
            self._later.popleft()[1]()

    def _download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [empty_on_host(tensor, self._platform).copy_(tensor, non_blocking=True) for tensor in tensors]

    def _split(self, parts: Parts) -> tuple[Parts, Parts]:
        def where(is_offloaded: bool) -> Parts:
            chosen = [at for at, p in enumerate(parts.params) if (p in self._offloaded) == is_offloaded]
            lists = {name: getattr(parts, name) for name in ("params", "blocks", "wire", "places")}
            kept: dict[str, Any] = {name: [of[at] for at in chosen if of] for name, of in lists.items()}
            return replace(parts, **kept)

        return where(False), where(True)
