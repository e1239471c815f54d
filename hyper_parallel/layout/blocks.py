"""Boxes of a logical tensor, and where they lie in a rank's local tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Block:
    """A box of a whole tensor, with the shape `size` at `start`. The local tensor has it at `local_start`."""

    start: Shape
    size: Shape
    local_start: Shape
    window: tuple[int, Shape] | None = None
    """If the local tensor is flat, the offset and shape of the slice of it that `local_start` refers to."""

    @property
    def numel(self) -> int:
        return prod(self.size)

    def of(self, local: torch.Tensor) -> torch.Tensor:
        """Return this block as a view of the rank's local tensor."""
        if self.window is not None:
            offset, shape = self.window
            local = local[offset : offset + prod(shape)].view(shape)
        if local.shape == self.size:
            return local
        return local[tuple(slice(at, at + n) for at, n in zip(self.local_start, self.size, strict=True))]

    def within(self, start: Shape, size: Shape) -> Block | None:
        """Return the part of this block that lies in a box of the whole tensor, or None if none does."""
        starts, sizes, local_starts = [], [], []
        for dim, ours in enumerate(self.start):
            low, high = max(ours, start[dim]), min(ours + self.size[dim], start[dim] + size[dim])
            if low >= high:
                return None
            starts.append(low)
            sizes.append(high - low)
            local_starts.append(self.local_start[dim] + low - ours)
        return Block(tuple(starts), tuple(sizes), tuple(local_starts), self.window)

    def cut(self, limit: int) -> Iterator[Block]:
        """Split this block into blocks of at most `limit` elements, in row-major order."""
        if self.numel <= limit:
            yield self
            return
        dim = next(dim for dim, n in enumerate(self.size) if n > 1)
        step = max(1, limit // (self.numel // self.size[dim]))
        for at in range(0, self.size[dim], step):
            part = replace(
                self,
                start=_with(self.start, dim, self.start[dim] + at),
                size=_with(self.size, dim, min(step, self.size[dim] - at)),
                local_start=_with(self.local_start, dim, self.local_start[dim] + at),
            )
            yield from part.cut(limit)


def unflatten(block: Block, shape: Shape) -> Iterator[Block]:
    """Yield the blocks of `shape` that make up a 1-D block of the flattened tensor, without its padding."""
    position, stop = block.start[0], min(block.start[0] + block.size[0], prod(shape))
    strides = contiguous_strides(shape)
    while position < stop:
        start = tuple(position // stride % n for stride, n in zip(strides, shape, strict=True))
        dim = next(
            d for d, stride in enumerate(strides) if position % stride == 0 and position + stride <= stop
        )
        size = (
            *[1] * dim,
            min(shape[dim] - start[dim], (stop - position) // strides[dim]),
            *shape[dim + 1 :],
        )
        yield Block(start, size, (0,) * len(shape), (block.local_start[0] + position - block.start[0], size))
        position += prod(size)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _with(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def divisors(number: int) -> list[int]:
    """List the divisors of `number`, in rising order."""
    return [ranks for ranks in range(1, number + 1) if number % ranks == 0]
