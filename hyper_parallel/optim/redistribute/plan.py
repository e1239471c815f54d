"""One rank's plan for a whole step, and a summary of its cost. Neither needs a process group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import product
from math import prod
from operator import mul

from torch.distributed.tensor import Placement

from hyper_parallel.layout import Layout
from hyper_parallel.layout.blocks import Shape, contiguous_strides
from hyper_parallel.optim.matrices import Matrices, MatrixView
from hyper_parallel.optim.redistribute.function import ParamSpec, Submesh, WorkOf
from hyper_parallel.optim.redistribute.options import Settings
from hyper_parallel.optim.redistribute.owners import Assignment, assign, owned_tasks
from hyper_parallel.optim.redistribute.routes import (
    VECTORS,
    Bucket,
    Collective,
    Router,
)


@dataclass(frozen=True)
class Schedule:
    """The plan to gather, orthogonalize and scatter the matrices that are sharded over one set of ranks.

    It gives each matrix an owner and a bucket. Parameters on other sets of ranks do not change it.
    """

    submesh: Submesh
    specs: Mapping[int, ParamSpec]
    assignment: Assignment
    buckets: tuple[Bucket, ...]

    @property
    def scratch_bytes(self) -> int:
        return self.assignment.buffer_bytes + self.assignment.temporary_bytes


@dataclass(frozen=True)
class Plan:
    """This rank's plan for one step, with a `Schedule` for each set of ranks that it shares matrices with.

    The schedules run in the same order on all ranks, so that none can deadlock.
    """

    schedules: tuple[Schedule, ...]
    filler: Schedule | None
    """The matrices that need no communication. They are computed while the first schedule waits."""

    @property
    def scratch_bytes(self) -> int:
        """The most bytes that this rank allocates at once."""
        sizes = [schedule.scratch_bytes for schedule in self.schedules]
        if self.filler:
            sizes[0] += self.filler.scratch_bytes
        return max(sizes, default=0)


def make_plan(specs: Mapping[int, ParamSpec], settings: Settings) -> Plan:
    """Plan a step. `specs` has the parameters that have gradients, by their indices."""
    schedules = [_schedule(members, submesh, settings) for submesh, members in _by_submesh(specs).items()]
    shared = [schedule for schedule in schedules if schedule.buckets and schedule.submesh.axes]
    local = [schedule for schedule in schedules if schedule.buckets and not schedule.submesh.axes]
    room = shared[0].assignment.budget_bytes if shared and settings.pipeline.overlap else 0
    if shared and local and shared[0].scratch_bytes + local[0].scratch_bytes <= room:
        return Plan(tuple(shared), local[0])
    return Plan((*shared, *local), None)


def _by_submesh(specs: Mapping[int, ParamSpec]) -> dict[Submesh, dict[int, ParamSpec]]:
    submeshes: dict[Submesh, dict[int, ParamSpec]] = {}
    for param, spec in specs.items():
        submeshes.setdefault(spec.submesh, {})[param] = spec
    return {submesh: submeshes[submesh] for submesh in sorted(submeshes, key=astuple)}


def _schedule(specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings) -> Schedule:
    assignment = assign(specs, submesh, settings)
    router = Router(specs, submesh, settings, assignment)
    return Schedule(submesh, specs, assignment, tuple(map(router.route, assignment.buckets)))


@dataclass(frozen=True)
class AxisTraffic:
    """The collectives that one rank launches, and the bytes that it sends, on one mesh axis in a step."""

    collectives: int
    bytes_sent: int
    """The bytes sent to other ranks. On an axis of n ranks, that is an all-to-all's splits for them, n - 1
    times the input of an all-gather or a broadcast, and 2 (n - 1) / n times an all-reduce's."""


@dataclass(frozen=True)
class PlanSummary:
    flops_by_rank: tuple[int, ...]
    """The work of every rank, in the mesh's row-major order."""
    buckets: int
    serial: bool
    """Whether the step overlaps none of its communication."""
    serial_for_budget: bool
    """Whether overlap was asked for, but does not fit `memory_budget_bytes`."""
    scratch_bytes: int
    budget_bytes: int
    traffic: Mapping[str, AxisTraffic]

    @property
    def imbalance(self) -> float:
        """The busiest rank's FLOPs divided by the mean of all ranks."""
        total = sum(self.flops_by_rank)
        return max(self.flops_by_rank) * len(self.flops_by_rank) / total if total else 1.0

    @property
    def idle_ranks(self) -> int:
        return self.flops_by_rank.count(0)


def summarize_plan(
    params: Sequence[tuple[Sequence[int], Mapping[str, Placement], MatrixView]],
    mesh: Mapping[str, int],
    settings: Settings,
    work: WorkOf,
    rank: int = 0,
) -> PlanSummary:
    """Return the FLOPs, memory and traffic of a step on `rank`, without any process group.

    Each of `params` is (shape, placements by axis name, view). A parameter's mesh is the axes that its
    placements name, so `{}` is a plain tensor.
    """
    names, sizes = list(mesh), tuple(mesh.values())
    strides = contiguous_strides(sizes)
    coordinate = tuple(rank // stride % size for stride, size in zip(strides, sizes, strict=True))
    meshes: list[Shape] = []
    specs = {}
    for index, (shape, placements, view) in enumerate(params):
        axes = tuple(sorted(map(names.index, placements)))
        layout = Layout.from_placements(shape, [sizes[a] for a in axes], [placements[names[a]] for a in axes])
        if axes not in meshes:
            meshes.append(axes)
        at = tuple(coordinate[axis] for axis in axes)
        specs[index] = ParamSpec(Matrices(layout, view), work, at, meshes.index(axes))

    plan = make_plan(specs, settings)
    shared = [schedule for schedule in plan.schedules if schedule.submesh.axes]
    calls: Counter[int] = Counter()
    sent: Counter[int] = Counter()
    for schedule in shared:
        for hop in (hop for bucket in schedule.buckets for hop in bucket.gather + bucket.scatter):
            for call in hop.calls:
                axis = meshes[schedule.submesh.mesh][call.axis]
                itemsize = 4 if call.output.region == VECTORS else settings.dtype.itemsize
                calls[axis] += 1
                sent[axis] += _bytes_sent(call, itemsize, sizes[axis], coordinate[axis])
    return PlanSummary(
        flops_by_rank=_flops_by_rank(specs, meshes, sizes, settings),
        buckets=sum(len(schedule.buckets) for schedule in (*plan.schedules, plan.filler) if schedule),
        serial=not any(schedule.assignment.lookahead for schedule in shared),
        serial_for_budget=any(schedule.assignment.serial_for_budget for schedule in shared),
        scratch_bytes=plan.scratch_bytes,
        budget_bytes=max(
            [int(settings.pipeline.memory_budget_bytes), *(s.assignment.budget_bytes for s in shared)]
        ),
        traffic={name: AxisTraffic(calls[axis], sent[axis]) for axis, name in enumerate(names)},
    )


def _bytes_sent(call: Collective, itemsize: int, members: int, member: int) -> int:
    size = (call.input or call.output).length * itemsize
    if call.kind == "all_to_all":
        return size - call.input_splits[member] * itemsize
    if call.kind == "all_reduce":
        return 2 * size * (members - 1) // members
    return size * (members - 1) if call.kind == "all_gather" or call.source == member else 0


def _flops_by_rank(
    specs: Mapping[int, ParamSpec], meshes: Sequence[Shape], sizes: Shape, settings: Settings
) -> tuple[int, ...]:
    flops, strides = [0] * prod(sizes), contiguous_strides(sizes)
    for submesh, members in _by_submesh(specs).items():
        axes = [meshes[submesh.mesh][axis] for axis in submesh.axes]
        submesh_strides = [strides[axis] for axis in axes]
        # There is one such submesh at each coordinate of the other axes. Those with equal amounts of work
        # split it alike, so each split is computed once.
        kinds = {(spec.matrices, spec.mesh) for spec in members.values()}
        known: dict[tuple[Shape, ...], Counter[int]] = {}
        for corner in product(*(range(1 if axis in axes else size) for axis, size in enumerate(sizes))):
            at = [tuple(corner[axis] for axis in mesh) for mesh in meshes]
            if (key := tuple(_amounts(matrices, at[mesh]) for matrices, mesh in kinds)) not in known:
                seen = {index: replace(spec, coordinate=at[spec.mesh]) for index, spec in members.items()}
                known[key] = Counter()
                for task in owned_tasks(seen, submesh, settings):
                    known[key][sum(map(mul, task.owner, submesh_strides))] += task.flops
            for offset, work in known[key].items():
                flops[sum(map(mul, corner, strides)) + offset] += work
    return tuple(flops)


def _amounts(matrices: Matrices, coordinate: Shape) -> Shape:
    """Return a key that is equal for coordinates that hold equally many matrices of equal shapes."""
    return (
        *(rows for _, rows in matrices.row_parts(coordinate)),
        0,
        *(n for _, n in matrices.stack_runs(coordinate)),
    )
