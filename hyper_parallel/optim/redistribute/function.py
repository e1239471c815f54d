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
    """A result that is zero but for `count` rows, or columns. Only those travel back."""

    are_rows: bool
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Work:
    """What the function does to one shape of matrix. Matrices of equal work are computed in batches."""

    flops: int
    workspace_bytes: int = 0
    """What `compute` allocates for each matrix."""
    vector: int = 0
    """How many fp32 numbers for each matrix go from its owner to all who hold a part of it."""
    lines: Lines | None = None
    """If given, the vector starts with each row's or column's place among those chosen, from 1, or else 0."""
    method: Hashable = None
    """The function's own."""


WorkOf = Callable[[int, int], Work]
"""By rows and columns. It is hashable, and equal on all ranks."""


@dataclass(frozen=True)
class Submesh:
    """The ranks that share the work on some matrices: those along `axes` of a mesh, through this rank."""

    mesh: int = 0
    split_axes: Shape = ()
    """Axes that cut the matrices, in the order in which pieces travel to their owner."""
    copy_axes: Shape = ()
    """Axes that replicate them."""

    @property
    def axes(self) -> Shape:
        return self.copy_axes + self.split_axes


@dataclass(frozen=True)
class ParamSpec:
    """One parameter, seen from one rank."""

    matrices: Matrices
    work: WorkOf
    coordinate: Shape = ()
    mesh: int = 0
    """Tells meshes apart. Every rank numbers the meshes that it shares with another in the same order."""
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
    """Some equal matrices of one parameter, with one owner: `size` elements from `start`."""

    param: int
    start: Shape
    size: Shape
    count: int
    rows: int
    columns: int
    work: Work
    batch_limit: int
    share: int
    """No rank holds more of its elements than this."""
    first_row: int = 0
    local_first: int = 0
    """Its place among the matrices of the stack that its submesh has."""
    local_row: int = 0
    """Likewise among the rows."""
    owner: Shape = ()
    """Coordinates along the submesh's `axes`."""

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
        """Of its result, if that is some lines."""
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
    """Blocks of this rank's shards, of one group and one shape of matrix, for one foreach kernel."""

    params: list[int]
    blocks: list[Block]
    wire: list[torch.Tensor]
    """Where each block's input leaves from, or its result has arrived."""
    rows: int
    columns: int
    is_sent: bool = True
    """False where the owner is in another replica, which has these blocks itself."""
    places: Sequence[torch.Tensor] = ()
    """If the result is some lines: each block's part of the vector, shaped to broadcast over it."""


@dataclass(frozen=True)
class Batch:
    """Whole (out, in) matrices on their owner, zero-padded to multiples of 16."""

    tasks: tuple[Task, ...]
    matrices: torch.Tensor
    spare: torch.Tensor
    """Scratch of the same shape."""
    vectors: torch.Tensor
    """One row for each matrix, zeros at first."""
    lines: torch.Tensor | None


class MatrixFunction(Protocol):
    """Parameters are named by their keys in the specs. No method may communicate."""

    ranges: Mapping[str, str]
    """The profiler's names for the stages gather, compute, scatter and finish."""

    def prepare(self, parts: Parts) -> None:
        """On each rank's shards: write the input to the wire, if it `is_sent`."""

    def prepared(self, param: int) -> None:
        """All of this rank's blocks of `param` have been through `prepare`."""

    def compute(self, batch: Batch) -> None:
        """On the owner: leave the result in `matrices`, or else in `lines`, and fill in `vectors`."""

    def take_vectors(self, task: Task, vectors: torch.Tensor) -> None:
        """On each rank of the submesh, if the work has any."""

    def finish(self, parts: Parts) -> None:
        """On each rank's shards, with the result on the wire."""

    def finished(self, param: int) -> None: ...
