"""A user's own code in the collectives: FSDP2's all-gather extensions, and its custom collectives."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy
from hyper_parallel.layout import chunk_length
from hyper_parallel.platform import Handle, Platform


def has_extension(shard: torch.Tensor) -> bool:
    return hasattr(shard, "fsdp_pre_all_gather") and hasattr(shard, "fsdp_post_all_gather")


class ExtendedBuffer:
    """Gathers one parameter through its tensor subclass's `fsdp_pre_all_gather` and `fsdp_post_all_gather`.

    torchao's float8 weights send one byte for each element in this way. The unsharded parameter is made at
    the first gather, and then refilled.
    """

    def __init__(
        self,
        unit: int,
        param: ShardedParam,
        policy: MixedPrecisionPolicy,
        dtype: torch.dtype,
        context: CommContext,
    ) -> None:
        self.group = param.sharding.shard_group
        self.addresses: set[int] = set()
        self._unit, self._param, self._context = unit, param, context
        self._policy, self._compute_dtype = policy, dtype
        self._mesh, self._block = _shard_axis(param.sharding.data_mesh), param.sharding.pack.unpacked_shape
        self._strides = torch.empty(self._block, device="meta").stride()
        self._takes_mesh_alone = len(inspect.signature(self._shard.fsdp_pre_all_gather).parameters) == 1
        self._outputs: list[torch.Tensor] = []
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        self._in_flight: tuple[list[torch.Tensor], list[torch.Tensor], Any] | None = None
        """The running gather's inputs, its output buffers, and the extension's metadata."""
        param.unsharded = None

    def prepare_gather(self, outputs: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """Append this parameter's buffers to a gather.

        All ranks call this together, as the extension may communicate.
        """
        pack = self._param.sharding.pack
        shard = self._shard.to(self._context.device) if self._param.device.offloaded else self._shard
        more = (torch.Size(self._block), self._strides, self._param.slots[0][0], self._policy)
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
                outputs.append(landing.view(-1))
                sources.append(sent.view(-1))
        self._in_flight = inputs, landings, metadata

    def unpack(self) -> None:
        gather, self._in_flight = self._in_flight, None
        if gather is None:
            return
        param, pack, (inputs, landings, metadata) = self._param, self._param.sharding.pack, gather
        for output, landing, sent in zip(self._outputs, landings, inputs, strict=True):
            if landing is not output:
                by_rank = output.unflatten(pack.shard_dim, (pack.world_size, -1)).movedim(pack.shard_dim, 0)
                by_rank.copy_(landing.view(pack.world_size, *sent.shape))
        # `.data` has its own version counter, so refilling an output is no change to a saved tensor.
        arguments = tuple(each.data for each in self._outputs), metadata, self._compute_dtype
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
        """Pad `sent`, so that all ranks send equally much. Raise if its shape does not allow that."""
        pack, shard = self._param.sharding.pack, self._shard
        is_uneven = pack.world_size > 1 and self._block[0] % pack.world_size and not pack.shard_dim
        if not is_uneven and not pack.shard_dim:
            return sent.contiguous()
        chunk = (
            (chunk_length(self._block[0], pack.world_size), *self._block[1:]) if is_uneven else shard.shape
        )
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
        """Allocate the first `count` storages.

        The gather's outputs come first, then the extension's own tensors.
        """
        for storage, nbytes in self._storages[:count]:
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)


def _shard_axis(mesh: DeviceMesh) -> DeviceMesh:
    if mesh.ndim == 1:
        return mesh
    if mesh.mesh_dim_names:
        return mesh[mesh.mesh_dim_names[-1]]
    return DeviceMesh.from_group(mesh.get_group(mesh.ndim - 1), mesh.device_type)


class CustomComm:
    """A user's all-gather or reduce-scatter, behind the two coalesced methods of `Collectives`.

    Each launch is one call on buffers of `comm`'s own. Those are filled, sent and emptied on the current
    stream alone, so `allocate` may reuse their memory.
    """

    def __init__(self, comm: Any, platform: Platform) -> None:
        if not callable(comm) or not callable(getattr(comm, "allocate", None)):
            raise TypeError(f"A custom collective needs the methods allocate and __call__, unlike {comm!r}.")
        self._comm, self._platform = comm, platform

    def __repr__(self) -> str:
        # Ranks compare this text to check that they use the same collective.
        return type(self._comm).__name__

    def all_gather_coalesced(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        if len({each.dtype for each in inputs}) > 1:
            outputs, inputs = ([buffer.view(torch.uint8) for buffer in each] for each in (outputs, inputs))
        widths = [each.numel() for each in inputs]
        rows = self._allocate(group.size() * sum(widths), inputs[0]).view(group.size(), -1)
        torch.cat(list(inputs), out=rows[group.rank()])
        self._call(output_tensor=rows.view(-1), input_tensor=rows[group.rank()], group=group)
        for output, columns in zip(outputs, rows.split(widths, dim=1), strict=True):
            output.view(group.size(), -1).copy_(columns)
        return self._handle()

    def reduce_scatter_coalesced(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        widths = [each.numel() for each in outputs]
        rows = self._allocate(group.size() * sum(widths), inputs[0])
        torch.cat([each.view(group.size(), -1) for each in inputs], dim=1, out=rows.view(group.size(), -1))
        total = self._allocate(sum(widths), inputs[0])
        self._call(output_tensor=total, input_tensor=rows, group=group, op=dist.ReduceOp.SUM)
        for output, part in zip(outputs, total.split(widths), strict=True):
            output.copy_(part)
        return self._handle()

    def _allocate(self, numel: int, like: torch.Tensor) -> torch.Tensor:
        return self._comm.allocate((numel,), dtype=like.dtype, device=like.device)

    def _call(self, **arguments: Any) -> None:
        if (work := self._comm(**arguments, async_op=False)) is not None:
            work.wait()

    def _handle(self) -> Handle:
        return Handle(self._platform.current_stream().record_event().wait)
