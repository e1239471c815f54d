"""What an optimizer knows of a parameter: its name, its layout, and the ranks that it shares it with."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.layout import Layout, Split, chunk_length
from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.matrices import Matrices, MatrixView
from hyper_parallel.platform.lookup import platform_for

UNNAMED = "param_groups["
"""The prefix of the names that are made up for parameters that were given without one."""
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Ranks:
    """A mesh's process groups and this rank's coordinate in it, without the axes of size 1.

    Two are equal if their process groups are.
    """

    groups: tuple[dist.ProcessGroup, ...] = ()
    coordinate: Shape = field(default=(), compare=False)
    members: Shape = field(default=(), compare=False)
    """The global ranks of the mesh. Sorting meshes by them gives the same order on every rank."""

    @classmethod
    def of_mesh(cls, mesh: DeviceMesh) -> Ranks:
        axes = [axis for axis, size in enumerate(mesh.shape) if size > 1]
        coordinate = mesh.get_coordinate()
        if coordinate is None or not axes:
            return cls()
        groups = tuple(mesh.get_group(axis) for axis in axes)
        place = tuple(coordinate[axis] for axis in axes)
        if place != tuple(group.rank() for group in groups):
            raise ValueError("its mesh does not list its ranks in the order of their process groups")
        return cls(groups, place, tuple(mesh.mesh.flatten().tolist()))

    @classmethod
    def of_group(cls, group: dist.ProcessGroup | None) -> Ranks:
        if group is None or group.size() == 1:
            return cls()
        return cls((group,), (group.rank(),), tuple(dist.get_process_group_ranks(group)))

    @property
    def shape(self) -> Shape:
        return tuple(group.size() for group in self.groups)


def layout_of(tensor: DTensor, placements: tuple[Placement, ...]) -> Layout:
    """Return the layout that `placements` give `tensor`, on the mesh axes that are longer than 1."""
    axes = [(size, p) for size, p in zip(tensor.device_mesh.shape, placements, strict=True) if size > 1]
    return Layout.from_placements(tensor.shape, [size for size, _ in axes], [p for _, p in axes])


def work_device(tensor: torch.Tensor) -> torch.device:
    """Return the device for a tensor's collectives and matmuls: its own, or its mesh's if it is offloaded."""
    device = local_tensor(tensor).device
    if isinstance(tensor, DTensor) and device.type not in (tensor.device_mesh.device_type, "meta"):
        return platform_for(tensor.device_mesh.device_type).device
    return device


def settle_gradient(param: torch.Tensor) -> None:
    """Redistribute `param.grad` to the parameter's placements, which reduces a `Partial` gradient."""
    grad = param.grad
    if isinstance(grad, DTensor) and isinstance(param, DTensor) and grad.placements != param.placements:
        param.grad = grad.redistribute(placements=param.placements)


class Param:
    """A parameter with the name, layout and device that it had when it was added to the optimizer.

    Raises `ValueError` if it cannot be optimized.
    """

    def __init__(
        self,
        tensor: torch.Tensor,
        name: str,
        group: int,
        view: MatrixView,
        meshes: dict[DeviceMesh | None, Ranks],
    ) -> None:
        """`meshes` caches each mesh's `Ranks`. Its key None has the ranks that replicate plain tensors."""
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"its dtype is {tensor.dtype}, not float32, bfloat16, float16 or float64")
        self.tensor, self.name, self.group, self.view = tensor, name, group, view
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, local_tensor(tensor).device
        self.work_device = work_device(tensor)
        self.is_offloaded = self.device != self.work_device or local_tensor(tensor).is_pinned()
        self.mesh = tensor.device_mesh if isinstance(tensor, DTensor) else None
        self.placements = tensor.placements if isinstance(tensor, DTensor) else ()
        self.here = self.mesh is None or self.mesh.get_coordinate() is not None
        if self.mesh is not None and self.mesh not in meshes:
            meshes[self.mesh] = Ranks.of_mesh(self.mesh)
        self.ranks = meshes[self.mesh]
        if isinstance(tensor, DTensor):
            self.layout = layout_of(tensor, self.placements) if self.here else Layout(tuple(self.shape))
        elif view.flat_shape and self.ranks.groups and self.shape == (self._flat_shard_length(),):
            self.layout = Layout((self.shape[0] * self.ranks.shape[0],), self.ranks.shape, (Split(0),))
        else:
            self.layout = Layout(tuple(self.shape), self.ranks.shape, (None,) * len(self.ranks.groups))
        self.local_shape = self.layout.local_shape(self.ranks.coordinate)

    def __str__(self) -> str:
        return f"Parameter {self.name!r}"

    def _flat_shard_length(self) -> int:
        return chunk_length(prod(self.view.flat_shape or ()), self.ranks.shape[0])

    @cached_property
    def matrices(self) -> Matrices:
        """The parameter as matrices. Raises `ValueError` if its view does not fit its shape."""
        return Matrices(self.layout, self.view)

    @cached_property
    def split_groups(self) -> tuple[dist.ProcessGroup, ...]:
        return tuple(
            group for group, split in zip(self.ranks.groups, self.layout.splits, strict=True) if split
        )

    @property
    def local_grad(self) -> torch.Tensor:
        grad = self.tensor.grad
        assert grad is not None
        return local_tensor(grad)

    def without_padding(self, local: torch.Tensor) -> torch.Tensor:
        if self.view.flat_shape is None:
            return local
        numel, runs = prod(self.view.flat_shape), self.layout.runs(0, self.ranks.coordinate)
        return local[: sum(max(0, min(length, numel - start)) for start, length in runs)]

    def mismatch(self, tensor: torch.Tensor, dtype: torch.dtype) -> str | None:
        """Say how `tensor` differs from a tensor of `dtype` with this parameter's layout, or return None."""
        mesh, placements, local = None, self.placements, tensor
        if isinstance(tensor, DTensor):
            mesh, placements, local = tensor.device_mesh, tensor.placements, local_tensor(tensor)
        if mesh is not self.mesh and mesh != self.mesh:
            return f"is {_kind(mesh)}, not {_kind(self.mesh)}"
        if tensor.shape != self.shape:
            return f"has shape {tuple(tensor.shape)}, not {tuple(self.shape)}"
        if local.dtype != dtype:
            return f"has dtype {local.dtype}, not {dtype}"
        if local.device != self.device:
            return f"is on {local.device}, not on {self.device}"
        # Other placements are compared by the caller, or redistributed.
        if local.shape != self.local_shape and self.here and placements == self.placements:
            return f"has a shard of shape {tuple(local.shape)}, where its placements give {self.local_shape}"
        return None

    def check(self) -> None:
        """Raise if the parameter has changed, or if its gradient cannot be used."""
        tensor, grad = self.tensor, self.tensor.grad
        changed = self.mismatch(tensor, self.dtype)
        if isinstance(tensor, DTensor) and tensor.placements != self.placements:
            changed = changed or f"has placements {tensor.placements}, not {self.placements}"
        if changed:
            raise ValueError(f"{self} {changed}. Build the optimizer after the model has its final form.")
        if grad is None:
            return
        if self.device.type == "meta":
            raise ValueError(f"{self} is on the meta device. Call to_empty() and initialise it first.")
        if not tensor.requires_grad:
            raise ValueError(f"{self} is frozen, but has a gradient. Set its .grad to None, or unfreeze it.")
        if grad.layout != torch.strided:
            raise ValueError(
                f"{self} has a sparse gradient, which this optimizer cannot use. Build its embedding with "
                "sparse=False, or give it to torch.optim.SparseAdam."
            )
        # A parameter's `grad_dtype` may name another dtype for its gradient, or be None to allow any.
        dtype = self.dtype if grad.dtype == self.dtype else tensor.grad_dtype or grad.dtype
        if wrong := self.mismatch(grad, dtype):
            raise ValueError(f"{self} has a gradient that {wrong}.")


def _kind(mesh: DeviceMesh | None) -> str:
    return "a plain tensor" if mesh is None else f"a DTensor on {mesh}"
