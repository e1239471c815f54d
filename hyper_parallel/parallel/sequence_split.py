"""Sequences that are split among ranks, and the two all-to-alls that let attention see them whole."""

from __future__ import annotations

from collections.abc import Callable
from math import lcm

import torch.distributed as dist
from torch import Tensor

from hyper_parallel.parallel.exchange import all_to_all


class SequenceSplit:
    """Splits sequences over `group`, so that each rank holds one contiguous slice of each, its "stretch"."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.size = group, group.size()

    def stretch(self, tensor: Tensor, dim: int = 1) -> Tensor:
        length, rest = divmod(tensor.size(dim), self.size)
        if rest:
            raise ValueError(
                f"{self.size} ranks do not divide a length of {tensor.size(dim)}. "
                f"Pad the sequences to a multiple of {self.size}."
            )
        return tensor.narrow(dim, self._group.rank() * length, length)

    def around(self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Trade the slices for a share of the heads, call `attend` on the whole length, and trade back.

        The tensors have the shape (batch, heads, slice, size).
        """
        if query.size(1) % self.size:
            raise ValueError(
                f"{self.size} ranks do not divide {query.size(1)} attention heads. Context parallelism "
                "gives each rank whole heads, so choose a number of ranks that divides them."
            )
        # Each rank needs whole key heads, and those that its queries use.
        repeats = lcm(key.size(1), self.size) // key.size(1)
        key, value = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (key, value))
        return self._to_stretch(attend(self._to_heads(query), self._to_heads(key), self._to_heads(value)))

    def _to_heads(self, x: Tensor) -> Tensor:
        """Turn (batch, heads, stretch, size) into (batch, some heads, length, size)."""
        by_rank = x.unflatten(1, (self.size, -1)).permute(1, 3, 0, 2, 4)
        return all_to_all(by_rank, self._group).flatten(0, 1).permute(1, 2, 0, 3)

    def _to_stretch(self, x: Tensor) -> Tensor:
        by_rank = x.unflatten(2, (self.size, -1)).permute(2, 0, 3, 1, 4)
        return all_to_all(by_rank, self._group).permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(1, 2)
