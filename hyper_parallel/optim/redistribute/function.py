"""What the caller provides: a description of each parameter, and the function to run on its matrices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Protocol

import torch

from hyper_parallel.layout.blocks import Block, Shape
from hyper_parallel.optim.matrices import Matrices, padded


class Lines(NamedTuple):
    """Describes a result that is zero except in `count` rows or columns ("lines"), as in Dion2.

    Only those are sent back to the shards.
    """

    are_rows: bool
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Work:
    """The cost and the outputs of a `MatrixFunction` for one matrix shape.

    Only matrices with equal `Work` are batched together.
    """

    flops: int
    workspace_bytes: int = 0
    """The bytes that `compute` allocates for each matrix."""
    vector: int = 0
    """The length of each matrix's "vector": fp32 numbers that its owner sends to every rank that holds a part
    of the matrix, such as NorMuon's row statistics."""
    lines: Lines | None = None
    """Set if the result is only some lines. The vector then starts with one number for each row or column:
    its position among the chosen ones, counted from 1, or 0 if it was not chosen."""
    method: Hashable = None
    """Any value that `compute` needs for this shape. The planner only compares it."""


WorkOf = Callable[[int, int], Work]
"""Returns the `Work` for a matrix of (rows, columns). It must be hashable, and equal on all ranks."""


@dataclass(frozen=True)
class Submesh:
    """The ranks that share the work on some matrices: this rank and its peers along `axes` of a mesh."""

    mesh: int = 0
    split_axes: Shape = ()
    """The mesh axes that shard the matrices, in the order in which pieces travel to their owner."""
    copy_axes: Shape = ()
    """The mesh axes that replicate the matrices."""

    @property
    def axes(self) -> Shape:
        return self.copy_axes + self.split_axes


@dataclass(frozen=True)
class ParamSpec:
    """What the planner needs to know about one parameter, on the rank at `coordinate` of its mesh."""

    matrices: Matrices
    work: WorkOf
    coordinate: Shape = ()
    mesh: int = 0
    """The index of the parameter's mesh. Ranks number the meshes that they share in the same order."""
    group: int = 0
    """Parameters of one group share their hyperparameters, and so their foreach kernels."""

    @property
    def submesh(self) -> Submesh:
        layout = self.matrices.layout
        axes = [a for a, n in enumerate(layout.mesh_shape) if n > 1 and a not in self.matrices.local_axes]
        if not axes:
            return Submesh()
        # The last axis goes first: it is the one within a node.
        split_axes = tuple(axis for axis in reversed(axes) if layout.splits[axis])
        return Submesh(self.mesh, split_axes, tuple(axis for axis in axes if not layout.splits[axis]))


@dataclass(frozen=True)
class Task:
    """One or more equally shaped matrices of one parameter, which one rank (their owner) computes.

    They are the slice of shape `size` at `start` in the unsharded parameter.
    """

    param: int
    start: Shape
    size: Shape
    count: int
    rows: int
    columns: int
    work: Work
    batch_limit: int
    """The most matrices of this shape that are computed in one batch."""
    share: int
    """The most elements of this task that any one rank holds."""
    first_row: int = 0
    local_first: int = 0
    """The index of the task's first matrix, among those of the stack that this submesh holds."""
    local_row: int = 0
    """The index of the task's first row, among the rows that this submesh holds."""
    owner: Shape = ()
    """The owner's coordinates along the submesh's `axes`."""

    @property
    def flops(self) -> int:
        return self.count * self.work.flops

    @property
    def padded_numel(self) -> int:
        return self.count * padded(self.rows) * padded(self.columns)

    @property
    def vector_numel(self) -> int:
        return self.count * self.work.vector

    @property
    def lines_shape(self) -> Shape:
        """The shape of the task's result, where that is only some rows or columns."""
        lines = self.work.lines
        assert lines is not None
        return (
            (self.count, lines.count, self.columns)
            if lines.are_rows
            else (self.count, self.rows, lines.count)
        )

    @property
    def lines_numel(self) -> int:
        return prod(self.lines_shape) if self.work.lines else 0


@dataclass(frozen=True)
class Parts:
    """Slices of this rank's shards for one foreach call. They share a parameter group and a matrix shape."""

    params: list[int]
    blocks: list[Block]
    wire: list[torch.Tensor]
    """Each block's view in the communication buffer, which holds its input and later its result."""
    rows: int
    columns: int
    is_sent: bool = True
    """Whether the blocks are sent. They are not if the owner is in another replica, which has its own."""
    places: Sequence[torch.Tensor] = ()
    """Each block's part of the vector, shaped to broadcast over it. Empty unless the result is lines."""


@dataclass(frozen=True)
class Batch:
    """Whole (out, in) matrices, gathered on the rank that computes them, zero-padded to multiples of 16."""

    tasks: tuple[Task, ...]
    matrices: torch.Tensor
    spare: torch.Tensor
    """A scratch tensor of the same shape as `matrices`."""
    vectors: torch.Tensor
    """The vectors that `compute` fills in, one row for each matrix. They start as zeros."""
    lines: torch.Tensor | None
    """Where `compute` writes a result that is only some rows or columns."""


class MatrixFunction(Protocol):
    """A function of whole matrices, such as Muon's update, in the stages that `Runner` calls.

    No method may communicate. A `param` is a key of the `specs` given to `Runner.run`.
    """

    ranges: Mapping[str, str]
    """The profiler's names for the stages gather, compute, scatter and finish."""

    def prepare(self, parts: Parts) -> None:
        """Write this rank's slices of the input to the send buffers `parts.wire`, if `parts.is_sent`."""

    def prepared(self, param: int) -> None:
        """Called once all of this rank's slices of `param` have been through `prepare`."""

    def compute(self, batch: Batch) -> None:
        """Apply the function to `batch.matrices` in place, on the rank that has gathered them.

        A result of only some rows or columns goes to `batch.lines` instead. Per-row or per-column numbers for
        the other ranks go to `batch.vectors`.
        """

    def take_vectors(self, task: Task, vectors: torch.Tensor) -> None:
        """Receive what `compute` wrote to `batch.vectors` for `task`, such as NorMuon's row statistics.

        It is called on every rank that shares these matrices, unless `task.work.vector` is 0.
        """

    def finish(self, parts: Parts) -> None:
        """Apply the result, which has arrived in `parts.wire`, to this rank's shards."""

    def finished(self, param: int) -> None: ...
