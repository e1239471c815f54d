"""Records which stream accessed which bytes of each storage, and finds the accesses that race."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hyper_parallel_sim.backward import NodeRun, position
from hyper_parallel_sim.clocks import Queue, default_queue, host, timeline
from hyper_parallel_sim.race import SourceLine, StreamRace, calling_line
from hyper_parallel_sim.regions import Region

_ORDER_THEM = "Order them: record an event after the first, and wait for it before the second."
_WAIT_FIRST = "A collective's buffers are its own until wait() is called on its handle."
_KEEP_ALIVE = (
    "Freed memory goes straight back to the stream that allocated it. Keep the buffer until that stream "
    "has waited for the other."
)


@dataclass(eq=False, slots=True)
class Operation:
    """One kernel, collective, allocation or free."""

    name: object
    queue: Queue
    tick: int
    line: SourceLine
    node: NodeRun | None

    @staticmethod
    def issue(name: object) -> Operation:
        queue = position.queue()
        return Operation(name, queue, queue.issue(), calling_line(), position.run)

    def on(self, queue: Queue) -> Operation:
        return Operation(self.name, queue, queue.issue(), self.line, self.node)

    def describe(self, verb: str) -> str:
        within = f" in {self.node.name}" if self.node else ""
        return f"{self.queue} {verb} ({self.name}{within})\n    at {self.line}"


class Access(NamedTuple):
    region: Region
    writes: bool

    @property
    def verb(self) -> str:
        return f"{'writes' if self.writes else 'reads'} bytes {self.region.start}..{self.region.end}"

    def conflicts_with(self, other: Access) -> bool:
        return (self.writes or other.writes) and self.region.overlaps(other.region)


class Findings:
    """Raises each `StreamRace` that is found while checking is on.

    A finalizer cannot raise, so a race found in one is raised at the next operator.
    """

    def __init__(self) -> None:
        self.checking_since: int | None = None
        self.deferred: StreamRace | None = None
        self.forgotten = 0

    def report(self, race: StreamRace, defer: bool = False) -> None:
        if self.checking_since is None:
            return
        self.forget()
        if not defer:
            raise race
        self.deferred = self.deferred or race

    def raise_deferred(self) -> None:
        race, self.deferred = self.deferred, None
        if race is not None:
            raise race

    def forget(self) -> None:
        """Treat all work so far as done, so that one race is not followed by more while its error unwinds."""
        timeline.drain()
        self.forgotten = timeline.now


findings = Findings()


class Allocation:
    """The record of which streams have read and written one storage. It is freed with the storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        self.owner = default_queue
        # Per stream, oldest first. A later access of the same kind stands for the earlier one.
        self.history: dict[Queue, dict[Access, Operation]] = {}
        self.in_flight: list[tuple[Access, Operation]] = []
        self.recorded_streams: set[int] = set()
        self.producer: NodeRun | None = None
        self.freed_by: Operation | None = None
        self.pinned = False
        # Lone numbers such as step counts, and what is made of them alone, live on a real job's host.
        self.on_device = storage.nbytes() > 8

    @staticmethod
    def of(storage: torch.UntypedStorage) -> Allocation:
        attributes = storage.__dict__
        if "_simulated" not in attributes:
            allocation = attributes["_simulated"] = Allocation(storage)
            # A storage's resize_ bypasses the dispatcher. This shadows it, for this one object.
            attributes["resize_"] = allocation.resize
        return attributes["_simulated"]

    def check(self, access: Access, operation: Operation) -> None:
        """Report a race if `access` conflicts with an earlier one that `operation` has not waited for."""
        queue = operation.queue
        if self.freed_by is not None:
            self._check_refilled(access, operation)
        if self.producer is not None and self.producer is not operation.node:
            self._take_gradient(self.producer, operation.node)
        for earlier, collective in self.in_flight:
            if collective.tick > findings.forgotten and access.conflicts_with(earlier):
                findings.report(_race(collective, earlier.verb, operation, access.verb, _WAIT_FIRST))
        for other, accesses in self.history.items():
            if other is queue:
                continue
            for earlier, before in reversed(accesses.items()):
                if queue.follows(other, before.tick):
                    break
                if access.conflicts_with(earlier):
                    findings.report(_race(before, earlier.verb, operation, access.verb, _ORDER_THEM))

    def record(self, access: Access, operation: Operation) -> None:
        if operation.queue is host:
            return
        accesses = self.history.setdefault(operation.queue, {})
        accesses.pop(access, None)
        accesses[access] = operation
        if access.writes and self.producer is not None:
            self.producer = operation.node

    def allocate(self, storage: torch.UntypedStorage, operation: Operation) -> None:
        """Record an allocation.

        It counts as a write, since the stream may still be using the memory's old content.
        """
        self.owner, self.producer, self.freed_by = operation.queue, operation.node, None
        self.history, self.recorded_streams = {}, set()
        if storage.nbytes() and not self.pinned:
            self.record(Access(Region.whole(storage), True), operation)

    def resize(self, nbytes: int) -> torch.UntypedStorage:
        storage = self._storage()
        assert storage is not None
        findings.raise_deferred()
        operation = Operation.issue(f"storage.resize_({nbytes})")
        if nbytes and storage.nbytes():
            self.check(Access(Region.whole(storage), False), operation)
        self.check_free(operation)
        torch.UntypedStorage.resize_(storage, nbytes)
        self.allocate(storage, operation)
        self.producer, self.freed_by = None, None if nbytes else operation
        self.on_device |= nbytes > 8
        return storage

    def check_free(self, operation: Operation | None = None) -> None:
        """Report a race if a collective or another stream may still use this memory when it is freed.

        `operation` is what frees it, or None if the last reference was dropped.
        """
        # The garbage collector may free, at any time, what an earlier context left behind.
        since = max(findings.forgotten, 0 if operation else findings.checking_since or 0)
        unfinished = [(access, by, _WAIT_FIRST) for access, by in self.in_flight]
        for other, accesses in self.history.items():
            if other is not self.owner and other.id not in self.recorded_streams and not self.pinned:
                access, by = next(reversed(accesses.items()))
                if not self.owner.follows(other, by.tick):
                    unfinished.append((access, by, _KEEP_ALIVE))
        for access, by, advice in unfinished:
            if by.tick > since:
                name = operation.name if operation else "the last reference is dropped"
                free = Operation(name, self.owner, 0, calling_line(), None)
                race = _race(by, access.verb, free, "gets the freed memory back", advice)
                return findings.report(race, defer=operation is None)

    def __del__(self, findings: Findings = findings) -> None:  # Globals may be gone at exit.
        if findings.checking_since is not None and (self.in_flight or self.history.keys() - {self.owner}):
            self.check_free()

    def _take_gradient(self, producer: NodeRun, consumer: NodeRun | None) -> None:
        if consumer is not None and consumer.task == producer.task and consumer.queue is not producer.queue:
            consumer.queue.wait(producer.finished or {})
            self.recorded_streams.add(consumer.queue.id)

    def _check_refilled(self, access: Access, operation: Operation) -> None:
        storage = self._storage()
        if self.freed_by is not None and storage is not None and not storage.nbytes():
            # This is raised at once, and not through `findings`, since going on would crash the process.
            raise _race(
                self.freed_by, "frees it", operation, access.verb, "Give the storage its size back first."
            )
        self.freed_by = None


def _race(first: Operation, did: str, second: Operation, does: str, advice: str) -> StreamRace:
    made = [
        f"  {queue} was made at {queue.made_at}" for queue in {first.queue, second.queue} if queue.made_at
    ]
    return StreamRace(
        "\n".join(
            [
                f"Race between {first.queue} and {second.queue} on one buffer.",
                f"  First, {first.describe(did)}",
                f"  Then, {second.describe(does)}",
                *sorted(made),
                advice,
            ]
        )
    )
