"""Plans how a result that is only some rows or columns ("lines") returns from its owner, as in Dion2.

The host cannot know which lines were chosen without waiting for the device, so all sizes are fixed in
advance. The lines first go to the ranks that hold the owner's shard in the other replicas. Each of those then
scatters them within its replica. A rank receives its part of every chosen line, since any of them might be
its own. If it holds fewer lines than were chosen, it receives its own lines instead, with zeros for those
that were not chosen.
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
    """Describes a result of only some rows or columns as a dense tensor, which the usual scatter can send."""

    matrices: Matrices
    task: Task
    dim: int | None
    """The dim along which the tensor holds the chosen lines, repeated for each rank. None if the tensor is
    the full-sized result, zeros included."""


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
    """Return the layout of a tensor of only the selected rows or columns, and the dim that indexes them.

    Return None if the parameter's layout does not allow that, or if it would save no bytes.
    """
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
