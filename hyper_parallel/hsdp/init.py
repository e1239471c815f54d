"""Turning a unit's modules into sharded parameters: find them, place them, check all ranks, then cut."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.extensions import has_extension
from hyper_parallel.hsdp.comm.plan import ParamSpec
from hyper_parallel.hsdp.pack_plan import build_rs_plan
from hyper_parallel.hsdp.param import ShardDevice, ShardedParam, Sharding, Slot
from hyper_parallel.hsdp.policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
    as_our_policy,
    policy_for,
)
from hyper_parallel.layout import shard_placement
from hyper_parallel.layout.replicas import replica_placement
from hyper_parallel.platform import Platform

UNIT_ATTRIBUTE = "_hsdp_unit"
"""`fully_shard` sets this attribute on each module of a unit."""
PlacementFn = Callable[[nn.Parameter], Any]
"""A `shard_placement_fn` gives None, `Shard(dim)`, or FSDP2's `ShardPlacementResult`."""
Placements = tuple[Placement, ...]


@dataclass(frozen=True)
class DataMesh:
    """The data-parallel mesh of a parameter: the axes that its gradient is reduced over."""

    mesh: DeviceMesh
    """The axes are (shard,) or (replicate, shard), or (replicate,) if `shards` is False."""
    shards: bool = True
    full: DeviceMesh | None = None
    """The mesh that the parameters are DTensors on, if `dp_mesh_dims` was given."""
    dims: DataParallelMeshDims | None = None

    @property
    def shard_count(self) -> int:
        return self.mesh.size(self.mesh.ndim - 1) if self.shards else 1

    @property
    def replica_count(self) -> int:
        return self.mesh.size() // self.shard_count


@dataclass(frozen=True)
class Options:
    """The arguments of `fully_shard` that say how parameters are sharded."""

    data: DataMesh
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    shard_placement_fn: PlacementFn | None
    ignored_params: Collection[nn.Parameter]
    replicate_params: Collection[nn.Parameter]
    bucket_bytes: int | None
    shard_over_replicas: bool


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
                setattr(module, key, _moved(buffer, platform.device))
    return [param for param, _, _ in found]


def _moved(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `buffer` to `device` once, so that modules that share it, in any unit, share the copy."""
    copies = owned_by(None, (_moved, device), WeakIdKeyDictionary)
    if buffer not in copies or (copy := copies[buffer]()) is None:
        copies[buffer] = weakref.ref(copy := buffer.to(device))
    return copy


def _describe(
    roots: Sequence[nn.Module], unit: int, unit_name: str, options: Options, platform: Platform
) -> list[tuple[ShardedParam, nn.Parameter, ShardedParam | None]]:
    """Plan each parameter's sharding, and change nothing.

    Return for each its `ShardedParam`, the original, and the `ShardedParam` of an earlier unit that shares
    it.
    """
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
            own = replace(options, mp_policy=policy_for(slots, options.mp_policy))
            sharding = _sharding(name, original, id(original) in replicated, own)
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
        raise ValueError(
            f"{name} is a DTensor on a mesh with no axis names. Slice that mesh, and the one for "
            "fully_shard, from one mesh that has mesh_dim_names."
        )
    is_cut = param.dim() > 0 and not is_replicated
    choice = options.shard_placement_fn(param) if options.shard_placement_fn and is_cut else None
    data, dim = _chosen_place(name, choice, options.data)
    try:
        sharding = _sharding_on(param, data, dim if is_cut else None)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"Cannot shard {name}: {error}") from error
    pack = sharding.pack
    if is_extended and pack.shard_dim and local.size(pack.shard_dim) % pack.world_size:
        raise ValueError(
            f"{name} has an all-gather extension, so only its dim 0 may be sharded unevenly. Shard it on "
            f"dim 0, or on a dim that {pack.world_size} ranks divide."
        )
    if options.shard_over_replicas and is_cut and param.requires_grad and not is_extended:
        spec = ParamSpec.under(options.mp_policy, pack, param.dtype)
        return _over_replicas(name, sharding, data, dim % param.dim(), spec)
    return sharding


def _over_replicas(name: str, sharding: Sharding, data: DataMesh, dim: int, spec: ParamSpec) -> Sharding:
    """Extend `sharding` so that the replicas cut each shard too, if DTensor has a placement for that."""
    if data.replica_count == 1:
        return sharding
    names = data.dims.replicate_names if data.dims else ()
    if len(names) > 1:
        raise NotImplementedError(
            f"shard_over_replicas takes one axis of replicas, but dp_mesh_dims gives {name} {names}. "
            "Flatten them into one axis of the mesh, or pass shard_over_replicas=False."
        )
    mesh, placements = sharding.mesh, list(sharding.placements)
    axis = (mesh.mesh_dim_names or ()).index(names[0]) if names else 0
    found = replica_placement(sharding.shape, mesh.shape, placements, axis, dim, spec.most_padding)
    if found is None:
        return sharding
    placements[axis] = found
    return replace(
        sharding,
        placements=tuple(placements),
        replica_pack=build_rs_plan(sharding.in_row.shape, data.replica_count, found.dim),
        replica=data.mesh.get_local_rank(0),
    )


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


# Which modules and parameters belong to a unit.


def find_blocks(model: nn.Module, class_names: Sequence[str] = ()) -> list[nn.Module]:
    """Find the modules to make units of: the outermost of `class_names`, or else the layers in lists."""

    def is_block(child: nn.Module, parent: nn.Module) -> bool:
        if class_names:
            return type(child).__name__ in class_names
        has_layers = any(True for layer in child.children() for _ in layer.parameters())
        has_forward = type(child).forward is not nn.Module.forward
        return isinstance(parent, nn.ModuleList | nn.Sequential) and has_layers and has_forward

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from [child] if is_block(child, parent) else search(child)

    return list(dict.fromkeys(search(model)))


def own_modules(roots: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield `roots` and what lies below them, with their paths, down to where other units begin."""
    seen = set()
    pending = [(f"{at}." if len(roots) > 1 else "", root) for at, root in enumerate(roots)][::-1]
    while pending:
        prefix, module = pending.pop()
        if module not in seen:
            seen.add(module)
            yield prefix, module
            children = [(f"{prefix}{name}.", child) for name, child in module.named_children()]
            pending += [pair for pair in reversed(children) if UNIT_ATTRIBUTE not in vars(pair[1])]


def paths_below(roots: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Map every module below `roots`, in inner units too, to its path, in the order of registration."""
    paths: dict[nn.Module, str] = {}
    for root in roots:
        for path, module in root.named_modules():
            paths.setdefault(module, path)
    return paths


_values = operator.methodcaller("values")


class Structure:
    """Remembers a unit's parameters as they were at `fully_shard`, to detect any that are added later."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self._slots = {(module, name) for _, module, name in self._parameters()}
        self._modules: list[nn.Module] = []
        self._custom: list[nn.Module] = []
        """The modules that are none of torch's own layers, and so may set attributes in their forward."""
        self._outline: list[Any] = []

    def added_parameter(self) -> str | None:
        """Name a parameter that was added after sharding, whose gradient nothing would reduce."""
        if self._outline and self._outline == self._take_outline():
            return None
        for prefix, module, name in self._parameters():
            if (module, name) not in self._slots:
                return prefix + name
        self._modules = [module for _, module in own_modules(self._roots)]
        self._custom = [m for m in self._modules if not type(m).__module__.startswith("torch.nn.")]
        self._outline = self._take_outline()
        return None

    def tensor_attributes(self) -> list[torch.Tensor]:
        """List the plain tensors that the modules keep in attributes, such as auxiliary losses."""
        values = [*chain.from_iterable(map(_values, map(vars, self._custom)))]
        return [*compress(values, map(operator.is_, map(type, values), repeat(torch.Tensor)))]

    def _parameters(self) -> Iterator[tuple[str, nn.Module, str]]:
        for prefix, module in own_modules(self._roots):
            for name, param in compat.own_parameters(module).items():
                if param is not None:
                    yield prefix, module, name

    def _take_outline(self) -> list[Any]:
        # This runs before each forward, so it has no loop in Python.
        params = chain.from_iterable(map(_values, map(compat.own_parameters, self._modules)))
        children = chain.from_iterable(map(_values, map(compat.own_modules, self._modules)))
        return [*map(operator.is_, params, repeat(None)), *children]


# On which mesh a parameter is sharded, and the DTensor that it then becomes.


def data_mesh(mesh: DeviceMesh, dp_mesh_dims: DataParallelMeshDims | None = None) -> DataMesh:
    """Pick the axes of `mesh` to replicate and to shard over."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, such as get_platform().init_mesh() gives, not {mesh!r}.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"This rank is not in {mesh}. Call fully_shard on the mesh's ranks only.")
    if dp_mesh_dims is not None:
        dims = as_our_policy("dp_mesh_dims", dp_mesh_dims, DataParallelMeshDims)
        if not set(dims.replicate_names + dims.shard_names) <= set(mesh.mesh_dim_names or ()):
            raise ValueError(f"dp_mesh_dims is {dims}, but the mesh's axes are named {mesh.mesh_dim_names}.")
        axes = [compat.flattened(mesh, names) for names in (dims.replicate_names, dims.shard_names) if names]
        return DataMesh(_joined(axes), bool(dims.shard_names), mesh, dims)
    if mesh.mesh_dim_names == ("replicate", "shard", "tensor"):
        return DataMesh(mesh["replicate", "shard"])
    if mesh.ndim > 2:
        raise ValueError(
            f"fully_shard takes a (shard,) or (replicate, shard) mesh, not {mesh}. "
            "Slice it first, or give dp_mesh_dims."
        )
    return DataMesh(mesh)


def _chosen_place(name: str, choice: Any, default: DataMesh) -> tuple[DataMesh, int]:
    """Read the mesh and the dim from what `shard_placement_fn` gave for the parameter `name`."""
    placement, data = choice, default
    if compat.is_placement_result(choice):
        placement, info = choice.placement, choice.mesh_info
        data = DataMesh(info.mesh, info.shard_mesh_dim is not None, *compat.named_axes(info))
        if info.mesh.ndim > 2 or info.shard_mesh_dim not in (None, info.mesh.ndim - 1):
            raise ValueError(f"The mesh of {name} must be (shard,) or (replicate, shard), not {info}.")
        if info.mesh.ndim == 2 and None in (info.shard_mesh_dim, info.replicate_mesh_dim):
            raise ValueError(
                f"An axis of the mesh of {name} neither shards nor replicates: {info}. Slice it off."
            )
        if info.mesh.device_type != default.mesh.device_type:
            raise ValueError(
                f"The mesh of {name} is on {info.mesh.device_type}, unlike that of its unit. Have "
                f"shard_placement_fn return a mesh on {default.mesh.device_type}, like the one of "
                "fully_shard."
            )
    if placement is not None and not isinstance(placement, Shard):
        raise NotImplementedError(
            f"shard_placement_fn gave {choice!r} for {name}, but may give only None, Shard(dim), or FSDP2's "
            "ShardPlacementResult of one of those. Use replicate_params to replicate it."
        )
    return data, 0 if placement is None else placement.dim


def _sharding_on(param: torch.Tensor, data: DataMesh, dim: int | None) -> Sharding:
    """Cut `param` along `dim` over the last axis of `data`, or replicate it if `dim` is None."""
    mesh, block = data.mesh, compat.local_tensor(param).shape
    tensor_mesh = param.device_mesh if isinstance(param, DTensor) else None
    tensor_placements = tuple(param.placements) if isinstance(param, DTensor) else ()
    (data_axes, shard_axis), shape, plain_grad = _data_axes(param, data), list(param.shape), None
    if data.full is not None and tensor_mesh is None:
        tensor_mesh = data.full
        tensor_placements, plain_grad = _annotated_placements(param, data.full, data_axes)
        for axis, split in enumerate(tensor_placements):
            if isinstance(split, Shard):
                shape[split.dim] *= data.full.size(axis)
    placement: Placement = Replicate()
    pack, rank = build_rs_plan(block, 1), 0
    if dim is not None and data.shards:
        dim = build_rs_plan(block, 1, dim).shard_dim
        tensor_axes = list(zip(tensor_mesh.shape if tensor_mesh else (), tensor_placements, strict=True))
        placement = shard_placement(dim, tensor_axes[shard_axis + 1 :])
        is_strided = isinstance(placement, compat.StridedShard)
        pack = build_rs_plan(block, data.shard_count, dim, strided=is_strided and dim == 0)
        rank = mesh.get_local_rank(mesh.ndim - 1)
    if data_axes:
        whole_mesh, placements = _on_full_mesh(data, tensor_placements, placement, shard_axis)
    else:
        whole_mesh = _joined([mesh, tensor_mesh] if tensor_mesh else [mesh])
        placements = (*[Replicate()] * (mesh.ndim - 1), placement, *tensor_placements)
    groups = mesh.get_all_groups()[::-1]
    shard_group = groups.pop(0) if pack.world_size > 1 else None
    return Sharding(
        mesh=whole_mesh,
        placements=placements,
        shape=torch.Size(shape),
        pack=pack,
        rank=rank,
        tensor_mesh=tensor_mesh,
        tensor_placements=tensor_placements,
        shard_group=shard_group,
        replica_groups=tuple(group for group in groups if group.size() > 1),
        data_ranks=mesh.size(),
        data_mesh=mesh,
        data_axes=data_axes,
        plain_grad=plain_grad,
    )


def _data_axes(param: torch.Tensor, data: DataMesh) -> tuple[tuple[int, ...], int]:
    """Return the data-parallel axes of the parameter's own mesh, and the first of them that shards, or -1."""
    if data.full is None or data.dims is None:
        return (), -1
    if isinstance(param, DTensor) and param.device_mesh != data.full:
        raise ValueError(f"with dp_mesh_dims it must lie on {data.full}, not on {param.device_mesh}.")
    names = data.full.mesh_dim_names or ()
    axes = tuple(map(names.index, data.dims.replicate_names + data.dims.shard_names))
    for axis in axes:
        if isinstance(param, DTensor) and not (found := param.placements[axis]).is_replicate():
            raise ValueError(
                f"it must be Replicate() on the data-parallel axis {names[axis]!r}, not {found!r}."
            )
    return axes, min(map(names.index, data.dims.shard_names), default=-1)


def _on_full_mesh(
    data: DataMesh, before: Placements, placement: Placement, shard_axis: int
) -> tuple[DeviceMesh, Placements]:
    """Place a shard on the full mesh. As in FSDP2, several axes that shard become one flattened axis."""
    full, dims = data.full, data.dims
    assert full is not None and dims is not None
    if len(dims.shard_names) < 2:
        return full, tuple(placement if axis == shard_axis else each for axis, each in enumerate(before))
    meshes, placements = [], []
    for axis, name in enumerate(full.mesh_dim_names or ()):
        if axis == shard_axis:
            meshes.append(data.mesh)
            placements += [*[Replicate()] * (data.mesh.ndim - 1), placement]
        elif name not in dims.replicate_names + dims.shard_names:
            meshes.append(full[name])
            placements.append(before[axis])
    return _joined(meshes), tuple(placements)


def _joined(meshes: list[DeviceMesh]) -> DeviceMesh:
    return meshes[0] if len(meshes) == 1 else compat.concatenate_meshes(meshes)


def _annotated_placements(
    param: torch.Tensor, mesh: DeviceMesh, data_axes: tuple[int, ...]
) -> tuple[Placements, Placements]:
    """Read the placements of a plain `param`, and of its gradient, from its spmd_types annotations.

    torchtitan marks its tensor- and expert-parallel blocks so. Data-parallel axes and those of one rank need
    no annotation.
    """
    # Whoever has annotated a parameter has imported it.
    spmd = sys.modules.get("spmd_types")
    types = dict(spmd.get_local_type(param)) if spmd else {}
    cuts = _axes_by_dim(spmd.get_partition_spec(param)) if spmd else {}
    pairs: list[tuple[Placement, Placement]] = []
    for at, name in enumerate(mesh.mesh_dim_names or ()):
        if at in data_axes or mesh.size(at) == 1:
            pairs.append((Replicate(), Replicate()))
            continue
        axis = spmd and spmd.MeshAxis.of(mesh.get_group(at))
        kind = types.pop(axis, None)
        dim = next((dim for dim, axes in cuts.items() if axes[:1] == [axis]), None)
        if dim is not None:
            cuts[dim].pop(0)
            pairs.append((Shard(dim), Shard(dim)))
        elif spmd and kind in (spmd.R, spmd.I):
            pairs.append((Replicate(), Partial() if kind is spmd.R else Replicate()))
        else:
            raise ValueError(
                f"with dp_mesh_dims it must be a DTensor on {mesh}, or have the spmd_types annotation R, I "
                f"or S(dim) on the axis {name!r}. Or leave out dp_mesh_dims, and pass those axes as `mesh`."
            )
    if spmd and (other := {axis: kind for axis, kind in types.items() if kind is not spmd.R}):
        raise ValueError(f"its spmd_types annotation must be R on data-parallel axes, but has {other}.")
    return tuple(own for own, _ in pairs), tuple(of_grad for _, of_grad in pairs)


def _axes_by_dim(partition_spec: Any) -> dict[int, list[Any]]:
    """List the axes that cut each dim, in order."""
    entries = enumerate(partition_spec or ())
    return {
        dim: list(each) if isinstance(each, tuple) else [each] for dim, each in entries if each is not None
    }
