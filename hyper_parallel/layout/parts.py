"""Cutting this rank's part out of a whole tensor, for any DTensor. Nothing is sent."""

from __future__ import annotations

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.layout.sharding import Layout


def own_part(like: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Return the elements of `whole` that this rank holds of `like`, as a view where there is one."""
    if not isinstance(like, DTensor):
        return whole
    layout, coordinate = Layout.of(like), tuple(like.device_mesh.get_coordinate() or ())
    for dim in range(whole.dim()):
        parts = [whole.narrow(dim, *run) for run in layout.runs(dim, coordinate) or [(0, 0)]]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return whole


def sharded_like(like: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Copy this rank's part of `whole` into a tensor that is placed as `like` is."""
    if not isinstance(like, DTensor):
        return whole
    device = compat.local_tensor(like).device
    local = own_part(like, whole).to(device, copy=True, memory_format=torch.contiguous_format)
    return compat.wrap_local(
        local, compat.dtensor_spec(like.device_mesh, like.placements, like.shape, local.dtype)
    )
