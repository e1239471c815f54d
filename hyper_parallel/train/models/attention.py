"""Which attention a model calls, and how a run describes that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hyper_parallel.platform.attention.operator import ATTENTION
from hyper_parallel.platform.attention.trial import choose_kernel
from hyper_parallel.train.models.abilities import Abilities


class AttentionWatch(TorchFunctionMode):
    """Records the attention calls of a forward pass.

    `calls` has, for each call of our per-document attention, the head size and whether it has a window.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: set[tuple[int, bool]] = set()
        self._is_dense = self._attends = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is ATTENTION:
            query, *_, window, _ = args
            self.calls.add((query.size(-1), bool(window)))
        elif func is F.scaled_dot_product_attention:
            self._attends = True
            self._is_dense |= kwargs.get("attn_mask") is not None
        return func(*args, **kwargs)

    @property
    def obstacle(self) -> str | None:
        """Why attention within documents cannot replace what the model called, or None if it can."""
        if self._is_dense:
            return "the model's mask is neither causal, nor a window, nor chunks"
        return None if self.calls or self._attends else "the model has no attention that can be replaced"


def describe_attention(
    abilities: Abilities, has_documents: bool, device: torch.device, dtype: torch.dtype | None
) -> str:
    """Name the run's attention for its log. This chooses the kernels, and so tests them before step 1."""
    if obstacle := abilities.attention_obstacle:
        return f"attention with a mask of length² for documents or a window, since {obstacle}"
    if not (has_documents or any(has_window for _, has_window in abilities.attention_calls)):
        return "torch's causal attention, since each sequence is one document"
    kernels = {
        str(choose_kernel(torch.empty(0, 1, size, dtype=dtype, device=device), has_window))
        for size, has_window in abilities.attention_calls
    }
    return f"attention within documents, by the {' and the '.join(sorted(kernels))}"
