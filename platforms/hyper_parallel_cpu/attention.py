"""Attention within documents on torch's flash kernel for the CPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hyper_parallel._torch_compat import cpu_flash_attention, cpu_flash_attention_backward
from hyper_parallel.platform import AttentionKernel, AttentionPattern
from hyper_parallel.platform.attention_tiles import backward_by_tiles, forward_by_tiles


class CpuAttention(AttentionKernel):
    """Attention on torch's CPU flash kernel.

    It keeps the softmax's statistics, so backward repeats nothing.
    """

    name = "CPU flash"
    statistics = 1

    def obstacle(self, query: Tensor) -> str | None:
        return "the CPU flash kernel keeps its statistics in fp32" if query.dtype == torch.float64 else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern
    ) -> tuple[Tensor, Tensor]:
        statistics = query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
        return forward_by_tiles(_attend, (query, key, value), statistics, pattern), statistics

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        statistics: Tensor,
        pattern: AttentionPattern,
    ) -> Sequence[Tensor]:
        by_query = grad, out, statistics.view(*grad.shape[:2], 1)
        return backward_by_tiles(_differentiate, inputs, by_query, pattern)


def _attend(inputs: Sequence[Tensor], statistics: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    bias = _as_bias(mask, inputs[0].dtype)
    out, log_sums = cpu_flash_attention(*inputs, 0.0, mask is None, attn_mask=bias, scale=scale)
    statistics[..., 0].copy_(log_sums)
    return out


def _differentiate(
    inputs: Sequence[Tensor], by_query: Sequence[Tensor], mask: Tensor | None, scale: float
) -> Sequence[Tensor]:
    (grad, out, statistics), bias = by_query, _as_bias(mask, inputs[0].dtype)
    return cpu_flash_attention_backward(
        grad, *inputs, out, statistics[..., 0], 0.0, mask is None, attn_mask=bias, scale=scale
    )


def _as_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if mask is None else torch.where(mask, 0.0, -torch.inf).to(dtype)
