"""One rank's part in a bucket: where its pieces lie, how they travel, and the batches that it owns.

Pieces go to their owner one mesh axis at a time, over the mesh's own groups. After `level` hops a rank
holds a table: a row for each rank along those axes, and in each row that rank's pieces of the tasks
that go this way. The way back is the way there in reverse, then across the replicas.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby, product
from math import prod
from operator import add, mul

from hyper_parallel.layout import Block, StridedCopy, merge_copies
from hyper_parallel.layout.blocks import Shape, contiguous_strides
from hyper_parallel.optim.elementwise import runs
from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.optim.redistribute.function import Task
from hyper_parallel.optim.redistribute.hops import (
    IDLE,
    Collective,
    Exchange,
    Hop,
    Move,
    Span,
    by_all_to_all,
    by_gather_broadcast,
)
from hyper_parallel.optim.redistribute.lines import WayBack
from hyper_parallel.optim.redistribute.owners import ALIGNMENT
from hyper_parallel.optim.redistribute.specs import ParamSpec, Settings, Submesh


@dataclass(frozen=True)
class Piece:
    """A block of a local shard, and where it lies on the wire."""

    task: Task
    block: Block
    offset: int
    region: int = 0

    @property
    def param(self) -> int:
        return self.task.param


@dataclass(frozen=True)
class Pass:
    """Pieces of one group and one shape of matrix, few enough for one round of foreach kernels."""

    pieces: tuple[Piece, ...]
    sent: bool
    """False where the owner is in another replica, which has these pieces itself."""


@dataclass(frozen=True)
class BatchPlan:
    tasks: tuple[Task, ...]
    span: Span


@dataclass(frozen=True)
class Bucket:
    tasks: tuple[Task, ...]
    """Of all owners, in the order of their vectors."""
    passes: tuple[Pass, ...]
    gather: tuple[Hop, ...]
    assemble: Move
    """From the last table to the batches. No copies where the table already is the batches."""
    batches: tuple[BatchPlan, ...]
    scatter: tuple[Hop, ...]
    lines: LinesBack | None = None


@dataclass(frozen=True)
class LinesBack:
    """Of a bucket whose results are lines. Its `scatter` crosses the replicas, then goes `back`'s way."""

    offsets: dict[Task, int]
    """In their region, of the tasks that this rank computes, or gets from the other replicas."""
    ways: dict[Task, WayBack]
    back: Bucket
    """Its parameters are the places of the tasks in their bucket."""
    passes: tuple[Pass, ...]
    """Where the results are read from."""


class Router:
    """Lays out the buckets of one submesh, for the rank that `specs` are seen from."""

    def __init__(
        self, specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings, region: int
    ) -> None:
        self.specs, self.submesh, self.settings, self.region = specs, submesh, settings, region
        first = next(iter(specs.values()))
        self.sizes = tuple(first.matrices.layout.mesh_shape[axis] for axis in submesh.axes)
        self.me = tuple(first.coordinate[axis] for axis in submesh.axes)
        self.copies = len(submesh.copy_axes)
        # A model has few distinct shapes, so each is laid over the ranks once.
        self._table_blocks = cache(self._blocks_by_row)
        self._table_sizes = cache(
            lambda *key: [sum(b.numel for b in row) for row in self._table_blocks(*key)]
        )

    def route(self, bucket: Sequence[Task]) -> Bucket:
        tasks = sorted(bucket, key=lambda task: task.owner)
        by_replica = groupby(tasks, lambda task: task.owner[: self.copies])
        lengths = {replica: self._row_lengths(list(owned), 0)[0] for replica, owned in by_replica}
        starts, share = self.share(lengths, Span(0, 0, self.region), bool(tasks[0].work.vector))
        table = Span(0, starts.get(self.me[: self.copies], 0), 0)
        transport = by_all_to_all if self.settings.pipeline.transport == "all_to_all" else by_gather_broadcast
        gather: list[Hop] = []
        scatter: list[Hop] = []
        for level in range(len(self.submesh.split_axes)):
            if not (held := self._held(tasks, level)):
                gather.append(IDLE)
                scatter.insert(0, IDLE)
                continue
            repack = self._repack(held, level, table.region)
            start = Span(1 - table.region, 0, 0) if repack.copies else table
            there, back, region = transport(self._exchange(held, level, start), repack)
            gather.append(there)
            scatter.insert(0, back)
            table = Span(region, 0, 0)
        assemble, batches = self._batches(tasks, table)
        passes = self.passes(self._pieces(tasks, starts))
        return Bucket(tuple(tasks), passes, tuple(gather), assemble, batches, (*scatter, *share))

    def _held(self, tasks: Sequence[Task], level: int) -> list[Task]:
        return [task for task in tasks if task.owner[: self.copies + level] == self.me[: self.copies + level]]

    def _key(self, task: Task, level: int) -> tuple[Matrices, Shape, Shape, Shape, int]:
        spec = self.specs[task.param]
        return spec.matrices, spec.coordinate, task.start, task.size, level

    def _blocks_by_row(
        self, matrices: Matrices, coordinate: Shape, start: Shape, size: Shape, level: int
    ) -> list[list[Block]]:
        axes, at, rows = self.submesh.split_axes[:level][::-1], list(coordinate), []
        for places in product(*(range(matrices.layout.mesh_shape[axis]) for axis in axes)):
            for axis, place in zip(axes, places, strict=True):
                at[axis] = place
            rows.append([part for block in matrices.blocks(tuple(at)) if (part := block.within(start, size))])
        return rows

    def _row_lengths(self, tasks: Sequence[Task], level: int) -> list[int]:
        lengths = [0] * prod(self.sizes[self.copies : self.copies + level])
        for key, count in Counter(self._key(task, level) for task in tasks).items():
            sizes = self._table_sizes(*key)
            lengths = list(map(add, lengths, sizes if count == 1 else [count * size for size in sizes]))
        return lengths

    def _by_receiver(self, held: Sequence[Task], level: int) -> dict[int, list[Task]]:
        return {to: list(tasks) for to, tasks in groupby(held, lambda task: task.owner[self.copies + level])}

    def _repack(self, held: Sequence[Task], level: int, region: int) -> Move:
        """Cut a table into one for each receiver of the next hop."""
        receivers = self._by_receiver(held, level)
        if level == 0 or len(receivers) == 1:
            return Move()
        sources = list(accumulate(self._row_lengths(held, level), initial=0))
        copies, target = [], 0
        for tasks in receivers.values():
            rows = []
            for row, length in enumerate(self._row_lengths(tasks, level)):
                if length:
                    rows.append(StridedCopy.run(length, sources[row], target))
                    sources[row], target = sources[row] + length, target + length
            copies += merge_copies(rows)
        return Move.merged(region, copies)

    def _exchange(self, held: Sequence[Task], level: int, start: Span) -> Exchange:
        members, me = self.sizes[self.copies + level], self.me[self.copies + level]
        sent, columns = [0] * members, {}
        for receiver, tasks in self._by_receiver(held, level).items():
            sent[receiver] = sum(self._row_lengths(tasks, level))
            if receiver == me or self.settings.pipeline.transport == "gather_broadcast":
                rows = self._row_lengths(tasks, level + 1)
                each = len(rows) // members
                columns[receiver] = (
                    rows if each == 1 else [sum(rows[at : at + each]) for at in range(0, len(rows), each)]
                )
        axis = self.submesh.split_axes[level]
        return Exchange(axis, me, columns, tuple(sent), start._replace(length=sum(sent)))

    def share(
        self, lengths: dict[Shape, int], room: Span, has_vectors: bool
    ) -> tuple[dict[Shape, int], list[Hop]]:
        """Where each replica's results start in `room`, and the hops that give all replicas all."""
        sizes, me, stride = (
            self.sizes[: self.copies],
            self.me[: self.copies],
            max(lengths.values(), default=0),
        )
        padded_length, hops = stride * prod(sizes), []
        if self.settings.pipeline.transport == "all_to_all" and 0 < padded_length <= min(
            room.length, sum(lengths.values()) * 5 // 4
        ):
            strides = [stride * step for step in contiguous_strides(sizes)]
            for depth in reversed(range(self.copies)):
                first = sum(map(mul, me[:depth], strides))
                output = Span(room.region, first, sizes[depth] * strides[depth])
                mine = Span(room.region, first + me[depth] * strides[depth], strides[depth])
                hops.append(
                    Hop(Move(), (Collective("all_gather", self.submesh.copy_axes[depth], output, mine),))
                )
            return {replica: sum(map(mul, replica, strides)) for replica in lengths}, hops

        starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
        for depth in reversed(range(self.copies)):
            calls, nearby = [], [replica for replica in lengths if replica[:depth] == me[:depth]]
            for source, same in groupby(nearby, lambda replica, depth=depth: replica[depth]):  # type: ignore[misc]
                replicas = list(same)
                span = Span(room.region, starts[replicas[0]], sum(lengths[replica] for replica in replicas))
                # The vectors ride on this hop, even to a rank whose shards are empty.
                if span.length or has_vectors:
                    calls.append(Collective("broadcast", self.submesh.copy_axes[depth], span, source=source))
            hops.append(Hop(Move(), tuple(calls)))
        return starts, hops

    def _pieces(self, tasks: Sequence[Task], starts: Mapping[Shape, int]) -> Iterator[Piece]:
        offsets = dict(starts)
        for task in tasks:
            for block in self._table_blocks(*self._key(task, 0))[0]:
                for part in block.cut(self.settings.pass_elements):
                    yield Piece(task, part, offsets[task.owner[: self.copies]])
                    offsets[task.owner[: self.copies]] += part.numel

    def passes(self, pieces: Iterable[Piece]) -> tuple[Pass, ...]:
        alike: dict[tuple[int, int, int, bool], list[Piece]] = {}
        for piece in pieces:
            task, is_sent = piece.task, piece.task.owner[: self.copies] == self.me[: self.copies]
            alike.setdefault((self.specs[task.param].group, task.rows, task.columns, is_sent), []).append(
                piece
            )
        return tuple(
            Pass(tuple(pieces[run]), key[-1])
            for key, pieces in alike.items()
            for run in runs([piece.block.numel for piece in pieces], self.settings.pass_elements)
        )

    def _batches(self, tasks: Sequence[Task], table: Span) -> tuple[Move, tuple[BatchPlan, ...]]:
        level = len(self.submesh.split_axes)
        if not (owned := self._held(tasks, level)):
            return Move(), ()
        sources = list(accumulate(self._row_lengths(owned, level), initial=table.offset))
        copies, target = [], 0
        for task in owned:
            strides, pieces = self.specs[task.param].matrices.batch_strides(task.rows), []
            corner = target - sum(map(mul, task.start, strides))
            for row, blocks in enumerate(self._table_blocks(*self._key(task, level))):
                for block in blocks:
                    at = corner + sum(map(mul, block.start, strides))
                    pieces.append(
                        StridedCopy(block.size, sources[row], contiguous_strides(block.size), at, strides)
                    )
                    sources[row] += block.numel
            copies += merge_copies(pieces)
            target += task.padded_numel

        in_place = (
            table.offset % ALIGNMENT == 0
            and all(task.padded_numel == prod(task.size) for task in owned)
            and all(c.source_offset == table.offset + c.target_offset for c in copies)
            and all(c.source_strides == c.target_strides for c in copies)
        )
        region, offset = (table.region, table.offset) if in_place else (1 - table.region, 0)
        batches = []
        for _, same in groupby(owned, lambda task: (task.rows, task.columns, task.work)):
            equal = list(same)
            for run in runs([task.count for task in equal], equal[0].batch_limit):
                length = sum(task.padded_numel for task in equal[run])
                batches.append(BatchPlan(tuple(equal[run]), Span(region, offset, length)))
                offset += length
        return Move() if in_place else Move.merged(table.region, copies), tuple(batches)
