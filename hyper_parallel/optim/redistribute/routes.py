"""One rank's part in each bucket: where its pieces lie, how they travel, and which batches it computes.

Pieces go to their owner one mesh axis at a time, over the mesh's own groups. After `level` hops a rank
holds a table: a row for each rank along those axes, and in each row that rank's pieces of the tasks
that go this way. Results return by the same hops in reverse, and then cross to the other replicas.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby, product
from math import prod
from operator import add, mul
from typing import Literal, NamedTuple

from hyper_parallel.layout import Block, StridedCopy, merge_copies
from hyper_parallel.layout.blocks import Shape, contiguous_strides
from hyper_parallel.optim.elementwise import runs
from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.optim.redistribute.function import ParamSpec, Submesh, Task
from hyper_parallel.optim.redistribute.lines import WayBack, way_back
from hyper_parallel.optim.redistribute.options import Settings
from hyper_parallel.optim.redistribute.owners import ALIGNMENT, Assignment

VECTORS, LINES = 2, 3
"""The indices of a slot's regions for vectors and for lines. Matrices move between regions 0 and 1."""


class Span(NamedTuple):
    """A contiguous range of elements in one of a bucket's four buffers, which `region` indexes."""

    region: int
    offset: int
    length: int


@dataclass(frozen=True)
class Collective:
    kind: Literal["all_to_all", "all_gather", "broadcast", "all_reduce"]
    axis: int
    output: Span
    input: Span | None = None
    output_splits: tuple[int, ...] = ()
    input_splits: tuple[int, ...] = ()
    source: int = 0


@dataclass(frozen=True)
class Move:
    """Local copies from buffer `source` (0 or 1) to the other of a bucket's two matrix buffers."""

    source: int = 0
    copies: tuple[StridedCopy, ...] = ()

    @classmethod
    def merged(cls, source: int, copies: list[StridedCopy]) -> Move:
        return cls(source, tuple(merge_copies(copies)))

    def reversed(self) -> Move:
        return Move(1 - self.source, tuple(copy.reversed() for copy in self.copies))


@dataclass(frozen=True)
class Hop:
    """The part of a gather or scatter on one mesh axis: local copies, then collectives, then more copies."""

    before: Move
    calls: tuple[Collective, ...]
    after: tuple[Move, ...] = ()


IDLE = Hop(Move(), ())
"""An empty hop, for a rank that moves no data on this axis. Without it, the rank's next hop would start
earlier than its peers' do, and overtake another bucket's collective on the same group."""


@dataclass(frozen=True)
class Piece:
    """A slice of a local shard, and its offset in the communication buffer."""

    task: Task
    block: Block
    offset: int
    region: int = 0

    @property
    def param(self) -> int:
        return self.task.param


@dataclass(frozen=True)
class Pass:
    """A batch of slices of this rank's shards, which the optimizer's elementwise steps process together.

    The slices share a parameter group and a matrix shape. `Settings.pass_elements` limits their total size.
    """

    pieces: tuple[Piece, ...]
    sent: bool
    """Whether the pieces are sent. They are not if the owner is in another replica, which has its own."""


@dataclass(frozen=True)
class BatchPlan:
    tasks: tuple[Task, ...]
    span: Span


@dataclass(frozen=True)
class Bucket:
    """One rank's plan to gather, compute and scatter a set of matrices, as offsets and collectives."""

    tasks: tuple[Task, ...]
    """The tasks of all owners, in the order in which their vectors lie."""
    passes: tuple[Pass, ...]
    gather: tuple[Hop, ...]
    assemble: Move
    """The copies from the last hop's table into the batches. Empty if the table has their layout already."""
    batches: tuple[BatchPlan, ...]
    scatter: tuple[Hop, ...]
    lines: LinesBack | None = None


@dataclass(frozen=True)
class LinesBack:
    """The extra routing of a bucket whose results are only some rows or columns, as in Dion2.

    The bucket's `scatter` first sends them to the other replicas, and then to the shards as `back` says.
    """

    offsets: dict[Task, int]
    """The offset in the lines' region of each task that this rank computes or gets from another replica."""
    ways: dict[Task, WayBack]
    back: Bucket
    """The scatter within a replica. In its tasks, `param` is an index into the outer bucket's tasks."""
    passes: tuple[Pass, ...]
    """The pieces from which the results are read."""


@dataclass(frozen=True)
class Exchange:
    """How many elements each rank sends to each other, in the part of a gather on one mesh axis."""

    axis: int
    member: int
    """This rank's coordinate along the axis."""
    columns: dict[int, list[int]]
    """`columns[receiver][sender]` counts the elements that move. It has only the receivers that this rank
    needs to know of."""
    sent: tuple[int, ...]
    """The elements that this rank sends to each receiver."""
    start: Span
    """Where the outgoing pieces lie, sorted by receiver."""

    @property
    def received(self) -> tuple[int, ...]:
        return tuple(self.columns.get(self.member, [0] * len(self.sent)))


class Router:
    """Plans the copies and collectives of each bucket, for the rank at the coordinates in `specs`."""

    def __init__(
        self, specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings, assignment: Assignment
    ) -> None:
        self.specs, self.submesh, self.settings, self.assignment = specs, submesh, settings, assignment
        first = next(iter(specs.values()))
        self.sizes = tuple(first.matrices.layout.mesh_shape[axis] for axis in submesh.axes)
        self.me = tuple(first.coordinate[axis] for axis in submesh.axes)
        self.copies = len(submesh.copy_axes)
        # A model has few distinct shapes, so each is laid over the ranks once.
        self._table_blocks = cache(self._blocks_by_row)
        self._table_sizes = cache(
            lambda *key: [sum(b.numel for b in row) for row in self._table_blocks(*key)]
        )

    def route(self, tasks: Sequence[Task]) -> Bucket:
        bucket = self._there_and_back(tasks)
        return _with_vectors(self._with_lines(bucket) if bucket.tasks[0].work.lines else bucket)

    def _there_and_back(self, bucket: Sequence[Task]) -> Bucket:
        tasks = sorted(bucket, key=lambda task: task.owner)
        by_replica = groupby(tasks, lambda task: task.owner[: self.copies])
        lengths = {replica: self._row_lengths(list(owned), 0)[0] for replica, owned in by_replica}
        room = Span(0, 0, self.assignment.region_elements)
        starts, share = self._share(lengths, room, bool(tasks[0].work.vector))
        table = Span(0, starts.get(self.me[: self.copies], 0), 0)
        transport = (
            _by_all_to_all if self.settings.pipeline.transport == "all_to_all" else _by_gather_broadcast
        )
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
        passes = self._passes(self._pieces(tasks, starts))
        return Bucket(tuple(tasks), passes, tuple(gather), assemble, batches, (*scatter, *share))

    def _held(self, tasks: Sequence[Task], level: int) -> list[Task]:
        """Return the tasks that this rank holds parts of, after gathering over `level` mesh axes."""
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
        """Return the copies that sort what this rank has gathered so far by its receiver on the next axis."""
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

    def _share(
        self, lengths: dict[Shape, int], room: Span, has_vectors: bool
    ) -> tuple[dict[Shape, int], list[Hop]]:
        """Return each replica's offset in `room`, and the collectives that give all replicas the results."""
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
                # The vectors' all-reduce goes with this hop, so it is needed even if the shards are empty.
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

    def _passes(self, pieces: Iterable[Piece]) -> tuple[Pass, ...]:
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

    def _with_lines(self, bucket: Bucket) -> Bucket:
        """Replace the bucket's scatter with one that sends only the selected rows or columns (`lines.py`)."""
        copies, specs = self.copies, self.specs
        through_here = [task for task in bucket.tasks if task.owner[copies:] == self.me[copies:]]
        lengths: Counter[Shape] = Counter()
        for task in through_here:
            lengths[task.owner[:copies]] += task.lines_numel
        starts, share = self._share(lengths, Span(LINES, 0, self.assignment.line_elements), has_vectors=True)
        offsets = {}
        for task in through_here:
            offsets[task] = starts[task.owner[:copies]]
            starts[task.owner[:copies]] += task.lines_numel

        ways = {task: way_back(task, specs[task.param].matrices, copies) for task in bucket.tasks}
        dense = {
            at: replace(specs[task.param], matrices=ways[task].matrices)
            for at, task in enumerate(bucket.tasks)
        }
        back = Router(dense, replace(self.submesh, copy_axes=()), self.settings, self.assignment).route(
            [replace(ways[task].task, param=at) for at, task in enumerate(bucket.tasks)]
        )
        # Whole results are read where they arrive. Lines are first spread out, into the other region.
        pieces = [replace(p, task=bucket.tasks[p.param]) for each in back.passes for p in each.pieces]
        pieces = [piece for piece in pieces if ways[piece.task].dim is None]
        pieces += [
            replace(p, region=1)
            for each in bucket.passes
            for p in each.pieces
            if ways[p.task].dim is not None
        ]
        lines = LinesBack(offsets, ways, back, self._passes(pieces))
        return replace(bucket, scatter=(*share, *(back.scatter or [IDLE])), lines=lines)


def _by_all_to_all(exchange: Exchange, repack: Move) -> tuple[Hop, Hop, int]:
    """Plan one mesh axis's gather and scatter as all-to-alls. Also return the index of the receive buffer."""
    axis, start, sent, received = exchange.axis, exchange.start, exchange.sent, exchange.received
    end = Span(1 - start.region, 0, sum(received))
    there = Hop(repack, (Collective("all_to_all", axis, end, start, received, sent),))
    back = Hop(Move(), (Collective("all_to_all", axis, start, end, sent, received),), (repack.reversed(),))
    return there, back, end.region


def _by_gather_broadcast(exchange: Exchange, repack: Move) -> tuple[Hop, Hop, int]:
    """Plan one mesh axis's gather as an all-gather and its scatter as broadcasts.

    Every rank receives everything, and picks out its own part. Also return the buffer that part ends up in.
    """
    axis, me, start, columns = exchange.axis, exchange.member, exchange.start, exchange.columns
    here, other, members = start.region, 1 - start.region, len(exchange.sent)

    stride = max(_total([columns[receiver] for receiver in columns], members))
    skipped = _total([columns[receiver] for receiver in columns if receiver < me], members)
    arrivals = zip(exchange.received, accumulate(exchange.received, initial=0), strict=False)
    picks = [StridedCopy.run(n, m * stride + skipped[m], at) for m, (n, at) in enumerate(arrivals) if n]
    gather = Collective(
        "all_gather", axis, Span(other, 0, members * stride), Span(here, start.offset, stride)
    )
    there = Hop(repack, (gather,), (Move.merged(other, picks),))

    calls, picks, own, offset, target = [], [], [], 0, start.offset
    for receiver in sorted(columns):
        length, mine = sum(columns[receiver]), columns[receiver][me]
        if receiver == me:
            own.append(StridedCopy.run(length, 0, offset))
        if length:
            calls.append(Collective("broadcast", axis, Span(other, offset, length), source=receiver))
        picks.append(StridedCopy.run(mine, offset + sum(columns[receiver][:me]), target))
        offset, target = offset + length, target + mine
    back = Hop(Move.merged(here, own), tuple(calls), (Move.merged(other, picks), repack.reversed()))
    return there, back, here


def _total(columns: Sequence[list[int]], members: int) -> list[int]:
    return list(map(sum, zip(*columns, strict=True))) if columns else [0] * members


def _with_vectors(bucket: Bucket) -> Bucket:
    """Make the scatter also all-reduce `Batch.vectors`. Ranks add zeros for matrices that others compute."""
    if not (length := sum(task.vector_numel for task in bucket.tasks)):
        return bucket
    scatter = [
        replace(
            hop, calls=(*hop.calls, Collective("all_reduce", hop.calls[0].axis, Span(VECTORS, 0, length)))
        )
        if hop.calls
        else hop
        for hop in bucket.scatter
    ]
    return replace(bucket, scatter=tuple(scatter))
