"""Attention over documents as a few batches of tiles, for kernels that take only equal lengths."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionPattern:
    """Says which keys each query sees: those of its own document, up to itself, and within the window."""

    bounds: tuple[int, ...]
    """The start of each document, and then the number of tokens."""
    device_bounds: Tensor
    """`bounds` on the device, as int32."""
    window: int
    """The most keys that a query sees, counting its own. It is 0 if no document is longer than that."""
    scale: float

    @property
    def longest(self) -> int:
        """The length of the longest document."""
        return max(end - start for start, end in pairwise(self.bounds))


@dataclass(frozen=True)
class Tiles:
    """Equally long, evenly spaced ranges of queries ("tiles") that one attention call takes as a batch.

    Each tile attends to the `keys` tokens that end with its last query.
    """

    first_query: int
    queries: int
    keys: int
    count: int = 1
    step: int = 0

    @property
    def first_key(self) -> int:
        return self.first_query + self.queries - self.keys

    def of_queries(self, tensor: Tensor) -> Tensor:
        """View (tokens, heads, size) as (tiles, heads, queries, size)."""
        return self._view(tensor, self.first_query, self.queries)

    def of_keys(self, tensor: Tensor) -> Tensor:
        return self._view(tensor, self.first_key, self.keys)

    def mask(self, window: int, device: torch.device) -> Tensor | None:
        """Return the mask of the keys that each query sees, or None if the tiles are plainly causal."""
        if self.keys == self.queries:
            return None
        own = self.keys - self.queries
        seen = torch.ones(self.queries, self.keys, dtype=torch.bool, device=device)
        return seen.tril(own).triu(own - window + 1)

    def _view(self, tensor: Tensor, start: int, length: int) -> Tensor:
        stretch = tensor[start : start + (self.count - 1) * self.step + length]
        return stretch.unfold(0, length, self.step or length).transpose(2, 3)


def forward_by_tiles(
    attend: Callable[..., Tensor], inputs: Sequence[Tensor], statistics: Tensor, pattern: AttentionPattern
) -> Tensor:
    """Compute attention tile by tile. `attend(inputs, statistics, mask, scale)` gives one batch's output."""
    query, key, value = inputs
    out = torch.empty_like(query)
    for tiles in tile(pattern.bounds, pattern.window):
        views = tiles.of_queries(query), tiles.of_keys(key), tiles.of_keys(value)
        mask = tiles.mask(pattern.window, query.device)
        result = attend(views, tiles.of_queries(statistics), mask, pattern.scale)
        if _covers(tiles, query):
            return _as_tokens(result)
        tiles.of_queries(out).copy_(result)
    return out


def backward_by_tiles(
    differentiate: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    by_query: Sequence[Tensor],
    pattern: AttentionPattern,
) -> list[Tensor]:
    """Compute the gradients of the query, key and value, tile by tile.

    `differentiate(inputs, by_query, mask, scale)` gives those of one batch of tiles. `by_query` has the other
    tensors that it needs with a row for each query, such as the output's gradient.
    """
    query, key, value = inputs
    of_query, of_key, of_value = map(torch.empty_like, inputs)
    if pattern.window:
        # Several tiles add to the gradient of one key, and bf16 would round each sum.
        wide = torch.promote_types(key.dtype, torch.float32)
        of_key, of_value = (torch.zeros_like(each, dtype=wide) for each in (key, value))
    for tiles in tile(pattern.bounds, pattern.window):
        views = tiles.of_queries(query), tiles.of_keys(key), tiles.of_keys(value)
        mask = tiles.mask(pattern.window, query.device)
        found = differentiate(views, [tiles.of_queries(each) for each in by_query], mask, pattern.scale)
        if _covers(tiles, query):
            return [_as_tokens(each) for each in found]
        tiles.of_queries(of_query).copy_(found[0])
        for whole, part in zip(map(tiles.of_keys, (of_key, of_value)), found[1:], strict=True):
            if not pattern.window:
                whole.copy_(part)
            elif tiles.step >= tiles.keys:
                whole.add_(part)
            else:
                for target, overlapping in zip(whole, part, strict=True):
                    target.add_(overlapping)
    return [of_query, of_key.to(key.dtype), of_value.to(key.dtype)]


@lru_cache(maxsize=16)
def tile(bounds: tuple[int, ...], window: int) -> list[Tiles]:
    """Cut the documents into ranges of queries ("tiles"), and batch those of equal size and spacing.

    No batch has more keys than there are tokens.
    """
    starts = defaultdict(list)
    for start, queries, keys in _blocks(bounds, window):
        starts[queries, keys].append(start)
    batches = []
    for (queries, keys), (first, *others) in starts.items():
        batches.append(Tiles(first, queries, keys))
        for start in others:
            last = batches[-1]
            step = last.step or start - last.first_query
            if start == last.first_query + last.count * step and (last.count + 1) * keys <= bounds[-1]:
                batches[-1] = replace(last, count=last.count + 1, step=step)
            else:
                batches.append(Tiles(start, queries, keys))
    return batches


def _blocks(bounds: Sequence[int], window: int) -> Iterator[tuple[int, int, int]]:
    """Yield the first query, the number of queries and the number of keys of each tile."""
    # A taller block wastes more work beside the window, and a lower one takes more calls.
    height = 64 if window < 512 else 256
    for start, end in pairwise(bounds):
        causal = min(end - start, window or end)
        yield start, causal, causal
        for first in range(start + causal, end, height):
            queries = min(height, end - first)
            yield first, queries, queries + window


def _covers(tiles: Tiles, query: Tensor) -> bool:
    return tiles.count * tiles.queries == len(query)


def _as_tokens(tiled: Tensor) -> Tensor:
    return tiled.transpose(1, 2).flatten(0, 1)
