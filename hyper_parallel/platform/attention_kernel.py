"""The portable kernel for causal attention within documents, which a backend may replace with its own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hyper_parallel._torch_compat import autograd_within_operator
from hyper_parallel.platform.attention_tiles import AttentionPattern, backward_by_tiles, forward_by_tiles


class AttentionKernel:
    """The portable kernel for causal attention within documents, built on `scaled_dot_product_attention`.

    Tensors are contiguous and of shape (tokens, heads, size). Keys and values may have fewer heads, and all
    have one size, a multiple of 8. A backend's subclass is used only after its results have matched these.
    """

    name = "portable"
    """The name that a run's summary shows for this kernel."""
    statistics = 0
    """How many fp32 numbers `forward` keeps for `backward`, for each token and head."""
    trial_lengths: tuple[int, ...] = (1, 37, 150, 37, 63)
    """The lengths of the documents on which a subclass is compared with the portable kernel."""

    def obstacle(self, query: Tensor) -> str | None:
        """Return why the kernel cannot take queries of this dtype and head size, or None if it can."""
        return None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the softmax statistics that `backward` needs, in any layout."""
        statistics = query.new_empty(len(query), 0, 0, dtype=torch.float32)
        return forward_by_tiles(_attend, (query, key, value), statistics, pattern), statistics

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        statistics: Tensor,
        pattern: AttentionPattern,
    ) -> Sequence[Tensor]:
        """Return the gradients of `inputs`, which are the query, key and value. `statistics` is flat."""
        return backward_by_tiles(_differentiate, inputs, [grad], pattern)


def _attend(inputs: Sequence[Tensor], statistics: Tensor | None, mask: Tensor | None, scale: float) -> Tensor:
    return plain_attention(*inputs, attn_mask=mask, is_causal=mask is None, scale=scale)


def _differentiate(
    inputs: Sequence[Tensor], grad: Sequence[Tensor], mask: Tensor | None, scale: float
) -> Sequence[Tensor]:
    """Return the gradients of the query, key and value.

    It reruns forward, since torch has no public way to get the softmax statistics.
    """
    with autograd_within_operator():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(_attend(leaves, None, mask, scale), leaves, grad)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
    """Call `scaled_dot_product_attention` in a way that keeps it from storing the scores.

    On a device, torch's fused kernels take fewer key heads only in half precision and without a mask.
    """
    groups = query.size(1) // key.size(1)
    is_fused = query.element_size() == 2 and options.get("attn_mask") is None and key.shape == value.shape
    if groups > 1 and not (query.is_cpu or is_fused):
        key, value = (x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value))
    options["enable_gqa"] = query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(query, key, value, **options)  # type: ignore[arg-type]
