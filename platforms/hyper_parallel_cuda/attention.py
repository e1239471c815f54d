"""Attention within documents on the FlashAttention kernel that comes with torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel._torch_compat import flash_attention, flash_attention_backward
from hyper_parallel.platform import AttentionKernel, AttentionPattern

_LARGEST_HEAD = 256


class CudaAttention(AttentionKernel):
    """Attention on the two FlashAttention operators under torch's `varlen_attn`.

    That function itself is not used, since in torch 2.11 it refuses grouped-query attention.
    """

    name = "FlashAttention"
    statistics = 1

    def obstacle(self, query: Tensor) -> str | None:
        if query.dtype not in (torch.bfloat16, torch.float16):
            return "FlashAttention needs bf16 or fp16"
        if query.size(-1) > _LARGEST_HEAD:
            return f"FlashAttention takes heads of up to {_LARGEST_HEAD} numbers"
        return None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern
    ) -> tuple[Tensor, Tensor]:
        out, log_sums, *_ = flash_attention(query, key, value, **_options(pattern), return_debug_mask=False)
        return out, log_sums

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        statistics: Tensor,
        pattern: AttentionPattern,
    ) -> Sequence[Tensor]:
        # Without dropout, the kernel never reads the generator's state.
        unread = {"rng_state": grad.new_empty(2, dtype=torch.uint64), "unused": grad.new_empty(0)}
        log_sums = statistics.view(grad.size(1), len(grad))
        return flash_attention_backward(grad, *inputs, out, log_sums, **_options(pattern), **unread)


def _options(pattern: AttentionPattern) -> dict[str, Any]:
    longest = pattern.longest
    options = {"cum_seq_q": pattern.device_bounds, "cum_seq_k": pattern.device_bounds}
    window = {"window_size_left": pattern.window - 1, "window_size_right": 0} if pattern.window else {}
    return dict(
        options, max_q=longest, max_k=longest, dropout_p=0.0, is_causal=True, scale=pattern.scale, **window
    )
