"""The buffers of a schedule. Views of them are made once, but their storage exists only during a step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import prod
from operator import mul, sub

import torch
import torch.distributed as dist

from hyper_parallel.layout.blocks import Block, Shape
from hyper_parallel.optim.elementwise import select_lines
from hyper_parallel.optim.matrices import padded
from hyper_parallel.optim.redistribute.function import Batch, Parts, Task
from hyper_parallel.optim.redistribute.plan import Schedule
from hyper_parallel.optim.redistribute.routes import (
    IDLE,
    LINES,
    VECTORS,
    BatchPlan,
    Bucket,
    Collective,
    Hop,
    LinesBack,
    Move,
    Pass,
    Piece,
    Span,
)
from hyper_parallel.platform import Collectives, Handle

Actions = list[Callable[[], object]]
"""Calls without arguments that are bound to their tensors. Most of them are copies."""


@dataclass(frozen=True)
class BoundHop:
    before: Actions
    calls: list[Callable[[], Handle]]
    after: Actions


@dataclass(frozen=True)
class BoundBucket:
    """A bucket ready to run: its planned copies and collectives, bound to views of the buffers.

    The fields are in the order in which a step uses them.
    """

    plan: Bucket
    tasks_by_param: Counter[int]
    inputs: list[Parts]
    all_vectors: torch.Tensor
    gather: list[BoundHop]
    assemble: Actions
    batches: list[Batch]
    disassemble: Actions
    scatter: list[BoundHop]
    expand: Actions
    results: list[Parts]
    vectors: list[tuple[Task, torch.Tensor]]


class Buffers:
    def __init__(
        self,
        schedule: Schedule,
        dtype: torch.dtype,
        device: torch.device,
        collectives: Collectives,
        groups: Sequence[dist.ProcessGroup],
    ) -> None:
        self.schedule, sizes = schedule, schedule.assignment
        kinds = [(sizes.region_elements, dtype)] * 2 + [
            (sizes.vector_elements, torch.float32),
            (sizes.line_elements, dtype),
        ]
        with torch.inference_mode(False):
            # All regions are one allocation, so that a CPU's allocator keeps its pages from step to step.
            self._block = torch.empty(sizes.buffer_bytes, dtype=torch.uint8, device=device)
            parts = iter(self._block.split([n * kind.itemsize for n, kind in kinds] * sizes.slots))
            slots = [[next(parts).view(kind) for _, kind in kinds] for _ in range(sizes.slots)]
            self.buckets = [
                _Binder(schedule, bucket, slots[index % sizes.slots], collectives, groups).bind()
                for index, bucket in enumerate(schedule.buckets)
            ]
        self._resize(allocated=False)

    @contextmanager
    def allocated(self) -> Iterator[None]:
        """Allocate the communication buffers on entry, and free them on exit.

        Before the exit, the current stream must have waited for every other stream that used them.
        """
        try:
            self._resize(allocated=True)
            yield
        finally:
            self._resize(allocated=False)

    def _resize(self, allocated: bool) -> None:
        self._block.untyped_storage().resize_(self._block.numel() * allocated)


class _Binder:
    """Turns one bucket's planned offsets into views of `slot`, the buffers that the bucket uses."""

    def __init__(
        self,
        schedule: Schedule,
        bucket: Bucket,
        slot: list[torch.Tensor],
        collectives: Collectives,
        groups: Sequence[dist.ProcessGroup],
    ) -> None:
        self._specs, self._copy_axes = schedule.specs, len(schedule.submesh.copy_axes)
        self._bucket, self._slot, self._collectives, self._groups = bucket, slot, collectives, groups
        starts = accumulate((task.vector_numel for task in bucket.tasks), initial=0)
        self._vector_starts = dict(zip(bucket.tasks, starts, strict=False))

    def bind(self) -> BoundBucket:
        bucket = self._bucket
        batches, inputs = list(map(self._batch, bucket.batches)), list(map(self._parts, bucket.passes))
        is_padded = [
            batch.matrices.shape[1:] != (batch.tasks[0].rows, batch.tasks[0].columns) for batch in batches
        ]
        zeroing = [batch.matrices.zero_ for batch, needs in zip(batches, is_padded, strict=True) if needs]
        bound = BoundBucket(
            plan=bucket,
            tasks_by_param=Counter(task.param for task in bucket.tasks),
            inputs=inputs,
            all_vectors=self._slot[VECTORS],
            gather=list(map(self._hop, bucket.gather or [IDLE])),
            assemble=[*zeroing, *self._copies(bucket.assemble)],
            batches=batches,
            disassemble=self._copies(bucket.assemble.reversed()),
            scatter=list(map(self._hop, bucket.scatter)),
            expand=[],
            results=inputs,
            vectors=[(task, self._vectors([task])) for task in bucket.tasks if task.work.vector],
        )
        return self._with_lines(bound, bucket.lines) if bucket.lines else bound

    def _with_lines(self, bound: BoundBucket, lines: LinesBack) -> BoundBucket:
        tasks, spreading = self._bucket.tasks, Actions()
        for batch in lines.back.batches:
            targets = self._padded(batch.span, batch.tasks[0]).split([dense.count for dense in batch.tasks])
            for dense, target in zip(batch.tasks, targets, strict=True):
                spreading.append(
                    self._spread_on_owner(tasks[dense.param], target[:, : dense.rows, : dense.columns], lines)
                )
        bound.scatter[self._copy_axes].before[:0] = [
            *spreading,
            *self._copies(lines.back.assemble.reversed()),
        ]

        arrivals: dict[Task, Piece] = {}
        for piece in sorted((p for each in lines.back.passes for p in each.pieces), key=lambda p: p.offset):
            arrivals.setdefault(tasks[piece.param], piece)
        pieces = [piece for each in lines.passes for piece in each.pieces if piece.region]
        expand = [self._spread_on_shard(piece, arrivals[piece.task].offset, lines) for piece in pieces]
        results = [
            replace(
                self._parts(each), places=[self._places(piece.task, piece.block) for piece in each.pieces]
            )
            for each in lines.passes
        ]
        return replace(bound, disassemble=[], expand=expand, results=results)

    def _spread_on_owner(self, task: Task, target: torch.Tensor, lines: LinesBack) -> Callable[[], object]:
        assert task.work.lines is not None
        source, dim = self._lines([task], lines), 1 if task.work.lines.are_rows else 2
        if lines.ways[task].dim is None:
            places = self._vectors([task])[:, : target.size(dim)]
            return partial(_spread, target, source, dim, places.unsqueeze(3 - dim))
        return partial(target.unflatten(dim, (-1, source.size(dim))).copy_, source.unsqueeze(dim))

    def _spread_on_shard(self, piece: Piece, arrival: int, lines: LinesBack) -> Callable[[], object]:
        way = lines.ways[piece.task]
        assert way.dim is not None
        (held,) = way.matrices.blocks(self._specs[piece.param].coordinate)
        block = held.within(way.task.start, way.task.size)
        assert block is not None
        source = self._span(Span(0, arrival, block.numel)).view(block.size)
        for dim in set(range(source.dim())) - {way.dim}:
            source = source.narrow(dim, piece.block.start[dim] - block.start[dim], piece.block.size[dim])
        return partial(_spread, self._wire(piece), source, way.dim, self._places(piece.task, piece.block))

    def _places(self, task: Task, block: Block) -> torch.Tensor:
        assert task.work.lines is not None
        strides = self._specs[task.param].matrices.line_strides(
            task.work.lines.are_rows, task.rows, task.work.vector
        )
        offset = self._vector_starts[task] + sum(map(mul, map(sub, block.start, task.start), strides))
        size = [n if stride else 1 for n, stride in zip(block.size, strides, strict=True)]
        return self._slot[VECTORS][offset:].as_strided(size, strides)

    def _batch(self, batch: BatchPlan) -> Batch:
        task, spare, lines = (
            batch.tasks[0],
            Span(1 - batch.span.region, 0, batch.span.length),
            self._bucket.lines,
        )
        buffers = self._padded(batch.span, task), self._padded(spare, task)
        return Batch(
            batch.tasks,
            *buffers,
            self._vectors(batch.tasks),
            self._lines(batch.tasks, lines) if lines else None,
        )

    def _padded(self, span: Span, task: Task) -> torch.Tensor:
        return self._span(span).view(-1, padded(task.rows), padded(task.columns))

    def _vectors(self, tasks: Sequence[Task]) -> torch.Tensor:
        shape = sum(task.count for task in tasks), tasks[0].work.vector
        return self._span(Span(VECTORS, self._vector_starts[tasks[0]], prod(shape))).view(shape)

    def _lines(self, tasks: Sequence[Task], lines: LinesBack) -> torch.Tensor:
        span = Span(LINES, lines.offsets[tasks[0]], sum(task.lines_numel for task in tasks))
        return self._span(span).view(-1, *tasks[0].lines_shape[1:])

    def _parts(self, each: Pass) -> Parts:
        params, blocks = [piece.param for piece in each.pieces], [piece.block for piece in each.pieces]
        task = each.pieces[0].task
        return Parts(params, blocks, list(map(self._wire, each.pieces)), task.rows, task.columns, each.sent)

    def _wire(self, piece: Piece) -> torch.Tensor:
        return self._span(Span(piece.region, piece.offset, piece.block.numel)).view(piece.block.size)

    def _hop(self, hop: Hop) -> BoundHop:
        return BoundHop(self._copies(hop.before), list(map(self._call, hop.calls)), self._copies(*hop.after))

    def _call(self, call: Collective) -> Callable[[], Handle]:
        collectives, group, output = self._collectives, self._groups[call.axis], self._span(call.output)
        if call.input is None:
            if call.kind == "broadcast":
                return partial(collectives.broadcast, output, call.source, group)
            return partial(collectives.all_reduce, output, group)
        input = self._span(call.input)
        if call.kind == "all_gather":
            return partial(collectives.all_gather, output, input, group)
        return partial(collectives.all_to_all, output, input, call.output_splits, call.input_splits, group)

    def _span(self, span: Span) -> torch.Tensor:
        return self._slot[span.region].narrow(0, span.offset, span.length)

    def _copies(self, *moves: Move) -> Actions:
        def view(region: int, size: Shape, strides: Shape, offset: int) -> torch.Tensor:
            return self._slot[region][offset:].as_strided(size, strides)

        return [
            partial(
                view(1 - move.source, copy.size, copy.target_strides, copy.target_offset).copy_,
                view(move.source, copy.size, copy.source_strides, copy.source_offset),
            )
            for move in moves
            for copy in move.copies
        ]


def _spread(target: torch.Tensor, lines: torch.Tensor, dim: int, places: torch.Tensor) -> None:
    """Copy the selected rows or columns, `lines`, to their places in `target`, and zero the rest.

    For each index along `dim`, `places` has its position in `lines`, counted from 1, or else 0.
    """
    select_lines(lines, dim, (places.long() - 1).clamp_(min=0), target)
    target.mul_(places.clamp(max=1).to(target.dtype))
