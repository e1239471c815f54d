"""Runs a plan: the order of a step's work, on three streams.

The caller's stream prepares and finishes, and owns all buffers. A bucket is handed from it to the
communication stream, to the compute stream, to the communication stream and back. So by the time it
is finished every stream is done with its slot, and the next bucket can take it without waiting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.profiler import record_function

from hyper_parallel._torch_compat import is_profiling
from hyper_parallel.optim.redistribute.buffers import Actions, BoundBucket, BoundHop, Buffers
from hyper_parallel.optim.redistribute.function import Batch, MatrixFunction, ParamSpec
from hyper_parallel.optim.redistribute.offload import OnHost
from hyper_parallel.optim.redistribute.options import Settings
from hyper_parallel.optim.redistribute.plan import Schedule, make_plan
from hyper_parallel.platform import Event, Handle, Platform, Stream

_KEPT_PLANS = 8


@dataclass(frozen=True)
class _BoundPlan:
    schedules: list[Buffers]
    filler: Buffers | None


class Runner:
    """Runs a function of whole matrices on sharded parameters: gathers, computes and scatters, by bucket.

    It serves one device, and caches its plans. `meshes[spec.mesh]` has a parameter's process groups.
    """

    def __init__(
        self,
        settings: Settings,
        meshes: Sequence[Sequence[dist.ProcessGroup]],
        platform: Platform,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self._meshes, self._platform, self._device = meshes, platform, device
        self._plans: dict[Hashable, _BoundPlan] = {}
        self._streams: Streams | None = None

    def run(
        self,
        function: MatrixFunction,
        key: Hashable,
        specs: Callable[[], Mapping[int, ParamSpec]],
        offloaded: Set[int] = frozenset(),
    ) -> None:
        """Run one step of `function`.

        The plan is cached under `key`, and `specs` is called only if that is new. `offloaded` has the
        parameters whose shards are in host memory.
        """
        if offloaded:
            on_host = OnHost(function, offloaded, self._platform)
            try:
                return self.run(on_host, key, specs)
            finally:
                on_host.drain()
        plan = self._plans[key] = self._plans.pop(key) if key in self._plans else self._bind(specs())
        if len(self._plans) > _KEPT_PLANS:
            del self._plans[next(iter(self._plans))]
        all_buffers = filter(None, (*plan.schedules, plan.filler))
        stages = Stages(function, (bucket for buffers in all_buffers for bucket in buffers.buckets))
        for index, buffers in enumerate(plan.schedules):
            overlaps = buffers.schedule.assignment.lookahead
            if overlaps and self._streams is None:
                self._streams = Streams(self._platform.new_comm_stream(), self._platform.new_stream())
            filler = None if index else plan.filler
            ScheduleRun(buffers, filler, stages, self._platform, self._streams if overlaps else None).run()

    def _bind(self, specs: Mapping[int, ParamSpec]) -> _BoundPlan:
        def bind(schedule: Schedule) -> Buffers:
            groups = self._meshes[schedule.submesh.mesh]
            return Buffers(schedule, self.settings.dtype, self._device, self._platform.collectives, groups)

        plan = make_plan(specs, self.settings)
        return _BoundPlan(list(map(bind, plan.schedules)), bind(plan.filler) if plan.filler else None)


class Streams(NamedTuple):
    communication: Stream
    compute: Stream


class Transfer:
    """One bucket's gather or scatter on the communication stream, in one stage ("hop") for each mesh axis."""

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
        """Wait for each mesh axis's collectives and launch the next axis's, until the last are in flight."""
        while self._hop < len(self._hops) - 1:
            with self._platform.stream(self._communication):
                self._land()
                self._hop += 1
                self._launch()

    def finish(self) -> None:
        """Make the current stream wait for the end of the transfer. Call `relay` first."""
        if self._handles:
            self._land()
        else:
            self._platform.current_stream().wait_event(self._ready)

    def settle(self) -> None:
        while self._handles:
            self._handles.pop(0).wait()

    def _launch(self) -> None:
        _perform(self._hops[self._hop].before)
        for call in self._hops[self._hop].calls:
            self._handles.append(call())
        if not self._handles:
            self._ready = self._communication.record_event()

    def _land(self) -> None:
        self.settle()
        _perform(self._hops[self._hop].after)


class ScheduleRun:
    """Gathers, computes and scatters the buckets that one set of ranks shares, for one step."""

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
        """Overlap each bucket's compute with the next bucket's gather and the previous one's scatter.

        Every rank starts its collectives in the order gather 0, gather 1, scatter 0, gather 2, scatter 1 and
        so on, whatever it owns.
        """
        count = len(self._buckets)
        for index in range(self._lookahead):
            self._gather(index)
        self._fill(0)
        self._gathers[0].relay()
        for index, bucket in enumerate(self._buckets):
            if index + self._lookahead < count:
                self._gather(index + self._lookahead)
            self._fill(index)
            # If a wait blocks the host, computing in halves gives each hop some work to hide behind.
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
            _perform(bucket.assemble)
        with self._profiled("compute"):
            for batch in bucket.batches:
                self._stages.function.compute(batch)
        with self._profiled("scatter"):
            _perform(bucket.disassemble)
            for hop in bucket.scatter:
                _perform(hop.before)
        with self._profiled("finish"):
            self._stages.finish(bucket)

    def _fill(self, wait: int) -> None:
        """Compute a share of the matrices that need no communication, while bucket `wait` is in transfer."""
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
            _perform(self._buckets[index].assemble)

    def _compute(self, batches: Sequence[Batch]) -> None:
        if batches:
            with self._profiled("compute"), self._platform.stream(self._streams.compute):
                for batch in batches:
                    self._stages.function.compute(batch)

    def _scatter(self, index: int) -> None:
        with self._profiled("scatter"):
            with self._platform.stream(self._streams.compute):
                _perform(self._buckets[index].disassemble)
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
        """On an error, wait for all work in flight, since its buffers are about to be freed."""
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


class Stages:
    """Calls the function's methods on a bucket's shards, and tells it when a parameter is complete."""

    def __init__(self, function: MatrixFunction, buckets: Iterable[BoundBucket]) -> None:
        self.function = function
        self._unprepared = Counter(task.param for bucket in buckets for task in bucket.plan.tasks)
        self._unfinished = self._unprepared.copy()

    def prepare(self, bucket: BoundBucket) -> None:
        for parts in bucket.inputs:
            self.function.prepare(parts)
        for param in _done(self._unprepared, bucket):
            self.function.prepared(param)
        if bucket.vectors:
            # Only owners fill in theirs, so that a sum over ranks gives everyone all of them.
            bucket.all_vectors.zero_()

    def finish(self, bucket: BoundBucket) -> None:
        _perform(bucket.expand)
        for parts in bucket.results:
            self.function.finish(parts)
        for task, vectors in bucket.vectors:
            self.function.take_vectors(task, vectors)
        for param in _done(self._unfinished, bucket):
            self.function.finished(param)


def _perform(actions: Actions) -> None:
    for action in actions:
        action()


def _done(remaining: Counter[int], bucket: BoundBucket) -> Sequence[int]:
    """Subtract the bucket's tasks from each parameter's count, and return the parameters that reach 0."""
    remaining.subtract(bucket.tasks_by_param)
    return [param for param in bucket.tasks_by_param if not remaining[param]]
