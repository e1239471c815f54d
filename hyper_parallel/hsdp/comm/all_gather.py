"""Filling and freeing all parameter buffers of a unit. A gather is one launch for each mesh."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.custom import CustomComm
from hyper_parallel.hsdp.comm.extension import ExtendedBuffer
from hyper_parallel.hsdp.comm.param_buffer import Pairs, ParamBuffer
from hyper_parallel.hsdp.comm.plan import ParamSpec, plan_gathers
from hyper_parallel.hsdp.comm.tensors import ParamTensors
from hyper_parallel.platform import Event, Handle


@dataclass(frozen=True)
class Piece:
    """This rank's part of each buffer, of which each `ranks` neighbours hold the whole between them."""

    ranks: int
    parts: dict[ParamBuffer, torch.Tensor]


_NO_PIECE = Piece(1, {})


class AllGather:
    def __init__(
        self, unit: int, specs: tuple[ParamSpec, ...], params: Sequence[ParamTensors], context: CommContext
    ) -> None:
        plans = plan_gathers(specs, context.platform.capabilities)
        self.buffers = [ParamBuffer(plan, params, context) for plan in plans]
        self.extended: dict[int, ExtendedBuffer] = {}
        """By the index of their parameters, which no plan has."""
        for buffer in self.buffers:
            context.unit_of_storage[buffer.address] = unit
            weakref.finalize(buffer, context.unit_of_storage.pop, buffer.address)
        self._context = context
        self._from_host = any(param.device.offloaded for param in params)
        self._in_flight: list[Handle | Event] = []

    def start(self, piece: Piece | None, custom: CustomComm | None) -> None:
        """From the shards, except for what `piece` and those of the neighbours hold."""
        context, piece = self._context, piece or _NO_PIECE
        copies: dict[torch.dtype, Pairs] = defaultdict(Pairs)
        gathers: dict[dist.ProcessGroup | None, Pairs] = defaultdict(Pairs)
        for buffer in self.buffers:
            if buffer in piece.parts:
                buffer.allocate()
                buffer.flat.view(piece.ranks, -1)[buffer.rank % piece.ranks].copy_(piece.parts[buffer])
            else:
                buffer.prepare_gather(copies[buffer.plan.dtype], gathers[buffer.group])
        for extended in self.extended.values():
            extended.prepare_gather(gathers[extended.group])
        if not self.buffers and not self.extended:
            return
        context.is_reading_host_memory |= self._from_host
        collectives = custom or context.platform.collectives
        # The buffers are the all-gather stream's until `wait`.
        with context.lend_to(context.all_gather_stream):
            for pairs in copies.values():
                self._copy_in(pairs)
            for group, pairs in gathers.items():
                if group is not None and pairs.targets:
                    self._in_flight.append(
                        collectives.all_gather_coalesced(pairs.targets, pairs.sources, group)
                    )
            for buffer in piece.parts:
                self._pass_around(buffer, piece.ranks)
            if not self._in_flight:
                self._in_flight.append(context.all_gather_stream.record_event())

    def wait(self) -> None:
        """Order the caller's stream after the gather. `unpack` or `free` follows."""
        while self._in_flight:
            self._in_flight.pop(0).wait()

    def unpack(self) -> None:
        for buffer in self.buffers:
            buffer.unpack()
        for extended in self.extended.values():
            extended.unpack()

    def free(self) -> None:
        for buffer in self.buffers:
            buffer.free()
        for extended in self.extended.values():
            extended.free()

    def cut_piece(self, ranks: int) -> Piece:
        """What is on a mesh that `ranks` does not divide is left out, as is what an extension gathers."""
        sharded = [
            (b, b.rank % ranks) for b in self.buffers if b.plan.world_size % ranks == 0 and b.plan.numel
        ]
        return Piece(ranks, {buffer: buffer.flat.view(ranks, -1)[own].clone() for buffer, own in sharded})

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """The unsharded parameter that `tensor` is a view of, if any."""
        address = compat.storage_address(tensor)
        views = (b.index_of(compat.local_tensor(tensor)) for b in self.buffers if b.address == address)
        return next(
            views, next((at for at, each in self.extended.items() if address in each.addresses), None)
        )

    def _copy_in(self, pairs: Pairs) -> None:
        if self._from_host:
            # Between devices, not every foreach copy minds dtypes and strides.
            for target, shard in zip(pairs.targets, pairs.sources, strict=True):
                target.copy_(shard, non_blocking=True)
        elif pairs.targets:
            compat.foreach_copy_(pairs.targets, pairs.sources)

    def _pass_around(self, buffer: ParamBuffer, ranks: int) -> None:
        """Exchanges within the shards' group need no new group for the neighbours."""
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
