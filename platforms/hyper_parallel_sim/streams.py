"""Streams and events with torch's method names. All that they do is move clocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hyper_parallel_sim.backward import position
from hyper_parallel_sim.clocks import Clock, Queue, host, timeline
from hyper_parallel_sim.race import calling_line

_ids = itertools.count(1)


class SimEvent:
    def __init__(self) -> None:
        self.clock: Clock = {}
        self._polled = False

    def record(self, stream: SimStream | None = None) -> None:
        self.clock, self._polled = dict(_queue(stream).clock), False

    def wait(self, stream: SimStream | None = None) -> None:
        _queue(stream).wait(self.clock)

    def query(self) -> bool:
        """Report work as running on the first call and as done on the next, so that polling ends."""
        if self._polled:
            host.wait(self.clock)
        self._polled = True
        return host.has_seen(self.clock)

    def synchronize(self) -> None:
        host.wait(self.clock)


class SimStream(torch.Stream):
    """A simulated stream. It subclasses `torch.Stream` so that `Tensor.record_stream` accepts it.

    Two with equal ids are the same stream.
    """

    queue: Queue

    def __new__(cls, queue: Queue | None = None) -> SimStream:
        queue = queue or Queue(next(_ids), calling_line())
        stream = super().__new__(cls, stream_id=queue.id, device_index=0, device_type=0)
        stream.queue = queue
        return stream

    def __init__(self, queue: Queue | None = None) -> None:
        self._poll = SimEvent()

    def __repr__(self) -> str:
        return str(self.queue)

    def __enter__(self) -> SimStream:
        self._before = position.queue()
        position.switch_to(self.queue)
        return self

    def __exit__(self, *exception: object) -> None:
        position.queue()
        position.switch_to(self._before)

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        stream.record_event().wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = event or SimEvent()
        event.record(self)
        return event

    def query(self) -> bool:
        if self._poll.clock != _queue(self).clock:
            self._poll.record(self)
        return self._poll.query()

    def synchronize(self) -> None:
        self.record_event().synchronize()


def current_stream() -> SimStream:
    return SimStream(position.queue())


@contextmanager
def switched_to(stream: Any) -> Iterator[None]:
    with SimStream(_queue(stream)):
        yield


def synchronize() -> None:
    timeline.drain()


def _queue(stream: SimStream | None) -> Queue:
    current = position.queue()
    return current if stream is None else stream.queue
