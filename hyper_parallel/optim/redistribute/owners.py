"""Gives each matrix an owner and a bucket. All ranks of a submesh compute the same assignment."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, product
from math import ceil, prod

from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.elementwise import PASS_BYTES_PER_ELEMENT
from hyper_parallel.optim.matrices import Matrices, padded
from hyper_parallel.optim.redistribute.function import ParamSpec, Submesh, Task, Work
from hyper_parallel.optim.redistribute.lines import way_back
from hyper_parallel.optim.redistribute.options import Settings, has_default_budget

ALIGNMENT = 256
"""Buffers start at a multiple of this many elements."""
# The first gather and the last scatter cannot be hidden, so a bucket should be a small share of a step.
_BUCKETS_WANTED = 16
# The vectors' region holds one fp32 number for this many elements of a matrix region.
_ELEMENTS_PER_NUMBER = 8
# The default budget grows for overlap, as long as a bucket is at most this many of the largest matrix.
_LARGEST_OVERLAPPED_BUCKET = 4

_Needs = Counter[tuple[str, Shape]]
"""The elements of buffer that are needed, by the stage of the route and the leading coordinates of the ranks
that need them."""


@dataclass(frozen=True)
class Assignment:
    """Which matrices go in each bucket and which rank computes them, with the buffer sizes that follow.

    Each bucket in flight takes one "slot" of four buffers, its "regions": two that the matrices move between,
    one for `Batch.vectors` and one for `Batch.lines`.
    """

    buckets: tuple[tuple[Task, ...], ...]
    lookahead: int
    slots: int
    region_elements: int
    vector_elements: int
    line_elements: int
    buffer_bytes: int
    temporary_bytes: int
    serial_for_budget: bool
    """Whether overlap was asked for, but does not fit the memory budget."""
    budget_bytes: int


def assign(specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings) -> Assignment:
    planner = _Planner(specs, submesh, settings)
    return planner.into_buckets(_balance(planner.tasks(), planner.sizes))


def owned_tasks(specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings) -> list[Task]:
    """Give each task of matrices to the rank that `assign` would, without the cost of bucketing them."""
    planner = _Planner(specs, submesh, settings)
    return _balance(planner.tasks(), planner.sizes)


def _balance(tasks: list[Task], sizes: Shape) -> list[Task]:
    """Assign the tasks, the most expensive first, each to the rank with the least work so far."""
    loads = [(0, owner) for owner in product(*map(range, sizes))]
    owned = []
    for task in sorted(tasks, key=lambda task: (-task.flops, task.rows, task.columns)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + max(1, task.flops), owner))
        owned.append(replace(task, owner=owner))
    return owned


def _smallest_first(buckets: list[list[Task]]) -> list[list[Task]]:
    """Move the smallest bucket to the front, since no compute hides the first gather.

    The last bucket is the cheapest already, and stays last. The others keep their order: each hides its
    neighbours' transfers, which works best among buckets of like size.
    """
    first = min(range(len(buckets) - 1), key=lambda at: sum(task.padded_numel for task in buckets[at]))
    return [buckets[first], *buckets[:first], *buckets[first + 1 :]]


class _Planner:
    def __init__(self, specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings) -> None:
        mesh_shape = next(iter(specs.values())).matrices.layout.mesh_shape
        sizes = tuple(mesh_shape[axis] for axis in submesh.axes)
        self.copy_axes, self.sizes, self.ranks = len(submesh.copy_axes), sizes, prod(sizes)
        self.specs, self.settings, self.pipeline = specs, settings, settings.pipeline
        self.budget, self.itemsize = settings.pipeline.memory_budget_bytes, settings.dtype.itemsize

    def tasks(self) -> list[Task]:
        work_of = cache(lambda work, rows, columns: work(rows, columns))
        tasks: list[Task] = []
        for param, spec in self.specs.items():
            matrices, local_row = spec.matrices, 0
            parts = matrices.row_parts(spec.coordinate) if prod(matrices.shape) else []
            for rows, equal in groupby(parts, lambda part: part[1]):
                first_rows = [first_row for first_row, _ in equal]
                work = work_of(spec.work, rows, matrices.columns)
                one = self._first_matrix(param, matrices, rows, work)
                # Several heads can be one task only if the batch needs no padding between them.
                can_join = not matrices.stacked and rows == padded(rows) and not work.lines
                step = self._matrices_per_task(one, len(first_rows)) if can_join else 1
                for at in range(0, len(first_rows), step):
                    joined = len(first_rows[at : at + step])
                    fused = replace(one, first_row=first_rows[at], local_row=local_row, count=joined)
                    tasks += self._along_the_stack(fused, spec)
                    local_row += joined * rows
        return tasks

    def _first_matrix(self, param: int, matrices: Matrices, rows: int, work: Work) -> Task:
        limit = min(
            self.settings.kernels.batch_bytes // (padded(rows) * padded(matrices.columns) * self.itemsize),
            self.budget // 8 // max(1, work.workspace_bytes),
        )
        start, size = matrices.box(0, 1, 0, rows)
        limit = max(1, limit) if self.settings.batched else 1
        return Task(param, start, size, 1, rows, matrices.columns, work, limit, matrices.largest_share(size))

    def _along_the_stack(self, fused: Task, spec: ParamSpec) -> Iterator[Task]:
        done = 0
        for first, length in spec.matrices.stack_runs(spec.coordinate):
            step = self._matrices_per_task(fused, length)
            for at in range(first, first + length, step):
                count = min(step, first + length - at)
                start, size = spec.matrices.box(at, count, fused.first_row, fused.count * fused.rows)
                share = spec.matrices.largest_share(size)
                yield replace(
                    fused, start=start, size=size, count=count * fused.count, share=share, local_first=done
                )
                done += count

    def into_buckets(self, tasks: list[Task]) -> Assignment:
        temporaries = self._temporary_bytes(tasks)
        capacity, lookahead, serial_for_budget = self._capacity(tasks, temporaries)
        buckets: list[list[Task]] = []
        wanted = self._wanted(tasks)
        needs, count, largest = _Needs(), 0, 0
        for task in tasks:
            own = self._needs(task)
            # Once each owner has work, a small matrix need not wait for the room that a large one takes.
            limit = (
                min(capacity, wanted)
                if lookahead and buckets and len(buckets[-1]) >= self.ranks
                else capacity
            )
            full = any(needs[key] + need > limit for key, need in own.items())
            if (
                not buckets
                or full
                or count + task.count > (self.pipeline.max_bucket_matrices or float("inf"))
            ):
                buckets.append([])
                needs, count = _Needs(), 0
            buckets[-1].append(task)
            needs.update(own)
            count += task.count
            largest = max(largest, *(needs[key] for key in own))
        # Some slack lets replicas with slightly unequal results share them in one padded all-gather.
        region = _aligned(min(capacity, largest * 5 // 4) if self.copy_axes else largest)
        vectors = _aligned(max((sum(task.vector_numel for task in bucket) for bucket in buckets), default=0))
        lines = _aligned(max(map(self._line_elements, buckets), default=0))
        lookahead = min(lookahead, max(0, len(buckets) - 1))
        slots = min(_slots(lookahead), len(buckets))
        return Assignment(
            buckets=tuple(map(tuple, _smallest_first(buckets) if lookahead else buckets)),
            lookahead=lookahead,
            slots=slots,
            region_elements=region,
            vector_elements=vectors,
            line_elements=lines,
            buffer_bytes=slots * ((2 * region + lines) * self.itemsize + 4 * vectors),
            temporary_bytes=temporaries,
            serial_for_budget=serial_for_budget,
            budget_bytes=int(self.budget),
        )

    def _line_elements(self, bucket: Sequence[Task]) -> int:
        by_shard: Counter[Shape] = Counter()
        for task in bucket:
            by_shard[task.owner[self.copy_axes :]] += task.lines_numel
        return max(by_shard.values())

    def _matrices_per_task(self, one: Task, length: int) -> int:
        """Choose how many adjacent matrices form one task.

        Larger tasks save host time, but they must stay small enough to balance and to fit the budget.
        """
        if length == 1:
            return 1
        fitting = self.budget // 8 // (max(self._needs(one).values()) * self.itemsize)
        balancing = length // (4 * self.ranks) if self.ranks > 1 else length
        return max(1, min(one.batch_limit, fitting, balancing, self.pipeline.max_bucket_matrices or length))

    def _needs(self, task: Task) -> _Needs:
        needs = self._route_needs(task, "there", self.copy_axes, self.sizes)
        if task.work.vector:
            needs["vectors", ()] = task.vector_numel * _ELEMENTS_PER_NUMBER
        if task.work.lines:
            back = way_back(task, self.specs[task.param].matrices, self.copy_axes).task
            needs += self._route_needs(back, "back", 0, self.sizes[self.copy_axes :])
        return needs

    def _route_needs(self, task: Task, way: str, copy_axes: int, sizes: Shape) -> _Needs:
        needs = _Needs({(f"shards {way}", ()): task.share, (f"batches {way}", task.owner): task.padded_numel})
        held, numel = task.share, prod(task.size)
        for axis in range(copy_axes, len(sizes)):
            if self.pipeline.transport == "gather_broadcast":
                needs[f"gathered {way}", task.owner[:axis]] = held * sizes[axis]
            held = min(numel, held * sizes[axis])
            needs[f"hop {axis} {way}", task.owner[: axis + 1]] = held
        return needs

    def _temporary_bytes(self, tasks: Sequence[Task]) -> int:
        counts: Counter[tuple[int, int, Work, Shape]] = Counter()
        workspace = 0
        for task in tasks:
            key = task.rows, task.columns, task.work, task.owner
            counts[key] += task.count
            workspace = max(workspace, min(counts[key], task.batch_limit) * task.work.workspace_bytes)
        elements = min(self.settings.pass_elements, sum(task.share for task in tasks))
        return workspace + elements * PASS_BYTES_PER_ELEMENT

    def _capacity(self, tasks: list[Task], temporaries: int) -> tuple[int, int, bool]:
        """Fit the buckets to the memory budget.

        Return a buffer's elements, how many buckets to gather ahead, and whether the budget rules out
        overlap.
        """
        has_vectors, has_lines = (
            any(task.work.vector for task in tasks),
            any(task.work.lines for task in tasks),
        )
        per_element = (2 + has_lines) * self.itemsize + has_vectors * 4 / _ELEMENTS_PER_NUMBER
        spare = has_vectors * 4 * ALIGNMENT

        def fitting(lookahead: int, room: int) -> int:
            return int((room // _slots(lookahead) - spare) / per_element) // ALIGNMENT * ALIGNMENT

        floor = max((self._need([task]) for task in tasks), default=0)
        # Work for every owner in each bucket matters more than overlap.
        one_each = max(
            floor, self._need(tasks[: min(self.ranks, self.pipeline.max_bucket_matrices or self.ranks)])
        )
        asked = self.pipeline.lookahead if self.pipeline.overlap and self.ranks > 1 else 0
        is_worth_it = asked and len(tasks) > self.ranks and one_each <= _LARGEST_OVERLAPPED_BUCKET * floor
        if is_worth_it and has_default_budget(self.pipeline):
            self.budget = max(
                self.budget, temporaries + _slots(1) * ceil(_aligned(one_each) * per_element + spare)
            )
        room = self.budget - temporaries
        lookahead = next((n for n in range(min(asked, len(tasks)), 0, -1) if fitting(n, room) >= one_each), 0)
        # Half of the budget is left to the matrices that fill the waits, unless it is needed.
        capacity = max(min(self._wanted(tasks), fitting(lookahead, room - self.budget // 2)), one_each)
        return (
            max(floor, min(capacity, fitting(lookahead, room))),
            lookahead,
            asked > 0 == lookahead < len(tasks) - 1,
        )

    def _wanted(self, tasks: Sequence[Task]) -> int:
        """Return the elements that a bucket should have if the budget allows."""
        kernels = self.settings.kernels
        smallest = max(kernels.min_bucket_bytes, kernels.batch_bytes * (self.ranks == 1))
        return max(self._need(tasks) // _BUCKETS_WANTED, smallest // self.itemsize)

    def _need(self, tasks: Sequence[Task]) -> int:
        needs = _Needs()
        for task in tasks:
            needs.update(self._needs(task))
        return max(needs.values(), default=0)


def _slots(lookahead: int) -> int:
    """Count the buckets in flight: `lookahead` being gathered, one being computed and one being scattered."""
    return lookahead + 2 if lookahead else 1


def _aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT) * ALIGNMENT
