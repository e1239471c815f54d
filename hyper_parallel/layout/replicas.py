"""Choosing the dim along which `shard_over_replicas` cuts each shard into the replicas' pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product
from math import prod

from torch.distributed.tensor import Placement, Shard

from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.layout.sharding import Layout, Run, Split, chunk_length

# Pieces that are cut along the shards' own dim can mostly be gathered in place, which is worth this padding.
_WELCOME_PADDING = 17 / 16
# Up to this many replicas, padding is too small to matter.
_FEW_REPLICAS = 8


def replica_placement(
    shape: Sequence[int],
    mesh_shape: Sequence[int],
    placements: Sequence[Placement],
    axis: int,
    dim: int,
    most_padding: float,
) -> Shard | StridedShard | None:
    """Find the placement on the replicas' `axis` that gives replica r the r-th chunk of each shard.

    It prefers `dim`. Beyond a few replicas, the padded chunks may total at most `most_padding` times the
    shard. Return None if no dim will do.
    """
    split = _best_split(Layout.from_placements(shape, mesh_shape, placements), axis, dim, most_padding)
    return split.placement if split else None


@lru_cache(maxsize=4096)
def _best_split(layout: Layout, axis: int, preferred: int, most_padding: float) -> Split | None:
    replicas, shard = layout.mesh_shape[axis], layout.largest_local_shape
    if not prod(shard):
        return None
    paddings = {dim: chunk_length(length, replicas) * replicas / length for dim, length in enumerate(shard)}

    def drawbacks(split: Split) -> tuple[bool, bool, float, bool]:
        is_preferred, padding = split.dim == preferred, paddings[split.dim]
        is_welcome = is_preferred and padding <= _WELCOME_PADDING
        return not _can_be_scattered(layout, split, replicas), not is_welcome, padding, not is_preferred

    splits = [
        Split(dim, prod(layout.mesh_shape[at] for at in _cutting(layout, dim) if at > axis))
        for dim, padding in paddings.items()
        if replicas <= _FEW_REPLICAS or padding <= most_padding
    ]
    return next((split for split in sorted(splits, key=drawbacks) if _is_exact(layout, axis, split)), None)


def _can_be_scattered(layout: Layout, split: Split, replicas: int) -> bool:
    """Whether torch's `distribute_tensor` can send these pieces. Strided ones must be of equal size."""
    length = layout.shape[split.dim]
    chunk = chunk_length(length, split.factor)
    return split.factor == 1 or chunk % replicas == length % replicas == 0


def _is_exact(layout: Layout, axis: int, split: Split) -> bool:
    """Whether DTensor and its checkpoints agree with what each rank holds. Uneven lengths can break that."""
    both = replace(layout, splits=(*layout.splits[:axis], split, *layout.splits[axis + 1 :]))
    axes, dim = _cutting(both, split.dim), split.dim
    is_even = layout.shape[dim] % prod(layout.mesh_shape[at] for at in axes) == 0
    if is_even and axis == axes[0] and layout.holds_one_run(dim):
        return True
    coordinates = product(*(range(n if at in axes else 1) for at, n in enumerate(layout.mesh_shape)))
    return all(
        layout.chunk_of_runs(dim, at, axis) == both.runs(dim, at) == _joined(both.runs_in_mesh_order(dim, at))
        for at in coordinates
    )


def _joined(runs: list[Run]) -> list[Run]:
    """Merge the (start, length) ranges into one if all are adjacent, or else return them unchanged."""
    is_one = all(start + length == following for (start, length), (following, _) in pairwise(runs))
    return [(runs[0][0], sum(length for _, length in runs))] if runs and is_one else runs


def _cutting(layout: Layout, dim: int) -> list[int]:
    return [axis for axis, split in enumerate(layout.splits) if split and split.dim == dim]
