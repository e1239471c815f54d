"""Stand-ins for the vendors' attention kernels. They refuse and compute what the vendors' docs say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hyper_parallel_sim.refusals import Refused

_UNLIMITED = 2147483647


@dataclass(frozen=True)
class _Band:
    """Reference attention in which query i sees its sequence's keys from i - `before` to i + `after`."""

    bounds: Sequence[int]
    before: int
    after: int
    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the log of the softmax's sum as (heads, tokens)."""
        outs, log_sums = [], []
        for tokens, scores in self._scores(query, key):
            outs.append(scores.softmax(2) @ _by_head(value[tokens], query))
            log_sums.append(scores.logsumexp(2))
        return _by_token(outs, query), torch.cat(log_sums, 1)

    def backward(self, grad: Tensor, inputs: Sequence[Tensor], out: Tensor, log_sums: Tensor) -> list[Tensor]:
        """Return the inputs' gradients. Like the real kernels, it does not recompute `out` or `log_sums`."""
        parts = []
        for tokens, scores in self._scores(*inputs[:2]):
            q, k, v, g, o = (_by_head(tensor[tokens], grad) for tensor in (*inputs, grad, out))
            weights = (scores - log_sums[:, tokens, None]).exp()
            of_scores = weights * (g @ v.mT - (g * o).sum(2, keepdim=True)) * self.scale
            parts.append((of_scores @ k, of_scores.mT @ q, weights.mT @ g))
        return [_by_token(each, like) for each, like in zip(zip(*parts, strict=True), inputs, strict=True)]

    def _scores(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, Tensor]]:
        _require(self.bounds[0] == 0 and self.bounds[-1] == len(query), "lengths that add up to the tokens")
        _require(query.size(1) % key.size(1) == 0, "key heads that divide the query heads")
        for start, end in pairwise(self.bounds):
            tokens, ahead = slice(start, end), torch.arange(end - start) - torch.arange(end - start)[:, None]
            scores = _by_head(query[tokens], query) @ _by_head(key[tokens], query).mT * self.scale
            yield tokens, scores.masked_fill((ahead > self.after) | (ahead < -self.before), -torch.inf)


def _by_head(tokens: Tensor, query: Tensor) -> Tensor:
    return tokens.float().repeat_interleave(query.size(1) // tokens.size(1), 1).transpose(0, 1)


def _by_token(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    by_head = torch.cat(list(parts), 1).unflatten(0, (like.size(1), -1)).sum(1)
    return by_head.transpose(0, 1).to(like.dtype).contiguous()


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise Refused(f"The attention kernel needs {what}.")


@cache
def register_flash_attention() -> torch.library.Library:
    """Register CPU stand-ins for torch's FlashAttention operators, so that tests use the real signatures."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    return library


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Any:
    out, log_sums = _flash_band(query, *arguments[:6], **options).forward(query, key, value)
    return out, log_sums, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _flash_backward(grad: Tensor, *arguments: Any, **options: Any) -> Any:
    *inputs, out, log_sums = arguments[:5]
    _require(log_sums.shape == (grad.size(1), len(grad)), "log sums of shape (heads, tokens)")
    return tuple(_flash_band(grad, *arguments[5:11], **options).backward(grad, inputs, out, log_sums))


def _flash_band(
    query: Tensor,
    cum_seq_q: Tensor,
    cum_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int = -1,
    window_size_right: int = -1,
) -> _Band:
    bounds, size = cum_seq_q.tolist(), query.size(-1)
    _require(query.dtype in (torch.bfloat16, torch.float16), "bf16 or fp16")
    _require(query.dim() == 3 and size % 8 == 0 and size <= 256, "heads of a multiple of 8, up to 256")
    _require(cum_seq_q.dtype == cum_seq_k.dtype == torch.int32, "int32 bounds")
    _require(min(max_q, max_k) >= max(b - a for a, b in pairwise(bounds)), "the longest length")
    _require(
        bounds == cum_seq_k.tolist() and not dropout_p, "self-attention without dropout, in this stand-in"
    )
    before, after = (_UNLIMITED if side < 0 else side for side in (window_size_left, window_size_right))
    return _Band(bounds, before, 0 if is_causal else after, scale or size**-0.5)


def npu_fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, *, scale: float = 1.0, **options: Any
) -> tuple[Any, ...]:
    _require(key.shape == value.shape and query.dtype == key.dtype == value.dtype, "keys like the values")
    out, log_sums = _npu_band(query, scale, **options).forward(query, key, value)
    # The statistics have the shape (tokens, heads, 8), but lie head by head. Any maximum gives the softmax.
    maxima, sums = log_sums - 1, torch.full_like(log_sums, torch.e)
    statistics = (each[..., None].repeat(1, 1, 8).view(*query.shape[:2], 8) for each in (maxima, sums))
    return out, *statistics, torch.empty(0), 0, 0, 0


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    *,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    attention_in: Tensor,
    scale_value: float = 1.0,
    **options: Any,
) -> tuple[Any, ...]:
    _require(softmax_max.shape == softmax_sum.shape == (*query.shape[:2], 8), "its own statistics")
    log_sums = (softmax_max + softmax_sum.log()).view(query.size(1), -1, 8)[..., 0]
    band = _npu_band(query, scale_value, **options)
    return *band.backward(dy, (query, key, value), attention_in, log_sums), torch.empty(0), torch.empty(0)


def _npu_band(
    query: Tensor,
    scale: float,
    *,
    head_num: int,
    input_layout: str,
    actual_seq_qlen: list[int],
    actual_seq_kvlen: list[int],
    atten_mask: Tensor | None = None,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    sparse_mode: int = 0,
) -> _Band:
    _require(input_layout == "TND" and query.dim() == 3 and head_num == query.size(1), "the TND layout")
    _require(query.dtype != torch.float64 and query.size(2) <= 768, "fp32 at most, and heads of up to 768")
    _require(isinstance(actual_seq_qlen, list) and actual_seq_qlen == actual_seq_kvlen, "lists of lengths")
    _require(len(actual_seq_qlen) <= 1024, "at most 1,024 sequences")
    if atten_mask is None:
        return _Band([0, *actual_seq_qlen], _UNLIMITED, _UNLIMITED, scale)
    hides_the_future = atten_mask.dtype == torch.bool and atten_mask.shape == (2048, 2048)
    hides_the_future = hides_the_future and atten_mask[:2, :2].tolist() == [[False, True], [False, False]]
    _require(sparse_mode in (2, 3, 4) and hides_the_future, "the compressed mask, in mode 2, 3 or 4")
    sides = (pre_tockens, next_tockens) if sparse_mode == 4 else (_UNLIMITED, 0)
    return _Band([0, *actual_seq_qlen], *sides, scale)
