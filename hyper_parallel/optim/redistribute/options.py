"""The settings of the pipeline: those that the user gives, and those that follow from the platform."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from hyper_parallel.optim.checks import check_choice, check_count
from hyper_parallel.optim.elementwise import pass_elements
from hyper_parallel.platform import Kernels


class _Default(int):
    """Marks the default memory budget, which may grow. A budget that the user gives may not."""


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Settings for how Muon's step moves matrices between ranks. None of them changes the result."""

    overlap: bool = True
    """Whether to communicate for the neighbouring buckets while one bucket is orthogonalised."""
    memory_budget_bytes: int = _Default(512 * 2**20)
    """The most bytes that a step allocates beyond its state, though never less than one matrix needs. The
    default is 512 MiB, or as much more as it takes to overlap the largest matrices."""
    transport: Literal["all_to_all", "gather_broadcast"] = "all_to_all"
    """`gather_broadcast` moves more bytes, but needs no connection between each pair of ranks."""
    max_bucket_matrices: int | None = None
    """The most matrices in one bucket, over all its owners."""
    lookahead: int = 1
    """The most buckets that are gathered ahead of the one being orthogonalised. 0 is serial."""
    free_gradients: bool = False
    """Whether to set each `.grad` to None as soon as it has been used."""

    def __post_init__(self) -> None:
        check_choice("Pipeline.transport", self.transport, ("all_to_all", "gather_broadcast"))
        check_count("Pipeline.memory_budget_bytes", self.memory_budget_bytes, 1)
        check_count("Pipeline.lookahead", self.lookahead, 0)
        if self.max_bucket_matrices is not None:
            check_count("Pipeline.max_bucket_matrices", self.max_bucket_matrices, 1)


def has_default_budget(pipeline: Pipeline) -> bool:
    """Whether the user gave no `memory_budget_bytes`, so that the planner may raise it."""
    return isinstance(pipeline.memory_budget_bytes, _Default)


@dataclass(frozen=True)
class Settings:
    """The planner's settings: the user's `Pipeline`, the communication dtype and the platform's kernels."""

    pipeline: Pipeline
    dtype: torch.dtype
    """The dtype in which matrices are sent, and in which their owner holds them."""
    kernels: Kernels
    batched: bool = True

    @property
    def pass_elements(self) -> int:
        return pass_elements(self.pipeline.memory_budget_bytes, self.kernels)
