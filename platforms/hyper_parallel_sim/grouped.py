"""Stand-ins for torch-npu's grouped products. They refuse the calls that its documentation rules out."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from hyper_parallel_sim.refusals import Refused

_HALVES = (torch.float16, torch.bfloat16)


def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
) -> list[Tensor]:
    """Stand in for torch-npu's grouped matmul of one input and one stack of weights, without autograd."""
    (rows,), (stack,) = x, weight
    _require(group_type == 0 and split_item in (2, 3), "group_type=0 with split_item 2 or 3")
    _require(rows.dim() == 2 and stack.dim() == 3, "a 2-D x and a 3-D weight")
    _require(rows.is_contiguous(), "an x that is not transposed")
    _require(stack.is_contiguous() or stack.mT.is_contiguous(), "a weight that is plain or transposed")
    _require(rows.dtype == stack.dtype in (*_HALVES, torch.float32), "one dtype of fp16, bf16 and fp32")
    spans = _spans(group_list, group_list_type, len(stack), *stack.shape[1:])
    _require(spans[-1].stop == len(rows), "groups that cover x")
    parts = [rows[span].float() @ matrix.float() for span, matrix in zip(spans, stack, strict=True)]
    return [torch.cat(parts).to(rows.dtype).detach()]


def npu_grouped_matmul_add_(
    input: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int = 0,
) -> Tensor:
    """Add `x[group].T @ weight[group]` to each matrix of `input`."""
    _require(transpose_x and not transpose_weight and group_type == 2, "groups along the summed axis of x.T")
    _require(x.dtype == weight.dtype in _HALVES and input.dtype == torch.float32, "fp16 or bf16, into fp32")
    _require(x.dim() == weight.dim() == 2 and len(x) == len(weight), "2-D operands of equally many rows")
    _require(input.shape[1:] == (x.size(1), weight.size(1)), "a sum of the shape (groups, M, N)")
    spans = _spans(group_list, group_list_type, *input.shape)
    _require(spans[-1].stop <= len(x), "groups within x")
    return input.add_(torch.stack([x[span].T.float() @ weight[span].float() for span in spans]).detach())


def _spans(group_list: Tensor, kind: int, groups: int, *widths: int) -> list[slice]:
    _require(group_list.dtype == torch.int64 and group_list.shape == (groups,), "an int64 for each group")
    _require(groups <= 1024 and max(widths) < 65536, "up to 1024 groups, narrower than 65536")
    spans = [slice(*pair) for pair in pairwise([0, *(group_list.cumsum(0) if kind else group_list).tolist()])]
    _require(all(span.start <= span.stop for span in spans), "groups of no negative size")
    return spans


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise Refused(f"torch-npu's grouped product takes only {what}.")
