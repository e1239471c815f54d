"""An all-to-all that autograd can go back through, and that the compiler sees as one operator."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel._torch_compat import group_named
from hyper_parallel.distributed.mesh import exchange_group
from hyper_parallel.platform.lookup import platform_for


def all_to_all(
    rows: Tensor,
    group: dist.ProcessGroup,
    incoming: Sequence[int] | None = None,
    outgoing: Sequence[int] | None = None,
    grad_scale: float = 1.0,
) -> Tensor:
    """Send `outgoing[r]` rows to rank r, and receive `incoming[r]` from it. By default the rows split evenly.

    Backward sends the gradient the other way, multiplied by `grad_scale`.
    """
    equal = [rows.size(0) // group.size()] * group.size()
    return _all_to_all(rows, group.group_name, incoming or equal, outgoing or equal, 1.0, grad_scale)


@torch.library.custom_op("hyper_parallel::all_to_all", mutates_args=())
def _all_to_all(
    rows: Tensor,
    group_name: str,
    incoming: Sequence[int],
    outgoing: Sequence[int],
    scale: float,
    grad_scale: float,
) -> Tensor:
    received, width = rows.new_empty(sum(incoming), *rows.shape[1:]), prod(rows.shape[1:])
    incoming, outgoing = [count * width for count in incoming], [count * width for count in outgoing]
    collectives, group = platform_for(rows.device).collectives, exchange_group(group_named(group_name))
    collectives.all_to_all(received.view(-1), rows.contiguous().view(-1), incoming, outgoing, group).wait()
    return received if scale == 1 else received.mul_(scale)


@_all_to_all.register_fake
def _received_like(rows: Tensor, group_name: str, incoming: Sequence[int], *_: Any) -> Tensor:
    return rows.new_empty(sum(incoming), *rows.shape[1:])


def _keep_the_way_back(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, group_name, incoming, outgoing, scale, grad_scale = inputs
    ctx.way_back = group_name, outgoing, incoming, grad_scale, scale


def _send_back(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _all_to_all(grad, *ctx.way_back), None, None, None, None, None


_all_to_all.register_autograd(_send_back, setup_context=_keep_the_way_back)
