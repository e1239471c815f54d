"""The tensors of one parameter: its shard, its unsharded form and its gradient, and how they are cut."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.pack_plan import ReduceScatterPlan, build_rs_plan, shard_in_row
from hyper_parallel.platform import Platform


@dataclass(frozen=True)
class Sharding:
    """How a parameter is cut. Under tensor parallelism, `pack` cuts this rank's block."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size
    pack: ReduceScatterPlan
    rank: int
    tensor_mesh: DeviceMesh | None
    tensor_placements: tuple[Placement, ...]
    shard_group: dist.ProcessGroup | None = field(compare=False)
    """None if the parameter is whole on every rank."""
    replica_groups: tuple[dist.ProcessGroup, ...] = field(compare=False)
    data_ranks: int

    @cached_property
    def in_row(self) -> tuple[torch.Size, tuple[int, ...]]:
        """The shape and strides of this rank's shard, within its packed row."""
        shard = shard_in_row(torch.empty(self.pack.packed_shape[1], device="meta"), self.pack, self.rank)
        return shard.shape, shard.stride()

    @staticmethod
    def of(param: torch.Tensor, mesh: DeviceMesh, dim: int | None) -> Sharding:
        """Cut `param` along `dim` over the mesh's last axis, or replicate it if `dim` is None."""
        tensor_mesh = param.device_mesh if isinstance(param, DTensor) else None
        tensor_placements = tuple(param.placements) if isinstance(param, DTensor) else ()
        block = compat.local_tensor(param).shape
        placement: Placement = Replicate()
        pack, rank = build_rs_plan(block, 1), 0
        if dim is not None:
            dim = build_rs_plan(block, 1, dim).shard_dim
            splits = 1
            for axis, split in enumerate(tensor_placements):
                if tensor_mesh and isinstance(split, Shard | compat.StridedShard) and split.dim == dim:
                    splits *= tensor_mesh.size(axis)
            placement = compat.StridedShard(dim, split_factor=splits) if splits > 1 else Shard(dim)
            pack = build_rs_plan(block, mesh.size(mesh.ndim - 1), dim, strided=splits > 1 and dim == 0)
            rank = mesh.get_local_rank(mesh.ndim - 1)
        placements = (*[Replicate()] * (mesh.ndim - 1), placement, *tensor_placements)
        whole_mesh = compat.concatenate_meshes([mesh, tensor_mesh]) if tensor_mesh else mesh
        groups = mesh.get_all_groups()[::-1]
        shard_group = groups.pop(0) if pack.world_size > 1 else None
        replicas = tuple(group for group in groups if group.size() > 1)
        return Sharding(
            whole_mesh,
            placements,
            param.shape,
            pack,
            rank,
            tensor_mesh,
            tensor_placements,
            shard_group,
            replicas,
            mesh.size(),
        )


@dataclass(frozen=True)
class ShardDevice:
    """Where the shards live."""

    where: torch.device
    offloaded: bool
    pinned: bool


@dataclass(eq=False, kw_only=True)
class ParamTensors:
    sharding: Sharding
    device: ShardDevice
    unsharded: nn.Parameter | None = None
    grad: torch.Tensor | None = None
    """This rank's whole gradient, until it is reduced."""
    sharded: nn.Parameter = field(init=False)
    local: torch.Tensor = field(init=False)
    spec: compat.DTensorSpec = field(init=False)

    def set_unsharded(self, block: torch.Tensor) -> None:
        """Make the leaf that the forward computes with."""
        if self.sharding.tensor_mesh is not None:
            mesh, placements = self.sharding.tensor_mesh, self.sharding.tensor_placements
            block = compat.wrap_local(
                block, compat.dtensor_spec(mesh, placements, self.sharding.shape, block.dtype)
            )
        self.unsharded = nn.Parameter(block, requires_grad=False)

    def equalise_replicas(self, platform: Platform) -> None:
        """Give every copy of the shard the first one's values, whatever seed each rank had."""
        if self.sharding.replica_groups and self.local.numel():
            values = self.local.data.to(platform.device).contiguous()
            for group in self.sharding.replica_groups:
                platform.collectives.broadcast(values.view(-1), 0, group).wait()
            self.local.data.copy_(values)

    def take_grad(self, reduce_dtype: torch.dtype) -> bool:
        """Move the gradient that autograd left on the unsharded parameter here. False if there is none."""
        if self.unsharded is None or (grad := self.unsharded.grad) is None:
            return False
        self.unsharded.grad = None
        if not self.sharded.requires_grad:
            # It was frozen after the forward.
            return False
        if grad.requires_grad:
            grad = grad.detach()
        if isinstance(grad, DTensor):
            if grad.placements != self.sharding.tensor_placements:
                grad = grad.redistribute(placements=self.sharding.tensor_placements)
            grad = compat.local_tensor(grad)
        if grad.is_sparse:
            grad = grad.to_dense()
        self.grad = grad if self.grad is None else self.grad.to(reduce_dtype).add_(grad)
        return True
