"""Estimate what a run keeps off its devices: checkpoints on disk, and host memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod

from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.train.checkpoint.retention import is_due
from hyper_parallel.train.checkpoint.store import CheckpointConfig
from hyper_parallel.train.forecast.memory import STATE_BYTES, Memory, moments, row_vectors
from hyper_parallel.train.forecast.outline import Weight
from hyper_parallel.train.forecast.plans import Plans

# These are measured with torch 2.13, as docs/scaling.md describes. A piece is one rank's shard of one tensor.
_FILE_BYTES_PER_PIECE = 1_750
_FILE_BYTES_PER_TENSOR = 320
_JOINING_BYTES_PER_PIECE = 620
_LOADING_BYTES_PER_PIECE = 1_000
_PROCESS_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Checkpoint:
    tensor_bytes: int
    """The bytes of the weights, persistent buffers and optimizer state. They do not depend on the mesh."""
    pieces_estimate: int
    """The number of shards that all ranks write."""
    bytes_estimate: int
    """The size of one checkpoint's folder, with each piece's header and metadata."""
    most_on_disk: int
    """The most checkpoints that the run has at once, with its milestones and the one being written."""
    disk_bytes_estimate: int


@dataclass(frozen=True)
class HostMemory:
    """The bytes of host memory that rank 0 needs, apart from the memory of its device."""

    process_estimate: int
    """Python and the libraries."""
    offloaded: int
    initial_weights_estimate: int
    """The whole weights that a rank draws, or reads from a file, before the first step."""
    checkpoint_copy_estimate: int
    """The copy of what the rank writes, which a background save keeps for the rest of the run."""
    saving_metadata_estimate: int
    """Rank 0 alone joins the metadata of all ranks."""
    loading_metadata_estimate: int
    """Every rank reads all of a checkpoint's metadata to resume."""
    peak_estimate: int
    """Starting, resuming and saving take turns, so only the largest of them counts."""
    ranks_per_host: int
    peak_per_host_estimate: int
    """The peak of rank 0's host, with all its ranks."""


@dataclass(frozen=True)
class _Saved:
    """One tensor of a checkpoint."""

    numel: int
    itemsize: int
    largest_piece: int
    pieces: int
    copies: tuple[int, ...] = ()
    """The sizes of the mesh axes along which ranks hold the same piece."""


def forecast_checkpoint(plans: Plans) -> Checkpoint:
    tensors, config = list(_saved_tensors(plans)), plans.config
    size, pieces = sum(t.numel * t.itemsize for t in tensors), sum(t.pieces for t in tensors)
    on_disk = size + pieces * _FILE_BYTES_PER_PIECE + len(tensors) * _FILE_BYTES_PER_TENSOR
    most = _most_on_disk(config.checkpoint, config.train.steps)
    return Checkpoint(size, pieces, on_disk, most, most * on_disk)


def forecast_host_memory(
    plans: Plans, memory: Memory, checkpoint: Checkpoint, devices_per_node: int
) -> HostMemory:
    config, shares, world_size = plans.config, plans.outline.drawn_shares, prod(plans.mesh.values())
    ranks = min(devices_per_node, world_size)
    # The last save is never in the background.
    has_copy = config.checkpoint.background and checkpoint.most_on_disk > 1
    copy = _written_by_rank_0(plans) if has_copy else 0
    saving = checkpoint.pieces_estimate * _JOINING_BYTES_PER_PIECE
    loading = checkpoint.pieces_estimate * _LOADING_BYTES_PER_PIECE
    if config.checkpoint.init_from:
        initial, starters = 0, 0
    elif shares:
        # The ranks that draw are spread evenly over the job.
        initial, starters = max(shares), min(len(shares), -(-ranks // max(1, world_size // len(shares))))
    else:
        weights = (weight for part in plans.parts for weight in part.outline.weight_counts)
        initial, starters = STATE_BYTES * max(prod(weight.shape) for weight in weights), ranks
    lasting = _PROCESS_BYTES + memory.offloaded
    return HostMemory(
        process_estimate=_PROCESS_BYTES,
        offloaded=memory.offloaded,
        initial_weights_estimate=initial,
        checkpoint_copy_estimate=copy,
        saving_metadata_estimate=saving,
        loading_metadata_estimate=loading,
        peak_estimate=lasting + max(initial, loading, copy + saving),
        ranks_per_host=ranks,
        peak_per_host_estimate=ranks * lasting
        + max(starters * initial, ranks * loading, ranks * copy + saving),
    )


def _most_on_disk(config: CheckpointConfig, steps: int | None) -> int:
    """Count the checkpoints on disk while the last is written.

    If `steps` is unknown, those that `keep_every` keeps are left out.
    """
    periods = [period for period in (config.every, config.keep_every) if period]
    if steps is None:
        return 1 + config.keep * bool(periods)
    recent = {step for period in periods for step in range(period, steps, period)[-config.keep :]}
    others = sum(not is_due(step, config.keep_every) for step in sorted(recent)[-config.keep :])
    return 1 + others + ((steps - 1) // config.keep_every if config.keep_every else 0)


def _written_by_rank_0(plans: Plans) -> int:
    """Count the bytes of a checkpoint that rank 0 writes. Replicas take turns, largest tensor first."""
    by_copies: dict[tuple[int, ...], list[_Saved]] = defaultdict(list)
    for tensor in sorted(_saved_tensors(plans), key=lambda tensor: -tensor.numel):
        by_copies[tensor.copies].append(tensor)
    own = (tensor for copies, tensors in by_copies.items() for tensor in tensors[:: prod(copies)])
    return sum(tensor.largest_piece * tensor.itemsize for tensor in own)


def _saved_tensors(plans: Plans) -> Iterator[_Saved]:
    for part in plans.parts:
        of_weight = cache(lambda weight, part=part: list(_saved_with(weight, part)))
        yield from (tensor for weight in part.outline.weights for tensor in of_weight(weight))
    yield from (_Saved(size, 1, size, 1) for size in plans.outline.saved_buffer_bytes)


def _saved_with(weight: Weight, plans: Plans) -> Iterator[_Saved]:
    """Yield a weight and each tensor of its optimizer state."""
    layout, numel = weight.layout(plans.mesh), prod(weight.shape)
    local = layout.largest_local_shape
    pieces = prod(-(-length // max(1, piece)) for length, piece in zip(weight.shape, local, strict=True))
    copies = tuple(
        plans.mesh[axis] for axis, place in weight.placed_on(plans.mesh).items() if place.is_replicate()
    )
    yield _Saved(numel, weight.dtype.itemsize, prod(local), pieces, copies)
    yield from [_Saved(numel, STATE_BYTES, prod(local), pieces, copies)] * moments(weight)
    if weight.view:
        matrices = Matrices(layout, weight.view)
        rows, own = numel // matrices.columns, prod(matrices.state_shape((0,) * len(plans.mesh)))
        sharing = tuple(n for axis, n in enumerate(layout.mesh_shape) if axis not in matrices.local_axes)
        yield from [_Saved(rows, STATE_BYTES, own, -(-rows // own), sharing)] * row_vectors(plans.config)
    elif weight.group is not None and not weight.table:
        yield _Saved(1, STATE_BYTES, 1, 1)  # AdamW's count of steps.
