"""An all-to-all that autograd can go back through."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.platform.lookup import platform_for


def all_to_all(
    rows: Tensor,
    group: dist.ProcessGroup,
    incoming: Sequence[int] | None = None,
    outgoing: Sequence[int] | None = None,
    grad_scale: float = 1.0,
) -> Tensor:
    """Send `outgoing[r]` rows to rank r, and take `incoming[r]` from it. By default equally many."""
    equal = [len(rows) // group.size()] * group.size()
    return _AllToAll.apply(rows, group, incoming or equal, outgoing or equal, grad_scale)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        group: Any,
        incoming: Sequence[int],
        outgoing: Sequence[int],
        grad_scale: float,
    ) -> Tensor:
        ctx.back, ctx.grad_scale = (group, outgoing, incoming), grad_scale
        return _exchange(rows, group, incoming, outgoing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = _exchange(grad, *ctx.back)
        return grad if ctx.grad_scale == 1 else grad.mul_(ctx.grad_scale), None, None, None, None


def _exchange(rows: Tensor, group: Any, incoming: Sequence[int], outgoing: Sequence[int]) -> Tensor:
    received, width = rows.new_empty(sum(incoming), *rows.shape[1:]), prod(rows.shape[1:])
    incoming, outgoing = [count * width for count in incoming], [count * width for count in outgoing]
    collectives = platform_for(rows.device).collectives
    collectives.all_to_all(received.view(-1), rows.contiguous().view(-1), incoming, outgoing, group).wait()
    return received
