"""Laying a job's ranks out as a mesh."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from math import prod

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel._torch_compat import group_timeout as group_timeout
from hyper_parallel.distributed import sockets
from hyper_parallel.distributed.join import join_job
from hyper_parallel.distributed.lifetime import owned_by

_LONGEST_TIMEOUT = 2_000_000
"""The longest timeout in seconds. In milliseconds it still fits 32 bits."""


def fill_mesh_sizes(
    world_size: int, replicate: int | None, shard: int | None, tensor: int | None
) -> tuple[int, int, int]:
    """Return the sizes (replicate, shard, tensor).

    `shard`, or else `replicate`, takes the rest if it is None.
    """
    given = {"replicate": replicate, "shard": shard, "tensor": tensor}
    for axis, size in given.items():
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"The mesh size {axis}={size!r} must be a whole number of 1 or more.")
    product = (replicate or 1) * (shard or 1) * (tensor or 1)
    rest, remainder = divmod(world_size, product)
    if remainder or (replicate and shard and rest != 1):
        sizes = ", ".join(f"{axis}={size}" for axis, size in given.items() if size is not None)
        raise ValueError(
            f"A mesh with {sizes} does not fit {world_size} process(es). "
            f"Start {product} processes, or give sizes whose product is {world_size}."
        )
    if shard is None:
        return replicate or 1, rest, tensor or 1
    return replicate or rest, shard, tensor or 1


def mesh_axes(replicate: int | None, shard: int | None, tensor: int | None) -> dict[str, int]:
    """Return the size of each mesh axis in this job, by name. There is a tensor axis only if it is given."""
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    sizes = fill_mesh_sizes(world_size, replicate, shard, tensor)
    names = ("replicate", "shard") if tensor is None else ("replicate", "shard", "tensor")
    return dict(zip(names, sizes, strict=False))


def meeting_order(ranks: Sequence[int]) -> tuple[int, list[int], int]:
    """Return a sort key for a set of ranks, so that all ranks visit the sets they share in one order.

    Larger sets come first, and all ranks take a grid's axes in the same order.
    """
    first = min(ranks, default=0)
    return -len(ranks), sorted(rank - first for rank in ranks), first


class DefaultTimeout(float):
    """Marks the timeout that applies when the user has given none."""


def checked_timeout(timeout: float | timedelta) -> timedelta:
    """Validate `timeout`. A default one gives way to that of the default process group, if there is one."""
    if isinstance(timeout, DefaultTimeout) and (world := dist.group.WORLD):
        return group_timeout(world)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    # torch counts milliseconds, and reads 0 as "never".
    if not isinstance(seconds, (int, float)) or not 0.001 <= seconds <= _LONGEST_TIMEOUT:
        raise ValueError(f"timeout={timeout!r} must be from 0.001 to {_LONGEST_TIMEOUT} seconds.")
    return timedelta(seconds=seconds)


def make_mesh(backend: str, device_type: str, axes: dict[str, int], timeout: timedelta) -> DeviceMesh:
    """Make the default process group, unless the user has, and then the mesh."""
    joining = not dist.is_initialized()
    with sockets.connecting_at_first_use(prod(axes.values()) > sockets.MOST_RANKS_FULLY_CONNECTED):
        if joining:
            join_job(backend, timeout)
            _agree_on(axes)
        mesh = init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():
        if dist.get_backend(group) != "fake":
            group.set_timeout(timeout)
    if joining:
        # A rank that exits while another is still connecting to it makes that one fail.
        dist.all_reduce(torch.zeros(1, device="cpu"))
    return mesh


def exchange_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return the group that carries the all-to-alls of activations among the ranks of `group`.

    torch gives each axis of a mesh a new group, but axes that span the job share the default one. There an
    all-to-all would queue behind HSDP's prefetch, so the first call, on all ranks, makes a second group.
    """
    size = group.size()
    if size == 1 or size < dist.get_world_size() or dist.get_backend(group) == "fake":
        return group
    timeout = group_timeout(group)

    def make() -> dist.ProcessGroup:
        if dist.get_process_group_ranks(group) != list(range(size)):
            return group  # A new group would number the ranks differently.
        with sockets.connecting_at_first_use(size > sockets.MOST_RANKS_FULLY_CONNECTED):
            return dist.new_group(timeout=timeout, backend=dist.get_backend(group))

    second = owned_by(group, exchange_group, make)
    if group_timeout(second) != timeout:
        second.set_timeout(timeout)
    return second


def _agree_on(axes: dict[str, int]) -> None:
    # Ranks that make different groups would wait for each other until torch's own timeout.
    sizes = torch.tensor([axes["replicate"], axes["shard"], axes.get("tensor", 0)], device="cpu")
    extremes = torch.stack([sizes, -sizes])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if not torch.equal(extremes[0], -extremes[1]):
        raise ValueError(
            f"Ranks ask for different meshes; rank {dist.get_rank()} for {axes}. Give all the same sizes in "
            "init_mesh."
        )
