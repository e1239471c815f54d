"""`fully_shard`, and the two functions that come with it in FSDP2."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.hooks import Unit
from hyper_parallel.hsdp.init import PlacementFn, data_mesh
from hyper_parallel.hsdp.interop import show_to_other_libraries
from hyper_parallel.hsdp.module import FSDPModule, as_forward, become_sharded, unit_of
from hyper_parallel.hsdp.param_group import registry_of
from hyper_parallel.hsdp.policies import DataParallelMeshDims, MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.hsdp.state import HSDPState
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.interface import IN_USE
from hyper_parallel.platform.lookup import platform_for


def fully_shard(
    module: nn.Module | Sequence[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
    replicate_params: Collection[nn.Parameter] | None = None,
    bucket_bytes: int | None = None,
    shard_over_replicas: bool = False,
) -> Any:
    """Shard `module`, or a list of modules, in place, as one unit that is gathered and reduced together.

    Its parameters become DTensors, except those of units within it, so shard from the inside out.
    Every rank of the mesh calls this for the same modules, in the same order.

    Args:
        mesh: The axes are (shard,) or (replicate, shard). By default all ranks shard.
        reshard_after_forward: Whether to free the whole weights until backward. None means True, except for
            the root. A number keeps them spread over that many neighbouring ranks.
        shard_placement_fn: Gives a parameter's `Shard(dim)`, or None for dim 0. In FSDP2's
            `ShardPlacementResult`, it may give a mesh too.
        mp_policy: The dtypes to compute and reduce in.
        offload_policy: `CPUOffloadPolicy()` keeps the shards in host memory.
        ignored_params: These are not sharded, and their gradients are not reduced.
        dp_mesh_dims: The data-parallel axes of `mesh`, on all of which the parameters are then DTensors.
        replicate_params: These stay whole on every rank, with averaged gradients. Scalars always do.
        bucket_bytes: Reduce gradients in buckets of at most this size, each as soon as it is full.
            None means one bucket, and 0 means one for each parameter.
        shard_over_replicas: Shard trainable parameters, their gradients and so the optimizer's state over
            the replicas too. Each forward then gathers a working copy of the shard from them.
    """
    mesh = _default_mesh() if mesh is None else mesh
    data = data_mesh(mesh, dp_mesh_dims)
    registry = registry_of(platform_for(mesh.device_type))
    with registry.scope_of(data.mesh).agreement.all_or_none("fully_shard", ValueError):
        modules = _outermost([module] if isinstance(module, nn.Module) else module)
        reshard = _checked_reshard(reshard_after_forward, data.shard_count)
    state = HSDPState(
        modules,
        mesh=mesh,
        shard_placement_fn=shard_placement_fn,
        mp_policy=mp_policy,
        offload_policy=offload_policy,
        ignored_params=ignored_params,
        dp_mesh_dims=dp_mesh_dims,
        replicate_params=replicate_params,
        bucket_bytes=bucket_bytes,
        shard_over_replicas=shard_over_replicas,
    )
    state.group.settings.reshard_after_forward = reshard
    unit = Unit(state)
    for member in modules:
        become_sharded(member)
    show_to_other_libraries(unit)
    return module


fully_shard.state = lambda module: unit_of(module).state if isinstance(module, FSDPModule) else None  # type: ignore[attr-defined]


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Make a method of `module`, such as `generate`, unshard as forward does. Non-units are left alone."""
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}.")
    setattr(module, method_name, as_forward(module, getattr(module, method_name)))


def share_comm_ctx(modules: Iterable[FSDPModule]) -> None:
    """Check that `modules` share streams and staging buffers, as all units on one platform do."""
    if len({unit_of(module).group.registry for module in modules}) > 1:
        raise NotImplementedError(
            "Units on different platforms cannot share streams. Give share_comm_ctx only modules that are "
            "on one type of device."
        )


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    modules = list(dict.fromkeys(modules))
    if not modules:
        raise ValueError("fully_shard got an empty list. Give it a module, or a list of modules.")
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"fully_shard takes modules, not {type(module).__name__}.")
        if api := compat.data_parallel_api(module):
            raise ValueError(
                f"This {type(module).__name__} is already a unit of {api}. Call fully_shard once on it."
            )
        if type(module).forward is nn.Module.forward and isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise ValueError(
                f"A {type(module).__name__} has no forward. Shard its members, or a list of them."
            )
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if module not in inner]


def _checked_reshard(setting: bool | int | None, shards: int) -> bool | int | None:
    if setting is None or isinstance(setting, bool):
        return setting
    if not isinstance(setting, int) or setting < 1 or shards % setting:
        raise ValueError(
            f"reshard_after_forward must be a bool, None or a divisor of {shards} shards, not {setting!r}."
        )
    return False if setting == 1 else True if setting == shards else setting


def _default_mesh() -> DeviceMesh:
    platform = IN_USE.checking or IN_USE.made_mesh or get_platform()
    if not dist.is_initialized():
        platform.init_mesh()
    make = functools.partial(
        init_device_mesh, platform.device.type, (dist.get_world_size(),), mesh_dim_names=("shard",)
    )
    return owned_by(None, (DeviceMesh, platform.device.type), make)
