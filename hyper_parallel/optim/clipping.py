"""Gradient clipping by the norm of the whole tensors, for any mix of meshes and plain tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from math import inf

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from hyper_parallel._torch_compat import (
    foreach_clamp_max_,
    foreach_clamp_min_,
    foreach_mul_,
    foreach_norm,
    local_tensor,
)
from hyper_parallel.optim.elementwise import arithmetic_dtype, cut
from hyper_parallel.optim.params import settle_gradient, work_device
from hyper_parallel.platform.lookup import platform_for
from hyper_parallel.platform.transfers import upload

Groups = tuple[dist.ProcessGroup, ...]
_Placed = tuple[DeviceMesh, tuple[Placement, ...]]


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Clip as `torch.nn.utils.clip_grad_norm_` does, and return the total norm as a plain tensor.

    Every rank of the parameters' meshes must call it. A plain tensor counts once, with this rank's values.
    `foreach` only chooses kernels in torch, and has no effect here: the platform chooses them.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0 or 'inf', not {norm_type!r}.")
    # Parameters without a gradient count too, so that all ranks make the same collectives.
    alike: dict[tuple[Groups, Groups, torch.device], list[torch.Tensor]] = {}
    groups_of: dict[_Placed | None, tuple[Groups, Groups]] = {}
    for param in (params := _settled(parameters)):
        layout = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
        if layout not in groups_of:
            groups_of[layout] = _groups(param)
        grads = alike.setdefault((*groups_of[layout], work_device(param)), [])
        if param.grad is not None:
            grads.append(local_tensor(param.grad))
    if not alike:
        return torch.tensor(0.0)

    norms = []
    for (split, copy, device), grads in alike.items():
        local = torch.linalg.vector_norm(local_norms(grads, order, device), order) if grads else None
        local = torch.zeros((), device=device) if local is None else local
        norms.append(logical_norms(local.view(1), order, split, copy))
    if any(layout and layout[0].get_coordinate() is None for layout in groups_of):
        _check_meshes({p.device_mesh for p in params if isinstance(p, DTensor) and p.requires_grad})
    total = torch.linalg.vector_norm(torch.cat([norm.to(norms[0].device) for norm in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {order} is non-finite, so they cannot be clipped. "
            "To scale them by it anyway, pass error_if_nonfinite=False."
        )
    factor = clip_factor(total, float(max_norm))
    for grads in _by_device_and_dtype(chain.from_iterable(alike.values())):
        _scale_(grads, factor.to(grads[0].device))
    return total


@torch.no_grad()
def clip_grad_value_(
    parameters: torch.Tensor | Iterable[torch.Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clip as `torch.nn.utils.clip_grad_value_` does. A gradient that is still `Partial` is reduced first."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must be 0 or more, not {clip_value!r}.")
    clamp_([local_tensor(p.grad) for p in _settled(parameters) if p.grad is not None], float(clip_value))


def clamp_(tensors: Iterable[torch.Tensor], limit: float) -> None:
    for alike in _by_device_and_dtype(tensors):
        foreach_clamp_min_(alike, -limit)
        foreach_clamp_max_(alike, limit)


def clip_factor(norm: torch.Tensor, max_norm: float | torch.Tensor) -> torch.Tensor:
    return (max_norm / (norm + 1e-6)).clamp_(max=1.0)


def local_norms(
    tensors: Sequence[torch.Tensor], order: float, device: torch.device, limit: int | None = None
) -> torch.Tensor:
    """Return each tensor's norm on `device`, in fp32 or better.

    At most `limit` elements are upcast at once.
    """
    norms: dict[int, torch.Tensor] = {}
    for alike in _by_device_and_dtype(tensor for tensor in tensors if tensor.numel()):
        dtype = arithmetic_dtype(alike[0].dtype)
        if limit is not None and dtype != alike[0].dtype:
            parts = [torch.stack(foreach_norm(cut(tensor, limit), order, dtype=dtype)) for tensor in alike]
            values = foreach_norm(parts, order)
        else:
            values = foreach_norm(alike, order, dtype=dtype)
        if alike[0].device != device:
            values = upload(torch.stack(values), device).unbind()
        norms.update(zip(map(id, alike), values, strict=True))
    zero = torch.zeros((), device=device)
    return torch.stack([norms.get(id(tensor), zero) for tensor in tensors])


def logical_norms(norms: torch.Tensor, order: float, split: Groups, copy: Groups) -> torch.Tensor:
    """Reduce the norms of shards to those of the whole tensors, with the same bits on every rank.

    `split` has the process groups that shard the tensors, and `copy` those that replicate them.
    """
    if not split and not copy:
        return norms
    collectives = platform_for(norms.device).collectives
    powers = norms.float() if order == inf else norms.float().pow(order)
    # MAX may drop a NaN, so it travels as a flag.
    packed = torch.cat([powers.nan_to_num(0.0, inf), powers.isnan().float()])
    # Replicas' sums may differ in the last bit, and their weights would then drift apart.
    for group in split + copy:
        collectives.all_reduce(packed, group, "sum" if order != inf and group in split else "max").wait()
    powers, nans = packed.chunk(2)
    return (powers if order == inf else powers.pow(1 / order)).masked_fill(nans > 0, torch.nan)


def _settled(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters without duplicates, after giving each gradient its parameter's placements."""
    listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    params = list({id(param): param for param in listed}.values())
    for param in params:
        settle_gradient(param)
    return params


def _groups(param: torch.Tensor) -> tuple[Groups, Groups]:
    """Return the process groups that shard the tensor, and those that replicate it."""
    if not isinstance(param, DTensor) or param.device_mesh.get_coordinate() is None:
        return (), ()
    mesh = param.device_mesh
    axes = [(mesh.get_group(a), p.is_replicate()) for a, p in enumerate(param.placements) if mesh.size(a) > 1]
    return tuple(group for group, copy in axes if not copy), tuple(group for group, copy in axes if copy)


def _check_meshes(meshes: set[DeviceMesh]) -> None:
    """Raise if a mesh leaves out this rank, but not those that share its other parameters."""
    for foreign in (mesh for mesh in meshes if mesh.get_coordinate() is None):
        own = (mesh.mesh.flatten().tolist() for mesh in meshes if mesh.get_coordinate() is not None)
        if set(ranks := foreign.mesh.flatten().tolist()).intersection(chain.from_iterable(own)):
            raise ValueError(
                f"A parameter lies on ranks {ranks} alone, so this rank would clip those that it shares with "
                "them by another norm. Clip that parameter in a call of its own."
            )


def _by_device_and_dtype(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(alike.values())


def _scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    if platform_for(factor.device).capabilities.foreach_tensor_scalar:
        foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)
