"""The order of a step's work, and its three streams.

The caller's stream prepares and finishes, and owns all buffers. A bucket is handed from it to the
communication stream, to the compute stream, to the communication stream and back. So by the time it
is finished every stream is done with its slot, and the next bucket can take it without waiting.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from torch.profiler import record_function

from hyper_parallel._torch_compat import is_profiling
from hyper_parallel.optim.redistribute.buffers import BoundBucket, BoundHop, Buffers
from hyper_parallel.optim.redistribute.function import Batch
from hyper_parallel.optim.redistribute.stages import Stages, run
from hyper_parallel.platform import Event, Handle, Platform, Stream


class Streams(NamedTuple):
    communication: Stream
    compute: Stream


class Transfer:
    """A bucket on its way from one stream to another, over one hop or more."""

    def __init__(self, hops: Sequence[BoundHop], platform: Platform, communication: Stream) -> None:
        self._hops, self._platform, self._communication = hops, platform, communication
        self._hop = 0
        self._handles: list[Handle] = []
        self._ready: Event | None = None

    def start(self, producer: Stream) -> None:
        self._communication.wait_stream(producer)
        with self._platform.stream(self._communication):
            self._launch()

    def relay(self) -> None:
        """Go on until the last hop is in flight."""
        while self._hop < len(self._hops) - 1:
            with self._platform.stream(self._communication):
                self._land()
                self._hop += 1
                self._launch()

    def finish(self) -> None:
        """Hand the data to the current stream."""
        if self._handles:
            self._land()
        else:
            self._platform.current_stream().wait_event(self._ready)

    def settle(self) -> None:
        while self._handles:
            self._handles.pop(0).wait()

    def _launch(self) -> None:
        run(self._hops[self._hop].before)
        for call in self._hops[self._hop].calls:
            self._handles.append(call())
        if not self._handles:
            self._ready = self._communication.record_event()

    def _land(self) -> None:
        self.settle()
        run(self._hops[self._hop].after)


class ScheduleRun:
    """One step of one schedule."""

    def __init__(
        self,
        buffers: Buffers,
        filler: Buffers | None,
        stages: Stages,
        platform: Platform,
        streams: Streams | None,
    ) -> None:
        self._buffers, self._filler, self._stages, self._platform = buffers, filler, stages, platform
        self._buckets, self._lookahead = buffers.buckets, buffers.schedule.assignment.lookahead
        self._update = platform.current_stream()
        self._streams = streams or Streams(self._update, self._update)
        self._gathers = [Transfer(b.gather, platform, self._streams.communication) for b in self._buckets]
        self._scatters = [Transfer(b.scatter, platform, self._streams.communication) for b in self._buckets]
        self._filled = 0

    def run(self) -> None:
        with ExitStack() as stack:
            for buffers in filter(None, (self._buffers, self._filler)):
                stack.enter_context(buffers.allocated())
            stack.enter_context(self._drained_on_error())
            if not self._buffers.schedule.submesh.axes:
                for bucket in self._buckets:
                    self._run_locally(bucket)
            elif self._lookahead:
                self._run_overlapped()
            else:
                self._run_serially()

    def _run_overlapped(self) -> None:
        """Collectives start in the order G0, G1, S0, G2, S1, ..., on every rank, whatever it owns."""
        count = len(self._buckets)
        for index in range(self._lookahead):
            self._gather(index)
        self._fill(0)
        self._gathers[0].relay()
        for index, bucket in enumerate(self._buckets):
            if index + self._lookahead < count:
                self._gather(index + self._lookahead)
            self._fill(index)
            # Where waiting blocks the host, this leaves half of the work for each hop to hide behind.
            half = len(bucket.batches) // 2
            self._receive(index)
            self._compute(bucket.batches[:half])
            for transfer in self._scatters[max(0, index - 1) : index] + self._gathers[index + 1 : index + 2]:
                transfer.relay()
            self._compute(bucket.batches[half:])
            self._scatter(index)
            if index:
                self._apply(index - 1)
        self._fill(count)
        self._apply(count - 1)

    def _run_serially(self) -> None:
        for index, bucket in enumerate(self._buckets):
            self._gather(index)
            self._fill(index)
            self._gathers[index].relay()
            self._receive(index)
            self._compute(bucket.batches)
            self._scatter(index)
            self._fill(index + 1)
            self._apply(index)

    def _run_locally(self, bucket: BoundBucket) -> None:
        with self._profiled("gather"):
            self._stages.prepare(bucket)
            run(bucket.assemble)
        with self._profiled("compute"):
            for batch in bucket.batches:
                self._stages.function.compute(batch)
        with self._profiled("scatter"):
            run(bucket.disassemble)
            for hop in bucket.scatter:
                run(hop.before)
        with self._profiled("finish"):
            self._stages.finish(bucket)

    def _fill(self, wait: int) -> None:
        """Before the wait of this number, do its share of the work that needs no communication."""
        buckets = self._filler.buckets if self._filler else []
        while self._filled * (len(self._buckets) + 1) < (wait + 1) * len(buckets):
            self._run_locally(buckets[self._filled])
            self._filled += 1

    def _gather(self, index: int) -> None:
        with self._profiled("gather"):
            self._stages.prepare(self._buckets[index])
            self._gathers[index].start(self._update)

    def _receive(self, index: int) -> None:
        with self._profiled("gather"), self._platform.stream(self._streams.compute):
            self._gathers[index].finish()
            run(self._buckets[index].assemble)

    def _compute(self, batches: Sequence[Batch]) -> None:
        if batches:
            with self._profiled("compute"), self._platform.stream(self._streams.compute):
                for batch in batches:
                    self._stages.function.compute(batch)

    def _scatter(self, index: int) -> None:
        with self._profiled("scatter"):
            with self._platform.stream(self._streams.compute):
                run(self._buckets[index].disassemble)
            self._scatters[index].start(self._streams.compute)

    def _apply(self, index: int) -> None:
        with self._profiled("scatter"):
            self._scatters[index].relay()
            self._scatters[index].finish()
        with self._profiled("finish"):
            self._stages.finish(self._buckets[index])

    def _profiled(self, stage: str) -> AbstractContextManager[Any]:
        return record_function(self._stages.function.ranges[stage]) if is_profiling() else nullcontext()

    @contextmanager
    def _drained_on_error(self) -> Iterator[None]:
        """The buffers are about to be freed, so whatever is in flight has to end first."""
        try:
            yield
        except BaseException:
            for transfer in self._gathers + self._scatters:
                # A peer may be gone. The first error is the one to report.
                with suppress(RuntimeError):
                    transfer.settle()
            for stream in self._streams:
                self._update.wait_stream(stream)
            raise
