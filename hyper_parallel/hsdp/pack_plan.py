"""How one tensor maps to the rank-major rows that reduce-scatter takes and all-gather gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from hyper_parallel.layout import chunk_length, chunk_run

PackKind = Literal["identity_dim0", "same_dim_strided_identity_dim0", "chunk_cat_non_dim0"]


@dataclass(frozen=True)
class ReduceScatterPlan:
    """Says how a tensor is packed: row r is rank r's `torch.chunk` on `shard_dim`, padded and flattened."""

    pack_kind: PackKind
    shard_dim: int
    world_size: int
    packed_shape: tuple[int, int]
    unpacked_shape: tuple[int, ...]


def build_rs_plan(
    shape: Sequence[int], world_size: int, shard_dim: int = 0, *, strided: bool = False
) -> ReduceScatterPlan:
    """Plan the packing of a tensor of `shape`. A scalar counts as one row.

    `strided` says that tensor parallelism has already split dim 0, and `shape` is the local block's.
    """
    shape = tuple(shape)
    sizes = shape or (1,)
    if world_size < 1:
        raise ValueError(f"world_size must be 1 or more, not {world_size}.")
    if min(sizes) < 0:
        raise ValueError(f"The shape {shape} has a negative size.")
    if not -len(sizes) <= shard_dim < len(sizes):
        raise ValueError(f"shard_dim {shard_dim} is out of range for the shape {shape}.")
    dim = shard_dim % len(sizes)
    kind: PackKind
    if world_size == 1 or (dim == 0 and not strided):
        kind = "identity_dim0"
    elif not strided:
        kind = "chunk_cat_non_dim0"
    elif dim == 0 and shape:
        kind = "same_dim_strided_identity_dim0"
    else:
        raise ValueError(
            f"A strided plan needs a dim 0 to shard, but got shard_dim {shard_dim} of the shape {shape}. "
            "strided=True is for a parameter that tensor parallelism also splits on dim 0. For any other "
            "dim, plan the local block with strided=False."
        )
    row = math.prod(_chunk_shape(sizes, dim, world_size))
    return ReduceScatterPlan(kind, dim, world_size, (world_size, row), shape)


def pack_for_reduce_scatter(
    tensor: torch.Tensor, plan: ReduceScatterPlan, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Return `tensor` packed into `plan.packed_shape`. Without `out`, the result is a view where possible.

    `out` may have another dtype, and may be some columns of a wider buffer.
    """
    _check_shape("tensor", tensor, plan.unpacked_shape)
    if out is None:
        if packs_as_view(plan):
            return tensor.contiguous().view(plan.packed_shape)
        out = tensor.new_empty(plan.packed_shape)
    _check_shape("out", out, plan.packed_shape)
    if packs_as_view(plan) and tensor.is_contiguous():
        return out.copy_(tensor.view(plan.packed_shape))
    pairs, padding = matching_views(tensor, out, plan)
    for unpacked, packed in pairs:
        packed.copy_(unpacked)
    for part in padding:
        part.zero_()
    return out


def unpack_from_all_gather(
    packed: torch.Tensor, plan: ReduceScatterPlan, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Undo `pack_for_reduce_scatter`. `packed` may also be flat, as an all-gather leaves it."""
    if packed.shape == (math.prod(plan.packed_shape),):
        packed = packed.reshape(plan.packed_shape)
    _check_shape("packed", packed, plan.packed_shape)
    if out is None:
        if plan.pack_kind != "chunk_cat_non_dim0":
            return packed.reshape(-1)[: math.prod(plan.unpacked_shape)].view(plan.unpacked_shape)
        out = packed.new_empty(plan.unpacked_shape)
    _check_shape("out", out, plan.unpacked_shape)
    for unpacked, rows in matching_views(out, packed, plan)[0]:
        unpacked.copy_(rows)
    return out


def packs_as_view(plan: ReduceScatterPlan) -> bool:
    """Whether a contiguous tensor already lies in memory as its rows do."""
    return _is_even(plan) and plan.pack_kind != "chunk_cat_non_dim0"


def shard_of(tensor: torch.Tensor, plan: ReduceScatterPlan, rank: int) -> torch.Tensor:
    """Return a view of the part of `tensor` that `rank` holds. It may be empty."""
    if plan.world_size == 1:
        return tensor
    start, length = _extent(plan, rank)
    return tensor.narrow(plan.shard_dim, start, length)


def shard_in_row(row: torch.Tensor, plan: ReduceScatterPlan, rank: int) -> torch.Tensor:
    """Return a view of the shard in the packed `row` of `rank`, without its padding."""
    if plan.world_size == 1:
        return row.view(plan.unpacked_shape)
    chunk = row.view(_chunk_shape(plan.unpacked_shape, plan.shard_dim, plan.world_size))
    return chunk if _is_even(plan) else chunk.narrow(plan.shard_dim, 0, _extent(plan, rank)[1])


def _extent(plan: ReduceScatterPlan, rank: int) -> tuple[int, int]:
    return chunk_run(plan.unpacked_shape[plan.shard_dim], plan.world_size, rank)


def _is_even(plan: ReduceScatterPlan) -> bool:
    return (plan.unpacked_shape or (1,))[plan.shard_dim] % plan.world_size == 0


def _chunk_shape(shape: tuple[int, ...], dim: int, world_size: int) -> tuple[int, ...]:
    shape = shape or (1,)
    return (*shape[:dim], chunk_length(shape[dim], world_size), *shape[dim + 1 :])


def matching_views(
    tensor: torch.Tensor, packed: torch.Tensor, plan: ReduceScatterPlan
) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], list[torch.Tensor]]:
    """Pair up views of the same elements of `tensor` and `packed`, and list the padding of `packed`."""
    if not tensor.numel():
        return [], []
    tensor, dim = torch.atleast_1d(tensor), plan.shard_dim
    chunks = packed.unflatten(1, _chunk_shape(plan.unpacked_shape, plan.shard_dim, plan.world_size))
    chunk = chunks.size(dim + 1)
    full, rest = divmod(tensor.size(dim), chunk)
    pairs = [
        (tensor.narrow(dim, 0, full * chunk).unflatten(dim, (full, chunk)).movedim(dim, 0), chunks[:full])
    ]
    padding = [chunks[full + bool(rest) :]] if full < plan.world_size else []
    if rest:
        pairs.append((tensor.narrow(dim, full * chunk, rest), chunks[full].narrow(dim, 0, rest)))
        padding.append(chunks[full].narrow(dim, rest, chunk - rest))
    return pairs, padding


def _check_shape(role: str, tensor: torch.Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise ValueError(f"This plan needs `{role}` to have the shape {expected}, not {tuple(tensor.shape)}.")
