"""Sinkhorn, for embeddings and heads: the momentum's rows and columns are scaled to one norm in turn.

    u as in Muon. Rows of u whose norm is at most 1e-3 of the mean row norm become zero.
    11 times, starting with rows: u <- u / (the norms of its rows, or of its columns, + 1e-20)
    W <- W - 0.18 η √columns u

A table is too large for one owner, so this runs on the shards. Only a factor for each row and column is kept:
each pass makes u anew, a few rows at a time, so that a step needs no copy of the table.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.layout import Layout
from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.elementwise import updating
from hyper_parallel.optim.hyperparameters import Hyperparameters, common, number
from hyper_parallel.optim.muon.rule import MOMENTUM
from hyper_parallel.optim.params import Param
from hyper_parallel.optim.state import MASTER
from hyper_parallel.platform.lookup import platform_for
from hyper_parallel.platform.transfers import upload

_COLUMN_ROUNDS = 5
_EPS, _QUIET_ROW, _RMS = 1e-20, 1e-3, 0.18
# A line of zeros is divided by _EPS in every round, and its factor must stay finite.
_LARGEST_FACTOR = 1e30


@dataclass(frozen=True)
class SinkhornHyperparameters(Hyperparameters):
    momentum: float
    nesterov: bool

    @classmethod
    def of(cls, group: dict[str, Any]) -> SinkhornHyperparameters:
        if group["use_muon"]:
            raise ValueError("A group has both sinkhorn=True and use_muon=True. Choose one.")
        return cls(*common(group), number("momentum", group["momentum"]), bool(group["nesterov"]))


class Axes(NamedTuple):
    """The mesh axes that shard a Sinkhorn parameter's rows, that shard its columns, and that replicate it."""

    rows: Shape
    columns: Shape
    copies: Shape

    @classmethod
    def of(cls, layout: Layout, transposed: bool) -> Axes:
        splits = [(axis, split) for axis, split in enumerate(layout.splits) if layout.mesh_shape[axis] > 1]
        rows, columns = (
            tuple(axis for axis, split in splits if split and split.dim == dim)
            for dim in (int(transposed), int(not transposed))
        )
        return cls(rows, columns, tuple(axis for axis, split in splits if not split and rows + columns))


def all_reduce_sizes(tables: Sequence[tuple[Axes, int, int]], axis: int) -> list[int]:
    """Return the length of each fp32 all-reduce of a Sinkhorn step on `axis`, for `hyper-parallel plan`.

    `tables` has the axes, local rows and local columns of each Sinkhorn parameter on the mesh.
    """
    row_norms = sum(rows for axes, rows, _ in tables if axis in axes.columns)
    column_norms = sum(columns for axes, _, columns in tables if axis in axes.rows)
    means = sum(axis in axes.rows for axes, *_ in tables)
    factors = sum(rows + columns for axes, rows, columns in tables if axis in axes.copies)
    return [size for size in (row_norms, means, *[column_norms, row_norms] * _COLUMN_ROUNDS, factors) if size]


class Table:
    """This rank's shard of an embedding or head during a Sinkhorn step, seen as (rows, columns).

    It accumulates a scale factor for each row and column, so that the update is never stored whole.
    """

    def __init__(
        self, param: Param, hyper: SinkhornHyperparameters, state: dict[str, Any], limit: int
    ) -> None:
        self.param, self.hyper, transposed = param, hyper, param.view.transposed
        self.axes, self.shape = Axes.of(param.layout, transposed), param.shape[:: -1 if transposed else 1]
        whole = (param.tensor, param.local_grad, state[MOMENTUM], state.get(MASTER))
        self._weight, self._grad, self._momentum, *self._master = (
            local_tensor(each).T if transposed else local_tensor(each) for each in whole if each is not None
        )
        rows, columns = self._momentum.shape
        self.row_factors, self.column_factors = self._momentum.new_ones(rows + columns).split([rows, columns])
        step = max(1, limit // max(1, columns))
        self._slices = [slice(at, at + step) for at in range(0, rows, step)]

    def move_momentum(self) -> torch.Tensor:
        """Update the momentum, and return each row's local sum of squares of the unscaled update."""
        squares = torch.empty_like(self.row_factors)
        for rows in self._slices:
            grad = self._grad[rows].to(self._momentum.dtype)
            momentum = self._momentum[rows].lerp_(grad, 1 - self.hyper.momentum)
            u = torch.lerp(grad, momentum, self.hyper.momentum) if self.hyper.nesterov else momentum
            torch.linalg.vector_norm(u, dim=1, out=squares[rows])
        return squares.square_()

    def row_squares(self) -> torch.Tensor:
        squares = torch.empty_like(self.row_factors)
        for rows, u in self._balanced(False):
            torch.linalg.vector_norm(u, dim=1, out=squares[rows])
        return squares.square_()

    def column_squares(self, after_rows: bool) -> torch.Tensor:
        squares = torch.zeros_like(self.column_factors)
        for _, u in self._balanced(after_rows):
            squares.add_(u.square_().sum(0))
        return squares

    def update(self) -> None:
        for rows, u in self._balanced(True):
            with updating([self._weight[rows]], [self._master[0][rows] if self._master else None]) as (
                weight,
            ):
                if decay := self.hyper.lr * self.hyper.weight_decay:
                    weight.mul_(1 - decay)
                weight.add_(u, alpha=-_RMS * self.hyper.lr * sqrt(self.shape[1]))

    def _balanced(self, after_rows: bool) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield the update, a few rows at a time: the momentum times the current row and column factors.

        With `after_rows`, and if the columns are not sharded, it also normalises the rows, which saves a
        pass.
        """
        for rows in self._slices:
            momentum, factors = self._momentum[rows], self.row_factors[rows].unsqueeze(1)
            if self.hyper.nesterov:
                u = torch.lerp(self._grad[rows].to(momentum.dtype), momentum, self.hyper.momentum).mul_(
                    factors
                )
            else:
                u = momentum * factors
            u.mul_(self.column_factors)
            if after_rows and not self.axes.columns:
                norms = torch.linalg.vector_norm(u, dim=1, keepdim=True).add_(_EPS)
                u.div_(norms)
                factors.div_(norms)
            yield rows, u


def step_sinkhorn(tables: Sequence[Table]) -> None:
    """Apply the Sinkhorn update to embeddings and heads of one mesh and device, with shared all-reduces."""
    groups, device = tables[0].param.ranks.groups, tables[0].param.work_device

    def reduced(vectors: list[torch.Tensor], axes: list[Shape], op: Any = "sum") -> list[torch.Tensor]:
        for axis, group in enumerate(groups):
            parts = [vector for vector, along in zip(vectors, axes, strict=True) if axis in along]
            _all_reduce(parts, group, op, device)
        return vectors

    cut_rows, cut_columns = [t.axes.rows for t in tables], [t.axes.columns for t in tables]
    norms = [each.sqrt_() for each in reduced([table.move_momentum() for table in tables], cut_columns)]
    totals = reduced([each.sum(0, keepdim=True) for each in norms], cut_rows)
    for table, norm, total in zip(tables, norms, totals, strict=True):
        table.row_factors.div_(norm + _EPS).masked_fill_(
            norm <= total * (_QUIET_ROW / max(1, table.shape[0])), 0
        )
    shared = [table for table in tables if table.axes.columns]
    for done in range(_COLUMN_ROUNDS):
        squares = reduced([table.column_squares(after_rows=done > 0) for table in tables], cut_rows)
        _divide([table.column_factors for table in tables], squares)
        squares = reduced([table.row_squares() for table in shared], [table.axes.columns for table in shared])
        _divide([table.row_factors for table in shared], squares)
    # Replicas' sums may differ in the last bit, and their weights would then drift apart.
    factors = [each for table in tables for each in (table.row_factors, table.column_factors)]
    reduced(factors, [table.axes.copies for table in tables for _ in range(2)], "max")
    for table in tables:
        table.update()


def _divide(factors: list[torch.Tensor], squares: list[torch.Tensor]) -> None:
    for factor, square in zip(factors, squares, strict=True):
        factor.div_(square.sqrt_().add_(_EPS)).clamp_(max=_LARGEST_FACTOR)


def _all_reduce(vectors: list[torch.Tensor], group: dist.ProcessGroup, op: Any, device: torch.device) -> None:
    if not sum(sizes := [len(vector) for vector in vectors]):
        return
    packed = torch.cat([upload(vector.float(), device) for vector in vectors])
    platform_for(device).collectives.all_reduce(packed, group, op).wait()
    for vector, part in zip(vectors, packed.split(sizes), strict=True):
        vector.copy_(part)
