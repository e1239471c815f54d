"""Turning a unit's modules into sharded parameters: find them, check them on all ranks, then cut them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.hsdp.comm.extension import has_extension
from hyper_parallel.hsdp.comm.tensors import ShardDevice, Sharding
from hyper_parallel.hsdp.param import ShardedParam, Slot
from hyper_parallel.hsdp.placement import DataMesh, chosen_place, sharding_of
from hyper_parallel.hsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, as_our_policy
from hyper_parallel.hsdp.structure import own_modules
from hyper_parallel.platform import Platform

PlacementFn = Callable[[nn.Parameter], Any]
"""Gives None, `Shard(dim)`, or FSDP2's `ShardPlacementResult`."""


@dataclass(frozen=True)
class Options:
    data: DataMesh
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    shard_placement_fn: PlacementFn | None
    ignored_params: Collection[nn.Parameter]
    replicate_params: Collection[nn.Parameter]
    bucket_bytes: int | None


def checked_options(
    data: DataMesh,
    mp_policy: MixedPrecisionPolicy,
    offload_policy: OffloadPolicy,
    shard_placement_fn: PlacementFn | None,
    ignored_params: Collection[nn.Parameter] | None,
    replicate_params: Collection[nn.Parameter] | None,
    bucket_bytes: int | None,
) -> Options:
    if bucket_bytes is not None and (type(bucket_bytes) is not int or bucket_bytes < 0):
        raise ValueError(f"bucket_bytes must be None or a whole number of 0 or more, not {bucket_bytes!r}.")
    return Options(
        data,
        as_our_policy("mp_policy", mp_policy, MixedPrecisionPolicy),
        as_our_policy("offload_policy", offload_policy, CPUOffloadPolicy, OffloadPolicy),
        shard_placement_fn,
        list(ignored_params or ()),
        list(replicate_params or ()),
        bucket_bytes,
    )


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
        if (api := compat.data_parallel_api(module)) and {id(p) for p in module.parameters()} - ignored:
            raise ValueError(
                f"torch's {api} already reduces the gradients of {unit_name}.{prefix.rstrip('.')}. Use "
                "hyper_parallel's fully_shard there too, or put that module's parameters in ignored_params."
            )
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
            sharding = _sharding(name, original, id(original) in replicated, options)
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


def _sharding(name: str, param: nn.Parameter, is_replicated: bool, options: Options) -> Sharding:
    if nn.parameter.is_lazy(param):
        raise ValueError(f"{name} has no shape yet. Run the lazy module once before fully_shard.")
    local = compat.local_tensor(param)
    is_extended = has_extension(local)
    if param.layout != torch.strided or (compat.is_wrapper_subclass(local) and not is_extended):
        raise NotImplementedError(
            f"{name} is neither a dense tensor, a DTensor, nor a subclass with both fsdp_pre_all_gather and "
            "fsdp_post_all_gather. If it is frozen, put it in ignored_params, which reduces no gradient."
        )
    if isinstance(param, DTensor) and param.device_mesh.mesh_dim_names is None:
        raise ValueError(f"{name}'s mesh has no axis names. Slice both meshes from one with names.")
    is_cut = param.dim() > 0 and not is_replicated
    choice = options.shard_placement_fn(param) if options.shard_placement_fn and is_cut else None
    data, dim = chosen_place(name, choice, options.data)
    try:
        sharding = sharding_of(param, data, dim if is_cut else None)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"Cannot shard {name}: {error}") from error
    pack = sharding.pack
    if is_extended and pack.shard_dim and local.size(pack.shard_dim) % pack.world_size:
        raise ValueError(f"{name} has an all-gather extension, so only its dim 0 may be sharded unevenly.")
    return sharding


def _settings(options: Options) -> str:
    ranks = options.data.mesh.mesh
    shown = (
        ranks.tolist()
        if ranks.numel() <= 16
        else f"{tuple(ranks.shape)} #{hash(tuple(ranks.flatten().tolist())):x}"
    )
    return f"the mesh {shown}, {options.mp_policy}, {options.offload_policy}"


def _summary(param: ShardedParam, original: nn.Parameter) -> str:
    mesh, local = param.sharding.data_mesh, compat.local_tensor(original)
    kind = f", a {type(local).__name__}" if has_extension(local) else ""
    return (
        f"{param.name} of shape {tuple(original.shape)}, {original.dtype}, "
        f"placed as {param.sharding.placements} over the axes {mesh.mesh_dim_names} of {tuple(mesh.shape)}"
        f"{kind}{'' if original.requires_grad else ', frozen'}"
    )
