"""Dion3, as in Microsoft's dion: Dion2 on rows alone, with NorMuon's scaling of the chosen ones.

    O = NS(M[K]);  v[K] <- lerp(v[K], mean(O²) of each row, 1 - β);  O' = O / (√v[K] + ε), scaled to ‖O‖

Each matrix travels with a vector: each row's position among the chosen rows, and then each row's v.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.dion2 import Dion2
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.normuon import ROW_MOMENT, NorMuon, normalize_rows, read_moments, write_moments
from hyper_parallel.optim.muon.rule import Rule, Step
from hyper_parallel.optim.redistribute.function import Batch, Task, Work


@dataclass(frozen=True, kw_only=True)
class Dion3(Dion2):
    normuon: NorMuon

    _row_state = (ROW_MOMENT,)

    def _chooses_rows(self, rows: int, columns: int) -> bool:
        return True

    def _work(self, rows: int, columns: int, iteration: Iteration, orthogonalizer: Orthogonalizer) -> Work:
        return replace(super()._work(rows, columns, iteration, orthogonalizer), vector=2 * rows)

    def _orthogonalize(self, step: Step, batch: Batch) -> tuple[torch.Tensor, int, int]:
        (update, chosen), task = self._orthogonalize_chosen(step, batch), batch.tasks[0]
        moments = batch.vectors[:, task.rows :]
        read_moments(step, batch, moments)
        moved = moments.gather(1, chosen)
        normalize_rows(self.normuon, update, moved, task.columns)
        moments.scatter_(1, chosen, moved)
        return update, chosen.size(1), task.columns

    def _take_vectors(self, step: Step, task: Task, vectors: torch.Tensor) -> None:
        write_moments(step, task, vectors[:, task.rows :])


def rule_for(normuon: NorMuon | None, dion2: Dion2 | None) -> Rule:
    """Return the built-in rule that these arguments of `Muon` choose."""
    if normuon and dion2:
        return Dion3(fraction=dion2.fraction, decay=dion2.decay, normuon=normuon)
    return normuon or dion2 or Rule()
