"""Vector clocks, which record what work is certain to be done before a stream's next operation."""

from __future__ import annotations

from hyper_parallel_sim.race import SourceLine

Clock = dict[int, int]
"""For each queue's id, the tick of its last operation that is known to be done."""


class Queue:
    """A simulated stream. Its vector clock says which work of other streams it has waited for."""

    def __init__(self, id: int, made_at: SourceLine | None = None) -> None:
        self.id = id
        self.made_at = made_at
        self.clock: Clock = {}

    def __str__(self) -> str:
        return f"stream {self.id}" if self.id else "the default stream"

    def issue(self) -> int:
        """Add an operation to this stream, and return its tick: its sequence number among all streams."""
        timeline.now = self.clock[self.id] = timeline.now + 1
        return timeline.now

    def wait(self, clock: Clock) -> None:
        for queue, tick in clock.items():
            if tick > self.clock.get(queue, timeline.drained):
                self.clock[queue] = tick

    def follows(self, other: Queue, tick: int) -> bool:
        """Whether work issued here from now on starts after operation `tick` of `other`."""
        return (
            tick <= timeline.drained
            or tick <= self.clock.get(other.id, 0)
            or tick <= host.clock.get(other.id, 0)
        )


class Host(Queue):
    """The vector clock of what the host has waited for. All later work, on any stream, starts after that."""

    def __str__(self) -> str:
        return "the host"

    def has_seen(self, clock: Clock) -> bool:
        return all(tick <= max(timeline.drained, self.clock.get(queue, 0)) for queue, tick in clock.items())


class Timeline:
    """Numbers the operations of all streams with ticks, in the order in which the host issued them."""

    def __init__(self) -> None:
        self.now = 0
        self.drained = 0

    def drain(self) -> None:
        self.drained = self.now
        host.clock.clear()


timeline = Timeline()
default_queue = Queue(0)
host = Host(-1)
