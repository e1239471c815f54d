"""A whole step, for one rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace

from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.redistribute.buckets import Bucket, LinesBack, Router
from hyper_parallel.optim.redistribute.hops import IDLE, LINES, VECTORS, Collective, Span
from hyper_parallel.optim.redistribute.lines import way_back
from hyper_parallel.optim.redistribute.owners import Assignment, assign
from hyper_parallel.optim.redistribute.specs import ParamSpec, Settings, Submesh


@dataclass(frozen=True)
class Schedule:
    """The buckets of one submesh. They depend on nothing but that submesh's own parameters."""

    submesh: Submesh
    specs: Mapping[int, ParamSpec]
    assignment: Assignment
    buckets: tuple[Bucket, ...]

    @property
    def scratch_bytes(self) -> int:
        return self.assignment.buffer_bytes + self.assignment.temporary_bytes


@dataclass(frozen=True)
class Plan:
    """Submeshes run in turn, in one order on all ranks, so that no two can wait for each other."""

    schedules: tuple[Schedule, ...]
    filler: Schedule | None
    """Matrices that need no communication, run during the first schedule's waits."""

    @property
    def scratch_bytes(self) -> int:
        """The most that this rank allocates at once."""
        sizes = [schedule.scratch_bytes for schedule in self.schedules]
        if self.filler:
            sizes[0] += self.filler.scratch_bytes
        return max(sizes, default=0)


def make_plan(specs: Mapping[int, ParamSpec], settings: Settings) -> Plan:
    """The plan for the parameters that have gradients, given by their indices."""
    schedules = [_schedule(members, submesh, settings) for submesh, members in by_submesh(specs).items()]
    shared = [schedule for schedule in schedules if schedule.buckets and schedule.submesh.axes]
    local = [schedule for schedule in schedules if schedule.buckets and not schedule.submesh.axes]
    room = shared[0].assignment.budget_bytes if shared and settings.pipeline.overlap else 0
    if shared and local and shared[0].scratch_bytes + local[0].scratch_bytes <= room:
        return Plan(tuple(shared), local[0])
    return Plan((*shared, *local), None)


def by_submesh(specs: Mapping[int, ParamSpec]) -> dict[Submesh, dict[int, ParamSpec]]:
    submeshes: dict[Submesh, dict[int, ParamSpec]] = {}
    for param, spec in specs.items():
        submeshes.setdefault(spec.submesh, {})[param] = spec
    return {submesh: submeshes[submesh] for submesh in sorted(submeshes, key=astuple)}


def _schedule(specs: Mapping[int, ParamSpec], submesh: Submesh, settings: Settings) -> Schedule:
    assignment = assign(specs, submesh, settings)
    router = Router(specs, submesh, settings, assignment.region_elements)
    buckets = [router.route(tasks) for tasks in assignment.buckets]
    buckets = [
        _with_lines(each, router, assignment) if each.tasks[0].work.lines else each for each in buckets
    ]
    return Schedule(submesh, specs, assignment, tuple(map(_with_vectors, buckets)))


def _with_lines(bucket: Bucket, router: Router, assignment: Assignment) -> Bucket:
    """Put the way that `lines.py` describes in the place of the usual way back."""
    copies, specs = router.copies, router.specs
    through_here = [task for task in bucket.tasks if task.owner[copies:] == router.me[copies:]]
    lengths: Counter[Shape] = Counter()
    for task in through_here:
        lengths[task.owner[:copies]] += task.lines_numel
    starts, share = router.share(lengths, Span(LINES, 0, assignment.line_elements), has_vectors=True)
    offsets = {}
    for task in through_here:
        offsets[task] = starts[task.owner[:copies]]
        starts[task.owner[:copies]] += task.lines_numel

    ways = {task: way_back(task, specs[task.param].matrices, copies) for task in bucket.tasks}
    dense = {
        at: replace(specs[task.param], matrices=ways[task].matrices) for at, task in enumerate(bucket.tasks)
    }
    back = Router(dense, replace(router.submesh, copy_axes=()), router.settings, router.region).route(
        [replace(ways[task].task, param=at) for at, task in enumerate(bucket.tasks)]
    )
    # Whole results are read where they arrive. Lines are first spread out, into the other region.
    pieces = [replace(p, task=bucket.tasks[p.param]) for each in back.passes for p in each.pieces]
    pieces = [piece for piece in pieces if ways[piece.task].dim is None]
    pieces += [
        replace(p, region=1) for each in bucket.passes for p in each.pieces if ways[p.task].dim is not None
    ]
    lines = LinesBack(offsets, ways, back, router.passes(pieces))
    return replace(bucket, scatter=(*share, *(back.scatter or [IDLE])), lines=lines)


def _with_vectors(bucket: Bucket) -> Bucket:
    """They are summed along each axis that the results travel on."""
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
