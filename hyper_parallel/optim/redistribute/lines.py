"""The way back of a result that is only some rows or columns of its matrix.

The host cannot know which lines were chosen without waiting for the device, so all sizes are fixed before.
The lines first cross the replicas as they are, between ranks of equal shard. Each of those then scatters
within its replica. A rank gets its part of every chosen line, since any might be its own, unless it holds
fewer lines than were chosen: then it gets its own lines, with zeros.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from hyper_parallel.layout import Layout, Split
from hyper_parallel.optim.matrices import Matrices, MatrixView
from hyper_parallel.optim.redistribute.function import Lines, Task, Work


@dataclass(frozen=True)
class WayBack:
    """A task's result as a dense tensor, which is scattered as any other."""

    matrices: Matrices
    task: Task
    dim: int | None
    """The dim along which it holds the chosen lines, once for each rank. None if it is the whole result."""


def way_back(task: Task, matrices: Matrices, copy_axes: int) -> WayBack:
    lines = task.work.lines
    assert lines is not None
    task = replace(task, owner=task.owner[copy_axes:], work=Work(0))
    if (found := _of_lines(matrices, lines, task.rows if lines.are_rows else task.columns)) is None:
        return WayBack(matrices, task, None)
    compact, dim = found
    start, size = list(task.start), list(task.size)
    start[dim], size[dim] = 0, compact.shape[dim]
    task = replace(task, rows=size[dim]) if lines.are_rows else replace(task, columns=size[dim])
    task = replace(task, start=tuple(start), size=tuple(size), share=compact.largest_share(tuple(size)))
    return WayBack(compact, task, dim)


@lru_cache(maxsize=1024)
def _of_lines(matrices: Matrices, lines: Lines, among: int) -> tuple[Matrices, int] | None:
    layout, view = matrices.layout, matrices.view
    if view.flat_shape is not None or len(layout.shape) != 2 + matrices.stacked:
        return None
    dim = matrices.stacked + (view.transposed == lines.are_rows)
    is_one_block = all(layout.holds_one_run(other) for other in range(len(layout.shape)) if other != dim)
    if not is_one_block or lines.count >= min(among, layout.largest_local_shape[dim]):
        return None
    cutting = [axis for axis, split in enumerate(layout.splits) if split and split.dim == dim]
    shared = [axis for axis in cutting if axis not in matrices.local_axes]
    splits = [
        Split(dim) if axis in shared else None if axis in cutting else split
        for axis, split in enumerate(layout.splits)
    ]
    shape = list(layout.shape)
    shape[dim] = lines.count * prod(layout.mesh_shape[axis] for axis in shared)
    compact = Layout(tuple(shape), layout.mesh_shape, tuple(splits))
    return Matrices(compact, MatrixView(transposed=view.transposed)), dim
