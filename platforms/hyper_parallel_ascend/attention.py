"""Attention within documents on torch-npu's fused kernel, in its layout for sequences of varying length."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform import AttentionKernel, AttentionPattern

# In these two modes the kernel takes one compressed mask of a fixed size, whatever the documents' lengths.
_CAUSAL, _BAND, _MASK_SIZE = 3, 4, 2048
_MOST_DOCUMENTS = 1024
_REPEATS = 8


class AscendAttention(AttentionKernel):
    name = "npu_fusion_attention"
    statistics = 2 * _REPEATS
    """The kernel gives the softmax's maximum and its sum, each repeated 8 times."""
    trial_lengths = (*AttentionKernel.trial_lengths, _MASK_SIZE + 32)

    def __init__(self, torch_npu: Any) -> None:
        self._torch_npu = torch_npu

    def obstacle(self, query: Tensor) -> str | None:
        return "npu_fusion_attention does not take fp64" if query.dtype == torch.float64 else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern
    ) -> tuple[Tensor, Tensor]:
        outs, statistics = [], []
        for tokens, options in _calls(query, pattern):
            out, maxima, sums, *_ = self._torch_npu.npu_fusion_attention(
                query[tokens], key[tokens], value[tokens], scale=pattern.scale, **options
            )
            outs.append(out)
            statistics += [maxima.flatten(), sums.flatten()]
        return _joined(outs), torch.cat(statistics)

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        statistics: Tensor,
        pattern: AttentionPattern,
    ) -> Sequence[Tensor]:
        found, by_token = [], statistics.view(len(grad), -1)
        for tokens, options in _calls(grad, pattern):
            maxima, sums = by_token[tokens].view(2, -1, grad.size(1), _REPEATS)
            gradients = self._torch_npu.npu_fusion_attention_grad(
                *(tensor[tokens] for tensor in (*inputs, grad)),
                softmax_max=maxima,
                softmax_sum=sums,
                attention_in=out[tokens],
                scale_value=pattern.scale,
                **options,
            )
            found.append(gradients[:3])
        return [_joined(parts) for parts in zip(*found, strict=True)]


def _calls(query: Tensor, pattern: AttentionPattern) -> list[tuple[slice, dict[str, Any]]]:
    """Split the documents into kernel calls of at most 1,024. Return each call's tokens and arguments."""
    options = {"head_num": query.size(1), "input_layout": "TND", "atten_mask": _hidden(query.device)}
    if pattern.window:
        options |= {"sparse_mode": _BAND, "pre_tockens": pattern.window - 1, "next_tockens": 0}
    else:
        options |= {"sparse_mode": _CAUSAL}
    calls = []
    for first in range(0, len(pattern.bounds) - 1, _MOST_DOCUMENTS):
        start, *ends = pattern.bounds[first : first + _MOST_DOCUMENTS + 1]
        own = [end - start for end in ends]
        calls.append((slice(start, ends[-1]), options | {"actual_seq_qlen": own, "actual_seq_kvlen": own}))
    return calls


@cache
def _hidden(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
