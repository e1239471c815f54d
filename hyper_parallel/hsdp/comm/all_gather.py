"""Filling and freeing the unsharded parameters of a unit. A gather is one launch for each mesh."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import NOTHING, CommContext, Staging
from hyper_parallel.hsdp.comm.extensions import CustomComm, ExtendedBuffer
from hyper_parallel.hsdp.comm.plan import GatherPlan, ParamSpec, plan_gathers
from hyper_parallel.hsdp.comm.working_copy import Pairs, WorkingCopy
from hyper_parallel.hsdp.pack_plan import shard_in_row, unpack_from_all_gather
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy
from hyper_parallel.platform import Event, Handle


@dataclass(frozen=True)
class Piece:
    """What a rank keeps of each buffer when `reshard_after_forward` is a number.

    Each set of `ranks` neighbouring ranks holds the whole buffer between them.
    """

    ranks: int
    parts: dict[ParamBuffer, torch.Tensor]


_NO_PIECE = Piece(1, {})


class AllGather:
    """Gathers and frees a unit's unsharded parameters.

    Autograd holds those tensors, so only their storage changes.
    """

    def __init__(
        self,
        unit: int,
        specs: tuple[ParamSpec, ...],
        params: Sequence[ShardedParam],
        policy: MixedPrecisionPolicy,
        context: CommContext,
    ) -> None:
        plans = plan_gathers(specs, context.platform.capabilities)
        self.working_copy = copy = WorkingCopy(specs, params, context)
        self.buffers = [ParamBuffer(unit, plan, params, copy, context) for plan in plans]
        self.extended = {
            at: ExtendedBuffer(unit, params[at], policy, spec.compute_dtype, context)
            for at, spec in enumerate(specs)
            if spec.is_extended
        }
        self.views = {
            at: ShardView(unit, params[at], copy, context) for at, spec in enumerate(specs) if spec.uses_shard
        }
        self._filled: list[ParamBuffer | ExtendedBuffer] = [*self.buffers, *self.extended.values()]
        self._context = context
        self._from_host = any(spec.is_offloaded for spec in specs)
        self._in_flight: list[Handle | Event] = []

    def start(self, piece: Piece | None, custom: CustomComm | None) -> None:
        """Launch the all-gather.

        A buffer of which `piece` kept a part after forward is gathered from the neighbouring ranks alone.
        """
        for view in self.views.values():
            view.attach()
        # A backward must read the storage that its forward has used.
        for buffer in self.buffers if compat.backward_id() == -1 else ():
            buffer.reclaim_params()
        if not self._filled:
            return
        context, piece = self._context, piece or _NO_PIECE
        copies: dict[torch.dtype, Pairs] = defaultdict(lambda: ([], []))
        gathers: dict[dist.ProcessGroup | None, Pairs] = defaultdict(lambda: ([], []))
        for buffer in self.buffers:
            if buffer in piece.parts:
                buffer.allocate()
                buffer.flat.view(piece.ranks, -1)[buffer.rank % piece.ranks].copy_(piece.parts[buffer])
            else:
                buffer.prepare_gather(copies[buffer.plan.dtype], gathers[buffer.group])
        for extended in self.extended.values():
            extended.prepare_gather(*gathers[extended.group])
        collectives = custom or context.platform.collectives
        # The buffers are the all-gather stream's until `wait`.
        with context.lend_to(context.all_gather_stream):
            self.working_copy.wait()
            for targets, shards in copies.values():
                if self._from_host:
                    # The foreach copies of some backends ignore dtypes and strides when they copy between
                    # devices.
                    for target, shard in zip(targets, shards, strict=True):
                        target.copy_(shard, non_blocking=True)
                elif targets:
                    compat.foreach_copy_(targets, shards)
            with NOTHING if custom else context.launch_lock:
                for group, (outputs, inputs) in gathers.items():
                    if group is not None and outputs:
                        self._in_flight.append(collectives.all_gather_coalesced(outputs, inputs, group))
                for buffer in piece.parts:
                    self._pass_around(buffer, piece.ranks)
            if not self._in_flight:
                self._in_flight.append(context.all_gather_stream.record_event())
        if self._from_host:
            context.is_reading_host_memory = True

    def wait(self, unpack: bool) -> None:
        """Make the caller's stream wait for the gather.

        Pass `unpack=False` only if the parameters are freed next.
        """
        while self._in_flight:
            self._in_flight.pop(0).wait()
        self.working_copy.wait()
        self.working_copy.release()
        for buffer in self._filled if unpack else ():
            buffer.unpack()

    def free(self) -> None:
        for buffer in self._filled:
            buffer.free()
        for view in self.views.values():
            view.free()

    def cut_piece(self, ranks: int) -> Piece:
        """Copy this rank's part of each buffer, except on meshes that `ranks` does not divide."""
        sharded = [b for b in self.buffers if b.plan.world_size % ranks == 0 and b.plan.numel]
        return Piece(ranks, {b: b.flat.view(ranks, -1)[b.rank % ranks].clone() for b in sharded})

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """Return the index of the unsharded parameter that `tensor` is a view of, or None."""
        address = compat.storage_address(tensor)
        starts = [(0, at) for at, each in self.extended.items() if address in each.addresses]
        for at, view in self.views.items():
            if compat.storage_address(shard := view.shard) == address:
                starts.append((int(shard.storage_offset()) * shard.element_size(), at))
        for plan in [buffer.plan for buffer in self.buffers if buffer.address == address]:
            starts += zip([at * plan.dtype.itemsize for at in plan.offsets], plan.members, strict=True)
        start = compat.local_tensor(tensor).storage_offset() * tensor.element_size()
        return max((each for each in starts if each[0] <= start), default=(0, None))[1]

    def _pass_around(self, buffer: ParamBuffer, ranks: int) -> None:
        """Fill `buffer` from the parts that `ranks` neighbours kept.

        It uses all-to-alls on the shard group, so the neighbours need no process group of their own.
        """
        group, parts = buffer.group, buffer.flat.view(ranks, -1)
        assert group is not None
        own = group.rank() % ranks
        first, collectives = group.rank() - own, self._context.platform.collectives
        for distance in range(1, ranks):
            incoming, outgoing = [0] * group.size(), [0] * group.size()
            source = (own - distance) % ranks
            incoming[first + source] = outgoing[first + (own + distance) % ranks] = parts.size(1)
            self._in_flight.append(
                collectives.all_to_all(parts[source], parts[own], incoming, outgoing, group)
            )


class _Rows:
    """Views of one all-gather's output, which has a row for each rank."""

    def __init__(self, matrix: torch.Tensor, params: Sequence[ShardedParam]) -> None:
        packs, rank = [param.sharding.pack for param in params], params[0].sharding.rank
        self.flat, self.matrix, self.own = matrix.view(-1), matrix, matrix[rank]
        self.columns = matrix.split([pack.packed_shape[1] for pack in packs], dim=1)
        self.own_shards = [
            shard_in_row(part[rank], pack, rank) for part, pack in zip(self.columns, packs, strict=True)
        ]


class ParamBuffer:
    """The storage of a unit's unsharded parameters of one dtype, and what an all-gather needs to fill it."""

    def __init__(
        self,
        unit: int,
        plan: GatherPlan,
        params: Sequence[ShardedParam],
        copy: WorkingCopy,
        context: CommContext,
    ) -> None:
        self.plan, self._copy, self._pool = plan, copy, context.pool
        self._params = [params[index] for index in plan.members]
        self.group, self.rank = self._params[0].sharding.shard_group, self._params[0].sharding.rank
        self.flat = torch.empty(plan.numel, dtype=plan.dtype, device=context.device)
        self.storage, self.address = self.flat.untyped_storage(), compat.storage_address(self.flat)
        context.unit_of_storage[self.address] = unit
        weakref.finalize(self, context.unit_of_storage.pop, self.address)
        self._nbytes = self.storage.nbytes()
        self._blocks, self._matrices, self._direct = [], [], []
        for param, offset in zip(self._params, plan.offsets, strict=True):
            pack, rest = param.sharding.pack, self.flat[offset:]
            self._matrices.append(rest[: math.prod(pack.packed_shape)].view(pack.packed_shape))
            self._blocks.append(rest[: math.prod(pack.unpacked_shape)].view(pack.unpacked_shape))
            # `.data` has its own version counter, so refilling the buffer is no change to a saved tensor.
            param.set_unsharded(self._blocks[-1].data)
            if not plan.packed_row:
                self._direct.append(_Rows(self._matrices[-1], [param]))
        self._wholes = [compat.local_tensor(p.unsharded) for p in self._params if p.unsharded is not None]
        self._widths = [matrix.size(1) for matrix in self._matrices]
        on_dim0 = all(param.sharding.pack.shard_dim == 0 for param in self._params)
        self._unpacks_at_once = on_dim0 and context.platform.capabilities.foreach
        self.staging: Staging | None = None
        self.storage.resize_(0)

    def prepare_gather(self, copies: Pairs, gathers: Pairs) -> None:
        """Allocate for a gather.

        Append the copies that must come first to `copies`, and its buffers to `gathers`.
        """
        plan, (outputs, inputs) = self.plan, gathers
        if plan.packed_row:
            self.staging = staging = self._pool.take(plan.world_size * plan.packed_row * plan.dtype.itemsize)
            if (rows := staging.views.get((plan, self.rank))) is None:
                matrix = staging.bytes.view(plan.dtype).view(plan.world_size, plan.packed_row)
                rows = staging.views[plan, self.rank] = _Rows(matrix, self._params)
            self._copy.add_copies(self._params, rows.own_shards, copies)
            outputs.append(rows.flat)
            inputs.append(rows.own)
            return
        self.allocate()
        for rows, param in zip(self._direct, self._params, strict=True):
            shard, own = self._copy.shards.get(param, param.local), rows.own
            is_sent = plan.world_size > 1 and own.numel()
            is_as_needed = (
                shard.dtype == plan.dtype and shard.numel() == own.numel() and shard.is_contiguous()
            )
            if is_sent and is_as_needed and not param.device.offloaded and param not in self._copy.scattered:
                own = shard.view(-1)
            else:
                self._copy.add_copies([param], rows.own_shards, copies)
            if is_sent:
                outputs.append(rows.flat)
                inputs.append(own)

    def unpack(self) -> None:
        """Copy packed parameters out of the staging buffer.

        They are allocated only now, to keep a prefetch small.
        """
        staging, self.staging = self.staging, None
        if staging is None:
            return
        self.allocate()
        rows = staging.views[self.plan, self.rank]
        if self._unpacks_at_once:
            torch.split_with_sizes_copy(rows.matrix, self._widths, 1, out=self._matrices)
        else:
            for param, columns, block in zip(self._params, rows.columns, self._blocks, strict=True):
                unpack_from_all_gather(columns, param.sharding.pack, out=block)
        self._pool.give_back(staging)

    def reclaim_params(self) -> None:
        """Point the unsharded parameters at this buffer again, if the model gave one other storage.

        cuDNN's RNNs do so, as does `weight.data = ...`. No later gather would reach such a parameter.
        """
        for whole, block in zip(self._wholes, self._blocks, strict=True):
            if compat.storage_address(whole) != self.address:
                whole.data = block

    def allocate(self) -> None:
        if self.storage.nbytes() != self._nbytes:
            self.storage.resize_(self._nbytes)

    def free(self) -> None:
        staging, self.staging = self.staging, None
        if staging is not None:
            self._pool.give_back(staging)
        self.storage.resize_(0)


class ShardView:
    """An unsharded parameter that needs no all-gather, since the shard axis has only one rank."""

    def __init__(self, unit: int, param: ShardedParam, copy: WorkingCopy, context: CommContext) -> None:
        self._param, self._copy, self._unit, self._unit_of_storage = (
            param,
            copy,
            unit,
            context.unit_of_storage,
        )
        # Between gathers the parameter has no bytes, so that it keeps no shard alive that the user replaces.
        self._freed = self.shard.new_empty_strided(self.shard.shape, [0] * self.shard.dim())
        param.set_unsharded(self._freed.data)
        assert param.unsharded is not None
        self._block = compat.local_tensor(param.unsharded)
        self._freed.untyped_storage().resize_(0)

    @property
    def shard(self) -> torch.Tensor:
        return self._copy.shards.get(self._param, self._param.local)

    def attach(self) -> None:
        self._block.data = shard = self.shard
        if (address := compat.storage_address(shard)) not in self._unit_of_storage:
            weakref.finalize(shard.untyped_storage(), self._unit_of_storage.pop, address, None)
        self._unit_of_storage[address] = self._unit

    def free(self) -> None:
        self._block.data = self._freed
