"""Turning a unit's modules into sharded parameters: find them, check them on all ranks, then cut them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.hsdp.comm.tensors import ShardDevice, Sharding
from hyper_parallel.hsdp.param import ShardedParam, Slot
from hyper_parallel.hsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, as_our_policy
from hyper_parallel.hsdp.structure import own_modules
from hyper_parallel.platform import Platform


@dataclass(frozen=True)
class Options:
    mesh: DeviceMesh
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None
    ignored_params: Collection[nn.Parameter]
    replicate_params: Collection[nn.Parameter]
    bucket_bytes: int | None


def checked_options(
    mesh: DeviceMesh,
    mp_policy: MixedPrecisionPolicy,
    offload_policy: OffloadPolicy,
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None,
    ignored_params: Collection[nn.Parameter] | None,
    replicate_params: Collection[nn.Parameter] | None,
    bucket_bytes: int | None,
) -> Options:
    if bucket_bytes is not None and (type(bucket_bytes) is not int or bucket_bytes < 0):
        raise ValueError(f"bucket_bytes must be None or a whole number of 0 or more, not {bucket_bytes!r}.")
    return Options(
        mesh,
        as_our_policy("mp_policy", mp_policy, MixedPrecisionPolicy),
        as_our_policy("offload_policy", offload_policy, CPUOffloadPolicy, OffloadPolicy),
        shard_placement_fn,
        list(ignored_params or ()),
        list(replicate_params or ()),
        bucket_bytes,
    )


def data_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The axes of `mesh` to replicate and to shard over."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, such as get_platform().init_mesh() gives, not {mesh!r}.")
    if mesh.mesh_dim_names == ("replicate", "shard", "tensor"):
        return mesh["replicate", "shard"]
    if mesh.ndim > 2:
        raise ValueError(
            f"fully_shard takes a (shard,) or (replicate, shard) mesh, not {mesh}. Slice it first."
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"This rank is not in {mesh}. Call fully_shard on the mesh's ranks only.")
    return mesh


def shard_params(
    roots: Sequence[nn.Module],
    unit: int,
    name: str,
    options: Options,
    platform: Platform,
    agreement: Agreement,
) -> list[ShardedParam]:
    """Replace the parameters of `roots` with shards. If any rank objects, all raise and nothing changes."""
    with agreement.all_or_none("fully_shard", ValueError):
        found = _describe(roots, unit, name, options, platform)
    settings = [_settings(options), f"bucket_bytes={options.bucket_bytes}"]
    agreement.require_same(name, [_summary(param, original) for param, original, _ in found] + settings)
    for param, original, earlier in found:
        param.take_over(original, earlier)
    for _, module in own_modules(roots):
        for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if not buffer.is_meta and buffer.device != platform.device:
                setattr(module, key, buffer.to(platform.device))
    return [param for param, _, _ in found]


def _describe(
    roots: Sequence[nn.Module], unit: int, unit_name: str, options: Options, platform: Platform
) -> list[tuple[ShardedParam, nn.Parameter, ShardedParam | None]]:
    ignored, replicated = (
        {id(p) for p in params} for params in (options.ignored_params, options.replicate_params)
    )
    if ignored & replicated:
        raise ValueError("A parameter is in both ignored_params and replicate_params. Choose one.")
    device = ShardDevice(platform.device, offloaded=False, pinned=False)
    if isinstance(options.offload_policy, CPUOffloadPolicy):
        pinned = options.offload_policy.pin_memory and platform.capabilities.pinned_memory
        device = ShardDevice(torch.device("cpu"), offloaded=True, pinned=pinned)
    places: dict[int, tuple[str, nn.Parameter, list[Slot]]] = {}
    for prefix, module in own_modules(roots):
        for key, original in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(original) not in ignored:
                places.setdefault(id(original), (f"{unit_name}.{prefix}{key}", original, []))[2].append(
                    (module, key)
                )
    found = []
    for name, original, slots in places.values():
        earlier = ShardedParam.managing(original, slots)
        if earlier is not None and original is earlier.sharded:
            sharding = earlier.sharding
        else:
            dim = None if id(original) in replicated else _shard_dim(name, original, options)
            try:
                sharding = Sharding.of(original, options.mesh, dim)
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"Cannot shard {name}: {error}") from error
        param = ShardedParam(
            name=name, unit=unit, slots=slots, sharding=sharding, device=device, settings=_settings(options)
        )
        if earlier is not None and (earlier.settings, earlier.sharding) != (param.settings, sharding):
            raise ValueError(
                f"{earlier.name} (unit {earlier.unit}) and {name} (unit {param.unit}) are one weight, "
                f"but their units differ: the first has {earlier.settings}, {earlier.sharding.placements}; "
                f"the second has {param.settings}, {sharding.placements}. "
                "Give both the same, or put them in one unit: fully_shard([a, b])."
            )
        found.append((param, original, earlier))
    return found


def _shard_dim(name: str, param: nn.Parameter, options: Options) -> int | None:
    if nn.parameter.is_lazy(param):
        raise ValueError(f"{name} has no shape yet. Run the lazy module once before fully_shard.")
    if compat.is_wrapper_subclass(compat.local_tensor(param)) or param.layout != torch.strided:
        raise NotImplementedError(f"{name} is not a dense tensor or DTensor. Put it in ignored_params.")
    if isinstance(param, DTensor) and param.device_mesh.mesh_dim_names is None:
        raise ValueError(f"{name}'s mesh has no axis names. Slice both meshes from one with names.")
    if param.dim() == 0:
        return None
    placement: Any = options.shard_placement_fn(param) if options.shard_placement_fn else None
    if placement is not None and not isinstance(placement, Shard):
        raise NotImplementedError(
            f"shard_placement_fn gave {placement!r} for {name}, but may give only Shard(dim) or None. "
            "Use replicate_params to replicate it, or a unit of its own for another mesh."
        )
    return 0 if placement is None else placement.dim


def _settings(options: Options) -> str:
    ranks = options.mesh.mesh
    shown = (
        ranks.tolist()
        if ranks.numel() <= 16
        else f"{tuple(ranks.shape)} #{hash(tuple(ranks.flatten().tolist())):x}"
    )
    return f"the mesh {shown}, {options.mp_policy}, {options.offload_policy}"


def _summary(param: ShardedParam, original: nn.Parameter) -> str:
    return (
        f"{param.name} of shape {tuple(original.shape)}, {original.dtype}, "
        f"placed as {param.sharding.placements}{'' if original.requires_grad else ', frozen'}"
    )
