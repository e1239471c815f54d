"""A DTensor's placements as plain numbers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, product
from math import prod

from torch.distributed.tensor import DTensor, Placement, Shard

from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.layout.blocks import Block, Shape

Run = tuple[int, int]
"""A range of indices along one dim, as (start, length)."""


@dataclass(frozen=True)
class Split:
    """Says that a mesh axis cuts `dim` as `torch.chunk` does.

    `factor` is the `split_factor` of a strided shard.
    """

    dim: int
    factor: int = 1

    @property
    def placement(self) -> Shard | StridedShard:
        return StridedShard(self.dim, split_factor=self.factor) if self.factor > 1 else Shard(self.dim)


@dataclass(frozen=True)
class Layout:
    """Says how a tensor of `shape` is sharded on a mesh. An axis whose split is None replicates it."""

    shape: Shape
    mesh_shape: Shape = ()
    splits: tuple[Split | None, ...] = ()

    @classmethod
    def of(cls, tensor: DTensor) -> Layout:
        return cls.from_placements(tensor.shape, tensor.device_mesh.shape, tensor.placements)

    @classmethod
    def from_placements(
        cls, shape: Sequence[int], mesh_shape: Sequence[int], placements: Sequence[Placement]
    ) -> Layout:
        splits: list[Split | None] = []
        for placement in placements:
            if isinstance(placement, StridedShard):
                splits.append(Split(placement.dim % len(shape), int(placement.split_factor)))
            elif isinstance(placement, Shard):
                splits.append(Split(placement.dim % len(shape)))
            elif placement.is_replicate():
                splits.append(None)
            else:
                raise ValueError(f"its placement {placement} is neither Shard nor Replicate")
        return cls(tuple(shape), tuple(mesh_shape), tuple(splits))

    def runs(self, dim: int, coordinate: Shape, cuts: int | None = None) -> list[Run]:
        """Return the indices along `dim` that the rank at `coordinate` holds, in its local order.

        With `cuts`, return what it holds after only that many of the dim's cuts.
        """
        return self._runs_after(self._cuts[dim][:cuts], dim, coordinate)

    def runs_in_mesh_order(self, dim: int, coordinate: Shape) -> list[Run]:
        """Return the indices that torch's checkpoints assume a rank holds.

        They cut in the order of the mesh axes.
        """
        cuts = [(axis, split.factor) for axis, split in enumerate(self.splits) if split and split.dim == dim]
        return self._runs_after(cuts, dim, coordinate)

    def chunk_of_runs(self, dim: int, coordinate: Shape, axis: int) -> list[Run]:
        """Return the indices that a rank would hold if `axis` cut its present shard once more along `dim`."""
        return self._runs_after([*self._cuts[dim], (axis, 1)], dim, coordinate)

    def _runs_after(self, cuts: Sequence[tuple[int, int]], dim: int, coordinate: Shape) -> list[Run]:
        chunks = tuple((factor, self.mesh_shape[axis], coordinate[axis]) for axis, factor in cuts)
        return list(_cut(self.shape[dim], chunks)[0])

    def cuts_to_undo(self, coordinate: Shape) -> Iterator[tuple[int, Split, Shape]]:
        """Yield each cut's axis, split and earlier shape, in the order in which all-gathers undo them.

        Outer axes come first where there is a choice.
        """
        left = [len(cuts) for cuts in self._cuts]
        while any(left):
            axis, factor, dim = min((*self._cuts[dim][n - 1], dim) for dim, n in enumerate(left) if n)
            left[dim] -= 1
            lengths = (sum(n for _, n in self.runs(at, coordinate, cuts)) for at, cuts in enumerate(left))
            yield axis, Split(dim, factor), tuple(lengths)

    def holds_one_run(self, dim: int) -> bool:
        """Whether each rank's indices along `dim` are contiguous."""
        return all(factor == 1 for _, factor in self._cuts[dim])

    def axes_cutting_only_at(self, dim: int, bounds: Set[int]) -> tuple[int, ...]:
        """Return the axes of the first cuts of `dim`, while all their shards begin and end at `bounds`."""
        axes: list[int] = []
        for axis, factor in self._cuts[dim]:
            sizes = [size if at in (*axes, axis) else 1 for at, size in enumerate(self.mesh_shape)]
            shards = (run for at in product(*map(range, sizes)) for run in self.runs(dim, at, len(axes) + 1))
            if factor != 1 or not all(start in bounds and start + n in bounds for start, n in shards):
                break
            axes.append(axis)
        return tuple(axes)

    def local_shape(self, coordinate: Shape) -> Shape:
        return tuple(sum(n for _, n in self.runs(dim, coordinate)) for dim in range(len(self.shape)))

    def blocks(self, coordinate: Shape) -> list[Block]:
        """List the boxes of the whole tensor that the rank at `coordinate` holds."""
        by_dim = []
        for dim in range(len(self.shape)):
            runs = self.runs(dim, coordinate)
            local_starts = accumulate((n for _, n in runs), initial=0)
            by_dim.append([(start, n, at) for (start, n), at in zip(runs, local_starts, strict=False)])
        return [Block(*zip(*box, strict=True)) if box else Block((), (), ()) for box in product(*by_dim)]

    @cached_property
    def largest_local_shape(self) -> Shape:
        # The first chunk is never the smaller one.
        return self.local_shape((0,) * len(self.mesh_shape))

    @cached_property
    def _cuts(self) -> list[list[tuple[int, int]]]:
        """For each dim, the (axis, factor) of each cut, in the order in which they are made."""
        cuts: list[list[tuple[int, int]]] = [[] for _ in self.shape]
        splits = [(axis, split) for axis, split in enumerate(self.splits) if split is not None]
        for axis, split in reversed(splits):
            later = cuts[split.dim]
            sizes = [self.mesh_shape[other] for other, _ in later]
            # FSDP over tensor parallelism chunks what the later axes left. With uneven sizes that
            # differs from a strided cut made first, so the order is restored where the factor tells it.
            before = next((n for n in range(len(later) + 1) if prod(sizes[:n]) == split.factor), None)
            later.insert(before or 0, (axis, split.factor if before is None else 1))
        return cuts


def shard_placement(dim: int, later_axes: Iterable[tuple[int, Placement]]) -> Shard | StridedShard:
    """Return the placement of a mesh axis that shards `dim` of what the axes after it have left.

    `later_axes` gives the size and placement of each of those, such as that of tensor parallelism. DTensor
    cuts in the order of the axes, so the placement is strided if one of them shards `dim` too.
    """
    sizes = (size for size, each in later_axes if isinstance(each, Shard | StridedShard) and each.dim == dim)
    return Split(dim, prod(sizes)).placement


def chunk_length(length: int, chunks: int) -> int:
    """Return the length of the first of `torch.chunk`'s pieces, to which shards are padded."""
    return -(-length // chunks)


def chunk_run(length: int, chunks: int, index: int) -> Run:
    """Return the start and length of piece `index` of `torch.chunk`. The last pieces may be empty."""
    full = chunk_length(length, chunks)
    start = min(length, full * index)
    return start, min(full, length - start)


# Ranks share their first cuts, and a strided one leaves thousands of runs in a large job.
@lru_cache(maxsize=256)
def _cut(length: int, chunks: tuple[tuple[int, int, int], ...]) -> tuple[tuple[Run, ...], Shape]:
    """Return the runs left after each (factor, chunks, index) cut, and their local starts and end."""
    if not chunks:
        return ((0, length),) * (length > 0), (0, length)
    (runs, starts), (factor, count, index) = _cut(length, chunks[:-1]), chunks[-1]
    kept: list[Run] = []
    for part in range(factor):
        part_start, part_length = chunk_run(starts[-1], factor, part)
        start, n = chunk_run(part_length, count, index)
        low, end = part_start + start, part_start + start + n
        while low < end:
            at = bisect_right(starts, low) - 1
            high = min(end, starts[at + 1])
            kept.append((runs[at][0] + low - starts[at], high - low))
            low = high
    return tuple(kept), tuple(accumulate((n for _, n in kept), initial=0))
