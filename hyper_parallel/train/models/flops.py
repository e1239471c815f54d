"""Counting the FLOPs of training, for MFU and for `plan`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import nn

from hyper_parallel.parallel.expert import find_experts
from hyper_parallel.train.models.source import ModelSource


def flops_per_token(model: nn.Module, source: ModelSource, seq_len: int) -> int:
    """Count 6 FLOPs for each weight that a token meets, or 4 if it is frozen, and add those of attention."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = [p for layer in layers for p in layer.parameters(recurse=False) if p.dim() > 1]
    stacks = find_experts(model).values() if source.experts_per_token else ()
    shares = {p: source.experts_per_token / stack.num_experts for stack in stacks for p in stack.parameters()}
    products = sum((6 if p.requires_grad else 4) * p.numel() * shares.get(p, 1) for p in weights)
    return round(products) + attention_flops(source, [seq_len]) // seq_len


def attention_flops(source: ModelSource, lengths: Sequence[int]) -> int:
    """Count 12 FLOPs for each attention dim and each pair of a document's positions within the window."""
    windows = Counter(source.attention_windows)
    squares = sum(
        layers * (length**2 - max(0, length - (window or length)) ** 2)
        for window, layers in windows.items()
        for length in lengths
    )
    return 12 * source.attention_width * squares // windows.total()
