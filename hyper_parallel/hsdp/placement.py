"""On which mesh a parameter is sharded, and the DTensor that it then becomes."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.annotations import annotated_placements
from hyper_parallel.hsdp.comm.pack_plan import build_rs_plan
from hyper_parallel.hsdp.comm.tensors import Sharding
from hyper_parallel.hsdp.policies import DataParallelMeshDims, as_our_policy


@dataclass(frozen=True)
class DataMesh:
    """The axes that gradients are reduced over."""

    mesh: DeviceMesh
    """(shard,) or (replicate, shard); or (replicate,) if it does not shard."""
    shards: bool = True
    full: DeviceMesh | None = None
    """With `dp_mesh_dims`, the mesh that the parameters are DTensors on."""
    dims: DataParallelMeshDims | None = None

    @property
    def shard_count(self) -> int:
        return self.mesh.size(self.mesh.ndim - 1) if self.shards else 1


def data_mesh(mesh: DeviceMesh, dp_mesh_dims: DataParallelMeshDims | None = None) -> DataMesh:
    """The axes of `mesh` to replicate and to shard over."""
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


def ranks_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def chosen_place(name: str, choice: Any, default: DataMesh) -> tuple[DataMesh, int]:
    """The mesh and the dim, from what `shard_placement_fn` gave for the parameter `name`."""
    placement, data = choice, default
    if compat.is_placement_result(choice):
        placement, info = choice.placement, choice.mesh_info
        data = DataMesh(info.mesh, info.shard_mesh_dim is not None, *compat.named_axes(info))
        if info.mesh.ndim > 2 or info.shard_mesh_dim not in (None, info.mesh.ndim - 1):
            raise ValueError(f"The mesh of {name} must be (shard,) or (replicate, shard), not {info}.")
        if info.mesh.ndim == 2 and None in (info.shard_mesh_dim, info.replicate_mesh_dim):
            raise ValueError(f"The mesh of {name} has an axis without a use: {info}. Slice it off.")
        if info.mesh.device_type != default.mesh.device_type:
            raise ValueError(f"The mesh of {name} is on {info.mesh.device_type}, unlike that of its unit.")
    if placement is not None and not isinstance(placement, Shard):
        raise NotImplementedError(
            f"shard_placement_fn gave {choice!r} for {name}, but may give only None, Shard(dim), or FSDP2's "
            "ShardPlacementResult of one of those. Use replicate_params to replicate it."
        )
    return data, 0 if placement is None else placement.dim


def sharding_of(param: torch.Tensor, data: DataMesh, dim: int | None) -> Sharding:
    """Cut `param` along `dim` over the last axis of `data`, or replicate it if `dim` is None."""
    mesh, block = data.mesh, compat.local_tensor(param).shape
    tensor_mesh = param.device_mesh if isinstance(param, DTensor) else None
    tensor_placements = tuple(param.placements) if isinstance(param, DTensor) else ()
    (data_axes, shard_axis), shape, plain_grad = _data_axes(param, data), list(param.shape), None
    if data.full is not None and tensor_mesh is None:
        tensor_mesh = data.full
        tensor_placements, plain_grad = annotated_placements(param, data.full, data_axes)
        for axis, split in enumerate(tensor_placements):
            if isinstance(split, Shard):
                shape[split.dim] *= data.full.size(axis)
    placement: Placement = Replicate()
    pack, rank = build_rs_plan(block, 1), 0
    if dim is not None and data.shards:
        dim = build_rs_plan(block, 1, dim).shard_dim
        # The axes after ours have cut first, which is not DTensor's order.
        splits = prod(
            tensor_mesh.size(axis)
            for axis, split in enumerate(tensor_placements)
            if tensor_mesh and axis > shard_axis and _cuts(split, dim)
        )
        placement = compat.StridedShard(dim, split_factor=splits) if splits > 1 else Shard(dim)
        pack = build_rs_plan(block, data.shard_count, dim, strided=splits > 1 and dim == 0)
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
    """Those of the parameter's own mesh, and the first that shards. Without any, -1."""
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
    data: DataMesh, before: tuple[Placement, ...], placement: Placement, shard_axis: int
) -> tuple[DeviceMesh, tuple[Placement, ...]]:
    """As in FSDP2, several axes that shard give way to the flattened ones, where the first was."""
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


def _cuts(placement: Placement, dim: int) -> bool:
    return isinstance(placement, Shard | compat.StridedShard) and placement.dim == dim


def _joined(meshes: list[DeviceMesh]) -> DeviceMesh:
    return meshes[0] if len(meshes) == 1 else compat.concatenate_meshes(meshes)
