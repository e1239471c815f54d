"""Dion2, as in Microsoft's dion: orthogonalise only the rows that have gathered the most gradient.

    M <- M + G;  K = the ⌈fraction × count⌉ rows of M with the largest L1 norm (columns, if those are fewer)
    W <- W (1 - ηλ);  W[K] <- W[K] - η s NS(M[K]);  M[K] <- decay × M[K]

The owner chooses among all rows of a matrix, and breaks ties by index, so the layout does not matter.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.optim.elementwise import copy_all, select_lines
from hyper_parallel.optim.matrices import padded
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.rule import MuonHyperparameters, Rule, Step
from hyper_parallel.optim.redistribute.function import Batch, Lines, Parts, Work


@dataclass(frozen=True, kw_only=True)
class Dion2(Rule):
    """Update only the rows of each matrix whose accumulated gradient is largest, then decay that gradient."""

    fraction: float = 0.25
    """The share of a matrix's rows that a step updates; of its columns, if those are fewer."""
    decay: float = 0.95
    """The factor by which the accumulated gradient of the updated rows is then multiplied."""

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise ValueError(f"Dion2.fraction must be above 0 and at most 1, not {self.fraction!r}.")
        if not 0 <= self.decay <= 1:
            raise ValueError(f"Dion2.decay must be from 0 to 1, not {self.decay!r}.")

    def _chooses_rows(self, rows: int, columns: int) -> bool:
        return rows <= columns

    def _work(self, rows: int, columns: int, iteration: Iteration, orthogonalizer: Orthogonalizer) -> Work:
        are_rows = self._chooses_rows(rows, columns)
        among = rows if are_rows else columns
        # In floating point, 0.1 * 30 is just above 3.
        lines = Lines(are_rows, max(1, ceil(round(self.fraction * among, 9))))
        shape = (lines.count, columns) if lines.are_rows else (rows, lines.count)
        method = orthogonalizer.method_for(*shape, iteration)
        return Work(method.flops, method.workspace_bytes + 32 * among, among, lines, method)

    def _directions(
        self,
        hyper: MuonHyperparameters,
        momenta: list[torch.Tensor],
        grads: list[torch.Tensor],
        out: list[torch.Tensor],
    ) -> None:
        compat.foreach_add_(momenta, grads)
        if out:
            copy_all(out, momenta)

    def _orthogonalize(self, step: Step, batch: Batch) -> tuple[torch.Tensor, int, int]:
        _, rows, columns = batch.tasks[0].lines_shape
        return self._orthogonalize_chosen(step, batch)[0], rows, columns

    def _orthogonalize_chosen(self, step: Step, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Orthogonalise each matrix's rows (or columns) of largest L1 norm.

        Return the padded result and their indices.
        """
        task, whole, places = batch.tasks[0], batch.matrices, batch.vectors
        lines, (_, rows, columns) = task.work.lines, task.lines_shape
        assert lines is not None
        dim, other = (1, 2) if lines.are_rows else (2, 1)
        among = task.rows if lines.are_rows else task.columns
        norms = torch.abs(whole, out=batch.spare).sum(other, dtype=torch.float32)[:, :among]
        largest = norms.sort(descending=True, stable=True).indices[:, : lines.count]
        # An NPU sorts integers very slowly. fp32 holds indices of up to 2**24 exactly.
        chosen = (largest.float() if norms.size(1) <= 2**24 else largest).sort().values.long()
        counting = torch.arange(1, lines.count + 1, dtype=places.dtype, device=places.device)
        places.scatter_(1, chosen, counting.expand_as(chosen))

        shape = len(whole), padded(rows), padded(columns)
        picked, spare = (each.view(-1)[: prod(shape)].view(shape) for each in (batch.spare, whole))
        select_lines(whole, dim, chosen.unsqueeze(other), picked.narrow(dim, 0, lines.count))
        picked.narrow(dim, lines.count, shape[dim] - lines.count).zero_()
        step.orthogonalize(batch, picked, spare, rows, columns)
        return picked, chosen

    def _after_update(self, step: Step, parts: Parts) -> None:
        for param, block, places in zip(parts.params, parts.blocks, parts.places, strict=True):
            momentum = block.of(step.shards[param].momentum)
            factors = torch.ones_like(places, dtype=momentum.dtype).masked_fill_(places > 0, self.decay)
            momentum.mul_(factors)
