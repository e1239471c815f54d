"""One parameter of a unit: its shard, its unsharded form and its gradient, and its places in modules."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.pack_plan import ReduceScatterPlan, shard_in_row, shard_of
from hyper_parallel.platform import Platform

Slot = tuple[nn.Module, str]
"""A module and the name of one of its parameters. A tied weight has several."""

_BY_NAME = "_hsdp_params"


class InRow(NamedTuple):
    """The shape and strides of a shard within its padded row of a packed buffer."""

    shape: torch.Size
    strides: tuple[int, ...]
    length: int
    """The length of the row, with its padding."""


@dataclass(frozen=True)
class Sharding:
    """Says how a parameter is sharded.

    Under tensor parallelism, `pack` cuts this rank's tensor-parallel block.
    """

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size
    pack: ReduceScatterPlan
    rank: int
    tensor_mesh: DeviceMesh | None
    tensor_placements: tuple[Placement, ...]
    shard_group: dist.ProcessGroup | None = field(compare=False)
    """The ranks that hold the other shards. None if the parameter is whole on every rank."""
    replica_groups: tuple[dist.ProcessGroup, ...] = field(compare=False)
    data_ranks: int
    data_mesh: DeviceMesh = field(compare=False)
    """The ranks that the gradient is reduced over."""
    data_axes: tuple[int, ...]
    """The axes of `tensor_mesh` that are data-parallel, if `dp_mesh_dims` was given."""
    plain_grad: tuple[Placement, ...] | None
    """The gradient's placements on `tensor_mesh`, if the forward uses a plain tensor and not a DTensor."""
    replica_pack: ReduceScatterPlan | None = None
    """How the replicas cut this rank's shard into pieces. None if each of them stores all of it."""
    replica: int = 0

    @property
    def owned(self) -> tuple[ReduceScatterPlan, int]:
        """The packing plan for what this rank stores, and this rank's row in it.

        It is the plan over the replicas if they split the shard, and else the plan over the shard axis.
        """
        return (self.replica_pack, self.replica) if self.replica_pack else (self.pack, self.rank)

    @cached_property
    def in_row(self) -> InRow:
        """How this rank's shard lies in its packed row."""
        return _in_row(self.pack, self.rank)

    @cached_property
    def owned_in_row(self) -> InRow:
        return _in_row(*self.owned)

    def piece_of(self, shard: torch.Tensor) -> torch.Tensor:
        """Return a view of what this rank stores of `shard`: all of it, unless the replicas split it."""
        return shard_of(shard, self.replica_pack, self.replica) if self.replica_pack else shard

    def block_of(self, grad: DTensor) -> torch.Tensor:
        """Return the gradient of this rank's tensor-parallel block, before any data-parallel sum."""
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
    """The device on which a unit stores its shards."""

    where: torch.device
    offloaded: bool
    pinned: bool


@dataclass(eq=False, kw_only=True)
class ShardedParam:
    """One parameter of one unit, like FSDP2's `FSDPParam`.

    A weight that two units share has one of these in each, with the same `sharded`.
    """

    name: str
    unit: int
    slots: list[Slot]
    sharding: Sharding
    device: ShardDevice
    settings: str
    """The unit's mesh and policies as text. Another unit that shares this weight must have the same."""
    sharded: nn.Parameter = field(init=False)
    local: torch.Tensor = field(init=False)
    spec: compat.DTensorSpec = field(init=False)
    unsharded: nn.Parameter | None = None
    grad: torch.Tensor | None = None
    """This rank's whole gradient, until it is reduced."""
    is_unsharded: bool = False
    """Whether the modules hold `unsharded`."""
    requires_grad: bool = False
    """The `requires_grad` that we last gave `unsharded`. If they differ, the user has changed it."""
    tied: list[ShardedParam] = field(default_factory=list)
    """The records of the same weight in other units."""
    first_values: torch.Tensor | None = None
    """The shard before the replicas cut it. It is kept until `fully_shard` has broadcast replica 0's."""
    _follows_in_backward: bool = False

    @staticmethod
    def managing(param: torch.Tensor, slots: list[Slot]) -> ShardedParam | None:
        """Return the `ShardedParam` of an earlier unit that has already sharded `param`, or None."""
        for module, name in slots:
            if name in vars(module).get(_BY_NAME, {}):
                return vars(module)[_BY_NAME][name]
        found = _replacements().get(param)
        return found() if found else None

    def take_over(self, original: nn.Parameter, earlier: ShardedParam | None) -> None:
        """Replace `original` in its modules with this rank's shard."""
        if earlier is None:
            local = self._cut(compat.local_tensor(original).detach())
            sharded = nn.Parameter(compat.wrap_local(local, self._spec(local.dtype)), original.requires_grad)
            for key, value in vars(original).items():
                vars(sharded).setdefault(key, value)
            _replacements()[original] = weakref.ref(self)
        else:
            earlier.follow_module()
            sharded = earlier.sharded
            self.tied = [earlier, *earlier.tied]
            for other in self.tied:
                other.tied.append(self)
        for module, name in self.slots:
            vars(module).setdefault(_BY_NAME, {})[name] = self
            setattr(module, name, sharded)
        self._adopt(sharded)
        block = compat.local_tensor(original)
        if compat.is_wrapper_subclass(block) and type(self.local) is not type(block):
            raise TypeError(
                f"{self.name} stopped being a {type(block).__name__} when it was sharded. It must keep "
                "its type through detach, chunk, new_zeros, to and pin_memory."
            )

    def follow_module(self) -> bool:
        """Adopt the parameter that `to`, `to_empty` or `load_state_dict` put in the module.

        Return whether it was new.
        """
        module, name = self.slots[0]
        found: Any = compat.own_parameters(module).get(name)
        if found is not self.sharded and any(
            p.is_unsharded and found is p.unsharded for p in [self, *self.tied]
        ):
            found = self.sharded
        if found is self.sharded and compat.local_tensor(found) is self.local:
            if len(self.slots) > 1:
                self._check_still_tied()
            return False
        expected = (self.sharding.shape, self.sharding.mesh, self.sharding.placements)
        is_shard = isinstance(found, DTensor) and isinstance(found, nn.Parameter)
        if not is_shard or (found.shape, found.device_mesh, found.placements) != expected:
            raise RuntimeError(
                f"The parameter {self.name} was removed or replaced after fully_shard, and is no longer a "
                f"DTensor parameter of shape {tuple(expected[0])} placed as {expected[2]}. Change the model "
                "before fully_shard, or copy new values into the parameter that is there."
            )
        self._adopt(found)
        return True

    def check_device(self) -> None:
        if self.local.device != self.device.where:
            fix = "to_empty" if self.local.is_meta else "to"
            raise RuntimeError(
                f"The parameter {self.name} is on {self.local.device}, but its unit keeps it on "
                f"{self.device.where}. Call model.{fix}(device='{self.device.where}')"
                f"{', then initialise or load it' if self.local.is_meta else ''}."
            )

    def set_unsharded(self, block: torch.Tensor) -> None:
        """Make `block` the unsharded parameter, which is the autograd leaf that the forward computes with."""
        if self.sharding.tensor_mesh is not None and self.sharding.plain_grad is None:
            mesh, placements = self.sharding.tensor_mesh, self.sharding.tensor_placements
            block = compat.wrap_local(
                block, compat.dtensor_spec(mesh, placements, self.sharding.shape, block.dtype)
            )
        self.unsharded = nn.Parameter(block, requires_grad=False)
        self.requires_grad = self._follows_in_backward = False

    def follow_requires_grad(self) -> bool:
        """Copy `requires_grad` from the sharded parameter to the unsharded one, and return it."""
        unsharded = self.unsharded
        if unsharded is None:
            return self.sharded.requires_grad
        if unsharded.requires_grad != self.requires_grad:
            self._keep_users_flag()
        if self.sharded.requires_grad != self.requires_grad:
            if self.requires_grad and not self._follows_in_backward:
                # A graph may already hold this parameter, and autograd reads the flag only when the gradient
                # arrives.
                unsharded.register_hook(partial(_follow_in_backward, weakref.ref(self)))
                self._follows_in_backward = True
            self.requires_grad = unsharded.requires_grad = self.sharded.requires_grad
        return self.requires_grad

    def to_unsharded(self) -> None:
        self.is_unsharded = True
        for module, name in self.slots:
            compat.own_parameters(module)[name] = self.unsharded
            vars(module).pop(name, None)

    def to_sharded(self, keep_attribute: bool = False) -> None:
        """Register the shard. With `keep_attribute`, `module.weight` still gives the unsharded parameter."""
        if self.unsharded is not None and self.unsharded.requires_grad != self.requires_grad:
            self._keep_users_flag()
        for module, name in self.slots:
            if self.is_unsharded:
                compat.own_parameters(module)[name] = self.sharded
            if keep_attribute:
                vars(module)[name] = self.unsharded
            else:
                vars(module).pop(name, None)
        self.is_unsharded = False
        for other in self.tied:
            if other.is_unsharded:
                other.to_unsharded()

    def equalise_replicas(self, platform: Platform, lock: AbstractContextManager[Any]) -> None:
        """Broadcast the first replica's shard, since ranks may have initialised with different seeds."""
        shard = self.first_values if self.sharding.replica_pack else self.local
        for part in compat.plain_tensors(shard) if self.sharding.replica_groups and shard is not None else ():
            if not part.numel():
                continue
            is_users = shard is self.first_values
            values = part.data.to(platform.device, copy=is_users).contiguous()
            for group in self.sharding.replica_groups:
                with lock:
                    handle = platform.collectives.broadcast(values.view(-1), 0, group)
                handle.wait()
            (self.local if is_users else part).data.copy_(self.sharding.piece_of(values))

    def take_grad(self) -> torch.Tensor | None:
        """Take the gradient that autograd left on the unsharded parameter, as a plain, dense tensor."""
        if self.unsharded is None or (grad := self.unsharded.grad) is None:
            return None
        self.unsharded.grad = None
        if not self.sharded.requires_grad:
            # It was frozen after the forward.
            return None
        if grad.requires_grad:
            grad = grad.detach()
        if (placed := self.sharding.plain_grad) and placed != self.sharding.tensor_placements:
            grad = DTensor.from_local(grad, self.sharding.tensor_mesh, placed)
        if type(grad) is not torch.Tensor and isinstance(grad, DTensor):
            grad = self.sharding.block_of(grad)
        return grad.to_dense() if grad.is_sparse else grad

    def _cut(self, block: torch.Tensor) -> torch.Tensor:
        """Copy this rank's shard to its device."""
        pack, rank = self.sharding.pack, self.sharding.rank
        device = block.device if block.is_meta else self.device.where
        if not compat.is_wrapper_subclass(block):
            shard = shard_of(block, pack, rank)
            self.first_values = shard if self.sharding.replica_pack else None
            return self.sharding.piece_of(shard).to(device, copy=True, memory_format=torch.contiguous_format)
        # A quantised tensor may know only the operators that FSDP2 shards it with.
        chunks = torch.chunk(block, pack.world_size, pack.shard_dim) if pack.world_size > 1 else [block]
        chunk = chunks[rank] if rank < len(chunks) else shard_of(block, pack, rank)
        local = chunk.new_zeros(chunk.shape)
        local.copy_(chunk)
        return local if local.device == device else local.to(device)

    def _check_still_tied(self) -> None:
        ours = [id(each) for param in (self, *self.tied) for each in (param.sharded, param.unsharded)]
        for module, name in self.slots[1:]:
            if id(compat.own_parameters(module).get(name)) not in ours:
                raise RuntimeError(
                    f"The {name} of a {type(module).__name__} is tied to {self.name}, but was removed or "
                    "replaced after fully_shard. Untie it before fully_shard, or copy new values into it."
                )

    def _keep_users_flag(self) -> None:
        """Pass on to the shard that the user froze or unfroze the unsharded parameter."""
        self.requires_grad = self.sharded.requires_grad = not self.requires_grad

    def _adopt(self, sharded: torch.Tensor) -> None:
        assert isinstance(sharded, nn.Parameter) and isinstance(sharded, DTensor)
        local = compat.local_tensor(sharded)
        if self.device.pinned and local.device == self.device.where and not local.is_pinned():
            compat.set_local_tensor(sharded, local := local.pin_memory())
        self.sharded, self.local, self.spec = sharded, local, self._spec(local.dtype)
        if not any(p.is_unsharded for p in [self, *self.tied]):
            for module, name in self.slots:
                compat.own_parameters(module)[name] = sharded

    def _spec(self, dtype: torch.dtype) -> compat.DTensorSpec:
        return compat.dtensor_spec(self.sharding.mesh, self.sharding.placements, self.sharding.shape, dtype)


def _in_row(pack: ReduceScatterPlan, rank: int) -> InRow:
    shard = shard_in_row(torch.empty(pack.packed_shape[1], device="meta"), pack, rank)
    return InRow(shard.shape, shard.stride(), pack.packed_shape[1])


def _replacements() -> WeakIdKeyDictionary:
    """Return the map from original parameters to their `ShardedParam`s, which finds tied weights."""
    return owned_by(None, _replacements, WeakIdKeyDictionary)


def _follow_in_backward(param: weakref.ref[ShardedParam], _: torch.Tensor) -> None:
    if (alive := param()) is not None:
        alive.follow_requires_grad()
