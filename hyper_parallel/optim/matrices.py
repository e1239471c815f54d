"""How a parameter is read as matrices: which of its dims are the stack, the rows and the columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod

from hyper_parallel.layout import Block, Layout, unflatten
from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.checks import check_count


def padded(size: int) -> int:
    """Round up to a multiple of 16. A matmul of such sizes gives the same bits whatever the batch size."""
    return -(-size // 16) * 16


@dataclass(frozen=True, kw_only=True)
class MatrixView:
    """Says which matrices a parameter holds. Put it under the key `"view"` of a parameter group.

    By default 2 dims are a matrix, 3 a stack of matrices, and more a convolution: (out, everything else).
    """

    split: tuple[int, ...] = ()
    """The numbers of rows (outputs) of fused matrices, such as (q, k, v), (gate, up) or each head's."""
    transposed: bool = False
    """Whether the weight is stored as (in, out), as in GPT-2's `Conv1D` and in transposed convolutions."""
    convolution: bool = False
    """Whether a weight of 3 dims is a `Conv1d`'s, and not a stack of matrices."""
    flat_shape: tuple[int, ...] | None = None
    """The original shape of a parameter that was flattened to 1-D and then padded."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "split", tuple(self.split))
        if self.flat_shape is not None:
            object.__setattr__(self, "flat_shape", tuple(self.flat_shape))
        for size in (*self.split, *(self.flat_shape or ())):
            check_count("Each size in a MatrixView", size, 1)


def check_table(shape: Sequence[int], view: MatrixView) -> None:
    """Raise `ValueError` unless the parameter is one 2-D matrix, as the Sinkhorn rule needs.

    The caller adds the parameter's name.
    """
    if len(shape) != 2 or view.split or view.flat_shape:
        found = f"its shape is {tuple(shape)}" if len(shape) != 2 else "its view splits it"
        raise ValueError(f"Sinkhorn takes one table of 2 dims, such as an embedding, but {found}")


@dataclass(frozen=True)
class Matrices:
    """One sharded parameter read as matrices: which dims are the stack, the rows and the columns.

    Raises `ValueError` if the view does not fit the layout's shape.
    """

    layout: Layout
    view: MatrixView

    def __post_init__(self) -> None:
        stored, view = self.layout.shape, self.view
        if view.flat_shape is not None and (len(stored) != 1 or stored[0] < prod(view.flat_shape)):
            raise ValueError(f"its shape {stored} is not that of a flattened {view.flat_shape} tensor")
        if len(self.shape) < 2:
            raise ValueError(
                f"its shape {self.shape} is not that of a matrix. Put it in a group with use_muon=False, "
                "as muon_param_groups(model) does"
            )
        if view.split and sum(view.split) != self.rows:
            raise ValueError(
                f"its view splits {sum(view.split)} rows as {view.split}, but it has {self.rows}"
            )

    @property
    def shape(self) -> Shape:
        return self.layout.shape if self.view.flat_shape is None else self.view.flat_shape

    @property
    def stacked(self) -> bool:
        return len(self.shape) == 3 and not self.view.convolution

    @property
    def row_dim(self) -> int:
        return self.stacked + self.view.transposed

    @property
    def rows(self) -> int:
        """The number of rows of all fused matrices together."""
        return self.shape[self.row_dim]

    @property
    def columns(self) -> int:
        return prod(n for dim, n in enumerate(self.shape) if dim >= self.stacked and dim != self.row_dim)

    @property
    def stack_axes(self) -> tuple[int, ...]:
        """The mesh axes that shard a stack of matrices, such as experts, on dim 0, and so cut no matrix."""
        if not self.stacked or self.view.flat_shape is not None:
            return ()
        return tuple(axis for axis, split in enumerate(self.layout.splits) if split and split.dim == 0)

    @cached_property
    def row_axes(self) -> tuple[int, ...]:
        """The mesh axes that shard the rows only between fused matrices, and so keep each head whole."""
        if len(self.view.split) < 2 or self.view.flat_shape is not None:
            return ()
        return self.layout.axes_cutting_only_at(self.row_dim, {*accumulate(self.view.split, initial=0)})

    @property
    def local_axes(self) -> tuple[int, ...]:
        return self.stack_axes + self.row_axes

    def row_parts(self, coordinate: Shape) -> list[tuple[int, int]]:
        """Return (first row, rows) of each fused matrix that the rank at `coordinate` helps to update."""
        sizes = self.view.split or (self.rows,)
        parts = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
        if not self.row_axes:
            return parts
        runs = self.layout.runs(self.row_dim, coordinate, cuts=len(self.row_axes))
        return [part for part in parts if any(start <= part[0] < start + length for start, length in runs)]

    def state_shape(self, coordinate: Shape) -> tuple[int, int]:
        """Return the local shape of a state that has one number for each row: (matrices, rows)."""
        return sum(n for _, n in self.stack_runs(coordinate)), sum(n for _, n in self.row_parts(coordinate))

    def stack_runs(self, coordinate: Shape) -> list[tuple[int, int]]:
        """Return the (first, count) ranges of stacked matrices that the rank at `coordinate` helps update."""
        if self.stack_axes:
            return self.layout.runs(0, coordinate)
        return [(0, self.shape[0] if self.stacked else 1)]

    def box(self, first: int, count: int, first_row: int, rows: int) -> tuple[Shape, Shape]:
        """Return (start, size) of the parameter's slice with these rows of these matrices of the stack."""
        start, size = [0] * len(self.shape), list(self.shape)
        if self.stacked:
            start[0], size[0] = first, count
        start[self.row_dim], size[self.row_dim] = first_row, rows
        return tuple(start), tuple(size)

    def batch_strides(self, rows: int) -> Shape:
        """Return the stride of each of the parameter's dims in a padded (matrices, rows, columns) batch."""
        strides, step = [padded(rows) * padded(self.columns)] * len(self.shape), 1
        strides[self.row_dim] = padded(self.columns)
        for dim in reversed(range(self.stacked, len(self.shape))):
            if dim != self.row_dim:
                strides[dim], step = step, step * self.shape[dim]
        return tuple(strides)

    def line_strides(self, of_rows: bool, rows: int, length: int) -> Shape:
        """Return strides that broadcast one number for each row, or else each column, over the parameter.

        The numbers are the leading columns of a (matrices, `length`) tensor.
        """
        strides = [0 if of_rows else stride for stride in self.batch_strides(rows)]
        strides[self.row_dim] = int(of_rows)
        if self.stacked:
            strides[0] = length
        return tuple(strides)

    def blocks(self, coordinate: Shape) -> list[Block]:
        """Return the slices that the rank at `coordinate` holds, without a flat shard's padding."""
        blocks = self.layout.blocks(coordinate)
        if self.view.flat_shape is None:
            return blocks
        return [part for block in blocks for part in unflatten(block, self.shape)]

    def largest_share(self, size: Shape) -> int:
        """Return an upper bound on the elements that one rank holds of a parameter slice of shape `size`."""
        largest = self.layout.largest_local_shape
        if self.view.flat_shape is not None:
            return min(prod(size), largest[0])
        return prod(map(min, size, largest))
