"""NorMuon (arXiv:2510.05491).

With O = NS(u), and v a running mean of each row's mean square: O' = O / (√v + ε), scaled to the norm of O.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import ZERO_NORM, Orthogonalizer, frobenius
from hyper_parallel.optim.muon.rule import Rule, Step
from hyper_parallel.optim.redistribute.function import Batch, Task, Work
from hyper_parallel.platform.transfers import upload

ROW_MOMENT = "row_second_moment"


@dataclass(frozen=True, kw_only=True)
class NorMuon(Rule):
    """Divide each row of the update by its running RMS, and keep the norm of the whole (arXiv:2510.05491)."""

    beta: float = 0.95
    eps: float = 1e-8

    _row_state = (ROW_MOMENT,)

    def __post_init__(self) -> None:
        if not (0 <= self.beta < 1 and self.eps > 0):
            raise ValueError(f"NorMuon needs 0 <= beta < 1 and eps > 0, but got {self}.")

    def _work(self, rows: int, columns: int, iteration: Iteration, orthogonalizer: Orthogonalizer) -> Work:
        return replace(super()._work(rows, columns, iteration, orthogonalizer), vector=rows)

    def _orthogonalize(self, step: Step, batch: Batch) -> tuple[torch.Tensor, int, int]:
        update, rows, columns = super()._orthogonalize(step, batch)
        read_moments(step, batch, batch.vectors)
        normalize_rows(self, update, batch.vectors, columns)
        return update, rows, columns

    def _take_vectors(self, step: Step, task: Task, vectors: torch.Tensor) -> None:
        write_moments(step, task, vectors)


def normalize_rows(rule: NorMuon, update: torch.Tensor, moments: torch.Tensor, columns: int) -> None:
    """Update the running mean squares in `moments`, and divide each row of `update` by its RMS, in place.

    `update` is padded, and `moments` has one number for each of its real rows.
    """
    norms, rows = torch.linalg.vector_norm(update, dim=-1).float(), moments.size(1)
    moments.lerp_(norms[:, :rows].square().div_(columns), 1 - rule.beta)
    scale = torch.zeros_like(norms)
    scale[:, :rows] = moments.sqrt().add_(rule.eps).reciprocal_()
    scale.mul_(frobenius(norms) / frobenius(norms * scale).clamp_(min=ZERO_NORM))
    update.mul_(scale.to(update.dtype).unsqueeze(-1))


def read_moments(step: Step, batch: Batch, moments: torch.Tensor) -> None:
    """Copy the rows' running mean squares from the state into `moments`, of shape (matrices, rows)."""
    for task, own in zip(batch.tasks, moments.split([task.count for task in batch.tasks]), strict=True):
        state = _moments_of(step, task)
        own.view_as(state).copy_(upload(state, own.device))


def write_moments(step: Step, task: Task, moments: torch.Tensor) -> None:
    state = _moments_of(step, task)
    state.copy_(moments.view_as(state))


def _moments_of(step: Step, task: Task) -> torch.Tensor:
    shards = step.shards[task.param]
    stacked = task.size[0] if shards.param.matrices.stacked else 1
    state = local_tensor(shards.state[ROW_MOMENT]).narrow(0, task.local_first, stacked)
    return state.narrow(1, task.local_row, task.count * task.rows // stacked).unflatten(1, (-1, task.rows))
