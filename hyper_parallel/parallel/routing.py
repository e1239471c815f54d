"""Putting tokens in the order of their experts, and back, with results that repeat bit for bit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.lookup import platform_for


@dataclass(frozen=True)
class Permutation:
    """A reordering of rows whose backward is deterministic. That of `index_select` would add with atomics."""

    order: Tensor
    """The old index of each row in the new order."""
    inverse: Tensor

    def apply(self, rows: Tensor, copies: int = 1) -> Tensor:
        """Reorder `rows`, as if each had first been repeated `copies` times in a row."""
        return _Gather.apply(rows, self.order if copies == 1 else self.order // copies, self.inverse, copies)

    def undo(self, rows: Tensor) -> Tensor:
        return _Gather.apply(rows, self.inverse, self.order, 1)


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Permutation, Tensor]:
    """Return the permutation that sorts the tokens' choices by expert, and each expert's count."""
    order, inverse, counts = _sort_choices(chosen.flatten().long(), experts)
    return Permutation(order, inverse), counts


def regroup_by_expert(counts: Tensor, rows: int) -> Permutation:
    """Return the permutation that turns rows sorted by rank into rows sorted by expert.

    `counts` has the shape (ranks, experts).
    """
    ends = counts.flatten().cumsum(0)
    shifts = counts.T.flatten().cumsum(0).view(counts.T.shape).T.flatten() - ends
    places = torch.arange(rows, device=counts.device)
    inverse = places + shifts.index_select(0, torch.searchsorted(ends, places, right=True))
    return Permutation(_inverted(inverse), inverse)


def weighted_sum(rows: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    """Weight and sum each token's `top_k` consecutive rows, into the shape and dtype of `like`."""
    top_k = weights.size(-1)
    total = (rows.unflatten(0, (-1, top_k)) * weights.reshape(-1, top_k, 1)).sum(1)
    return total.to(like.dtype).view_as(like)


@torch.library.custom_op("hyper_parallel::sort_choices", mutates_args=())
def _sort_choices(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order = platform_for(chosen.device).kernels.argsort(chosen)
    # `bincount` would read the device.
    counts = chosen.new_zeros(experts, dtype=torch.int32)
    counts.scatter_add_(0, chosen, torch.ones_like(chosen, dtype=torch.int32))
    return order, _inverted(order), counts


@_sort_choices.register_fake
def _sorted_like(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order, inverse = chosen.new_empty(chosen.shape), chosen.new_empty(chosen.shape)
    return order, inverse, chosen.new_empty(experts, dtype=torch.int32)


def _inverted(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None
