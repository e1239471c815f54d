"""The tensors of one parameter: its shard, its unsharded form and its gradient, and how they are cut."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.pack_plan import ReduceScatterPlan, shard_in_row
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
    data_mesh: DeviceMesh = field(compare=False)
    """The ranks that its gradient is reduced over."""
    data_axes: tuple[int, ...]
    """With `dp_mesh_dims`, the axes of `tensor_mesh` that are data-parallel."""
    plain_grad: tuple[Placement, ...] | None
    """If the forward computes with a plain block on `tensor_mesh`, how that block's gradient is placed."""

    @cached_property
    def in_row(self) -> tuple[torch.Size, tuple[int, ...]]:
        """The shape and strides of this rank's shard, within its packed row."""
        shard = shard_in_row(torch.empty(self.pack.packed_shape[1], device="meta"), self.pack, self.rank)
        return shard.shape, shard.stride()

    def block_of(self, grad: DTensor) -> torch.Tensor:
        """This rank's term in the gradient of its block. The sum over data-parallel axes is left to us."""
        wanted = list(self.tensor_placements)
        for axis in self.data_axes:
            wanted[axis] = grad.placements[axis]
            if wanted[axis] not in (Partial(), Replicate()):
                raise RuntimeError(
                    f"A gradient of shape {tuple(self.shape)} is placed as {grad.placements}, but must be "
                    "Partial() or Replicate() on the axes of dp_mesh_dims. Shard the inputs by batch there."
                )
        if grad.placements != tuple(wanted):
            grad = grad.redistribute(placements=wanted)
        return compat.local_tensor(grad)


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
        if self.sharding.tensor_mesh is not None and self.sharding.plain_grad is None:
            mesh, placements = self.sharding.tensor_mesh, self.sharding.tensor_placements
            block = compat.wrap_local(
                block, compat.dtensor_spec(mesh, placements, self.sharding.shape, block.dtype)
            )
        self.unsharded = nn.Parameter(block, requires_grad=False)

    def equalise_replicas(self, platform: Platform) -> None:
        """Give every copy of the shard the first one's values, whatever seed each rank had."""
        for part in compat.plain_tensors(self.local) if self.sharding.replica_groups else ():
            if not part.numel():
                continue
            values = part.data.to(platform.device).contiguous()
            for group in self.sharding.replica_groups:
                platform.collectives.broadcast(values.view(-1), 0, group).wait()
            part.data.copy_(values)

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
        if (placed := self.sharding.plain_grad) and placed != self.sharding.tensor_placements:
            grad = DTensor.from_local(grad, self.sharding.tensor_mesh, placed)
        if isinstance(grad, DTensor):
            grad = self.sharding.block_of(grad)
        if grad.is_sparse:
            grad = grad.to_dense()
        self.grad = grad if self.grad is None else self.grad.to(reduce_dtype).add_(grad)
        return True
