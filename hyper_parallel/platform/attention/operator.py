"""Causal attention within documents, as one operator that autograd and `torch.compile` take whole."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyper_parallel.platform.attention.documents import Documents, read_bounds
from hyper_parallel.platform.attention.trial import choose_kernel
from hyper_parallel.platform.attention_kernel import plain_attention
from hyper_parallel.platform.attention_tiles import AttentionPattern
from hyper_parallel.platform.lookup import platform_for


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None = None,
    window: int = 0,
    scale: float | None = None,
) -> Tensor:
    """Compute causal attention within each document, with a sliding window of `window` keys unless that is 0.

    Shapes are (batch, heads, length, size), as for `scaled_dot_product_attention`. Keys and values may have
    fewer heads. Without `documents` each sequence is one document, and there can be no window.
    """
    if documents is None:
        if window:
            raise ValueError(
                "A sliding window needs `documents`. Give one for each sequence. Documents.of_rows(batch, "
                "length, device) makes each sequence one document."
            )
        return plain_attention(query, key, value, is_causal=True, scale=scale)
    (batch, _, length, size), value_size = query.shape, value.size(-1)
    if len(documents.on_host) != batch * length + 1 or key.size(2) != length:
        raise ValueError(
            f"The documents have {len(documents.on_host) - 1} tokens, but attention got {batch} sequences "
            f"of {length} queries and {key.size(2)} keys. The last bound of `documents` must be batch * "
            "length, and keys must be as long as queries."
        )
    common_size = -(-max(size, value_size) // 8) * 8
    inputs = [_as_operand(tensor, common_size) for tensor in (query, key, value)]
    scale = size**-0.5 if scale is None else scale
    out, _ = _forward(*inputs, documents.on_host, documents.on_device, window, scale)
    return out.unflatten(0, (batch, length)).transpose(1, 2)[..., :value_size]


def _as_operand(tensor: Tensor, size: int) -> Tensor:
    if torch.is_autocast_enabled(tensor.device.type):
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    tokens = tensor.transpose(1, 2).flatten(0, 1)
    return (F.pad(tokens, (0, size - tokens.size(2))) if tokens.size(2) < size else tokens).contiguous()


def pattern_of(bounds: Tensor, device_bounds: Tensor, window: int, scale: float) -> AttentionPattern:
    """Build an `AttentionPattern` from the padded bounds. A window that no document exceeds becomes 0."""
    listed = read_bounds(bounds)
    pattern = AttentionPattern(listed, device_bounds[: len(listed)], window, scale)
    return replace(pattern, window=0) if window and window >= pattern.longest else pattern


@torch.library.custom_op("hyper_parallel::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    device_bounds: Tensor,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    kernel = choose_kernel(query, bool(window)).kernel
    pattern = pattern_of(bounds, device_bounds, window, scale)
    out, statistics = kernel.forward(query.contiguous(), key.contiguous(), value.contiguous(), pattern)
    # The compiler has planned for the statistics of the device's kernel, whichever kernel ran.
    return out.contiguous(), statistics.flatten() if kernel.statistics else _empty_statistics(query)


@torch.library.custom_op("hyper_parallel::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    statistics: Tensor,
    bounds: Tensor,
    device_bounds: Tensor,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = choose_kernel(query, bool(window)).kernel
    of_query, of_key, of_value = kernel.backward(
        grad.contiguous(),
        [query.contiguous(), key.contiguous(), value.contiguous()],
        out.contiguous(),
        statistics if kernel.statistics else statistics[:0],
        pattern_of(bounds, device_bounds, window, scale),
    )
    return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()


def _empty_statistics(query: Tensor) -> Tensor:
    count = platform_for(query.device).kernels.attention.statistics
    return query.new_empty(query.size(0) * query.size(1) * count, dtype=torch.float32)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    found = (None,) * 3 if grad is None else _backward(grad, *ctx.saved_tensors, *ctx.settings)
    return *found, None, None, None, None


_forward.register_fake(lambda query, *_: (query.new_empty(query.shape), _empty_statistics(query)))
_backward.register_fake(lambda grad, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:3]))
_forward.register_autograd(_gradients, setup_context=_keep_for_backward)

ATTENTION = torch.ops.hyper_parallel.attention.default
"""The operator, as a `TorchFunctionMode` sees it. Its tensors are of shape (tokens, heads, size)."""
