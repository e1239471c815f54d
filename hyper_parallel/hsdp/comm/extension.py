"""FSDP2's all-gather extensions: a shard that says itself what is sent, and what the forward then gets.

torchao's float8 weights send one byte for each element in this way.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.param_buffer import Pairs
from hyper_parallel.hsdp.comm.tensors import ParamTensors
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy


def has_extension(shard: torch.Tensor) -> bool:
    return hasattr(shard, "fsdp_pre_all_gather") and hasattr(shard, "fsdp_post_all_gather")


@dataclass(frozen=True)
class Extension:
    """What the two methods of one parameter's shard are told."""

    module: nn.Module
    policy: MixedPrecisionPolicy
    dtype: torch.dtype
    """To compute in."""


@dataclass(frozen=True)
class _InFlight:
    inputs: list[torch.Tensor]
    landings: list[torch.Tensor]
    metadata: Any


class ExtendedBuffer:
    """One such parameter's storages. Its unsharded form is made at the first gather, and then refilled."""

    def __init__(self, unit: int, param: ParamTensors, extension: Extension, context: CommContext) -> None:
        self.group = param.sharding.shard_group
        self.addresses: set[int] = set()
        self._unit, self._param, self._extension, self._context = unit, param, extension, context
        self._mesh, self._block = _shard_axis(param.sharding.data_mesh), param.sharding.pack.unpacked_shape
        self._strides = torch.empty(self._block, device="meta").stride()
        self._takes_mesh_alone = len(inspect.signature(self._shard.fsdp_pre_all_gather).parameters) == 1
        self._outputs: list[torch.Tensor] = []
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        self._in_flight: _InFlight | None = None
        param.unsharded = None

    def prepare_gather(self, gathers: Pairs) -> None:
        """The extension may communicate, as float8 does for its scale. So all ranks call this together."""
        extension, pack = self._extension, self._param.sharding.pack
        shard = self._shard.to(self._context.device) if self._param.device.offloaded else self._shard
        more = (torch.Size(self._block), self._strides, extension.module, extension.policy)
        inputs, metadata = shard.fsdp_pre_all_gather(self._mesh, *(() if self._takes_mesh_alone else more))
        inputs = [self._padded(each) for each in inputs]
        if not self._outputs:
            self._outputs = [each.new_empty(self._whole_shape(each)) for each in inputs]
            self._own(self._outputs)
        self._allocate(len(self._outputs))
        landings = [torch.empty_like(each) if pack.shard_dim else each for each in self._outputs]
        for landing, sent in zip(landings, inputs, strict=True):
            if self.group is None:
                landing.view(-1).copy_(sent.view(-1))
            elif sent.numel():
                gathers.targets.append(landing.view(-1))
                gathers.sources.append(sent.view(-1))
        self._in_flight = _InFlight(inputs, landings, metadata)

    def unpack(self) -> None:
        gather, self._in_flight = self._in_flight, None
        if gather is None:
            return
        param, pack = self._param, self._param.sharding.pack
        for output, landing, sent in zip(self._outputs, gather.landings, gather.inputs, strict=True):
            if landing is not output:
                by_rank = output.unflatten(pack.shard_dim, (pack.world_size, -1)).movedim(pack.shard_dim, 0)
                by_rank.copy_(landing.view(pack.world_size, *sent.shape))
        # `.data` has its own version counter, so refilling an output is no change to a saved tensor.
        arguments = tuple(each.data for each in self._outputs), gather.metadata, self._extension.dtype
        if param.unsharded is not None:
            self._allocate(len(self._storages))
            with compat.keeping_version(param.unsharded):
                self._shard.fsdp_post_all_gather(*arguments, out=param.unsharded)
            return
        whole, inner = self._shard.fsdp_post_all_gather(*arguments)
        self._own([plain for tensor in inner for plain in compat.plain_tensors(tensor)])
        param.set_unsharded(
            whole if whole.shape == self._block else whole.as_strided(self._block, self._strides)
        )

    def free(self) -> None:
        self._in_flight = None
        for storage, _ in self._storages:
            storage.resize_(0)

    @property
    def _shard(self) -> Any:
        return self._param.local

    def _padded(self, sent: torch.Tensor) -> torch.Tensor:
        """All ranks send equally much. Each finds out alike if that cannot be had."""
        pack, shard = self._param.sharding.pack, self._shard
        is_uneven = pack.world_size > 1 and self._block[0] % pack.world_size and not pack.shard_dim
        if not is_uneven and not pack.shard_dim:
            return sent.contiguous()
        chunk = (-(-self._block[0] // pack.world_size), *self._block[1:]) if is_uneven else shard.shape
        if sent.shape not in (chunk, shard.shape):
            raise ValueError(
                f"fsdp_pre_all_gather of {type(shard).__name__} gave the shape {tuple(sent.shape)}, but must "
                f"give {tuple(chunk)} unless its parameter is sharded evenly on dim 0."
            )
        if sent.shape == chunk:
            return sent.contiguous()
        padded = sent.new_zeros(chunk)
        padded[: sent.size(0)].copy_(sent)
        return padded

    def _whole_shape(self, sent: torch.Tensor) -> list[int]:
        shape, pack = list(sent.shape or (1,)), self._param.sharding.pack
        shape[pack.shard_dim] *= pack.world_size
        return shape

    def _own(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if (address := compat.storage_address(tensor)) not in self.addresses:
                self.addresses.add(address)
                self._storages.append((tensor.untyped_storage(), tensor.untyped_storage().nbytes()))
                self._context.unit_of_storage[address] = self._unit
                weakref.finalize(self, self._context.unit_of_storage.pop, address, None)

    def _allocate(self, count: int) -> None:
        """The outputs' storages come first, and then those that the extension made."""
        for storage, nbytes in self._storages[:count]:
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)


def _shard_axis(mesh: DeviceMesh) -> DeviceMesh:
    if mesh.ndim == 1:
        return mesh
    if mesh.mesh_dim_names:
        return mesh[mesh.mesh_dim_names[-1]]
    return DeviceMesh.from_group(mesh.get_group(mesh.ndim - 1), mesh.device_type)
