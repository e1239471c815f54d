"""The working copy of a unit's shards, which the replicas fill from their pieces before each step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import CommContext, Flat
from hyper_parallel.hsdp.comm.plan import CopyPlan, ParamSpec, plan_copies
from hyper_parallel.hsdp.pack_plan import matching_views, shard_in_row, unpack_from_all_gather
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.platform import Handle

Pairs = tuple[list[torch.Tensor], list[torch.Tensor]]
"""The targets and the sources of one fused copy, or of one coalesced all-gather."""


class _Landing:
    """Views of the memory that the replicas' all-gather fills. A parameter has a row for each replica."""

    def __init__(self, flat: torch.Tensor, plan: CopyPlan, params: Sequence[ShardedParam]) -> None:
        self.rows: dict[ShardedParam, torch.Tensor] = {}
        self.own_pieces: list[torch.Tensor] = []
        self.gathers: Pairs = ([], [])
        for index, offset in zip(plan.members, plan.offsets, strict=True):
            pack, rank = params[index].sharding.owned
            rows = flat[offset : offset + math.prod(pack.packed_shape)].view(pack.packed_shape)
            self.rows[params[index]] = rows
            self.own_pieces.append(shard_in_row(rows[rank], pack, rank))
            if rows.numel():
                self.gathers[0].append(rows.view(-1))
                self.gathers[1].append(rows[rank])


class WorkingCopy:
    """This rank's shards in the compute dtype, gathered from the replicas under `shard_over_replicas`.

    Its memory stays in place, so a fill may run far ahead of the compute. Under offload it lies on the host,
    and a fill borrows device memory until its unit's gather has ended.
    """

    def __init__(
        self, specs: tuple[ParamSpec, ...], params: Sequence[ShardedParam], context: CommContext
    ) -> None:
        self.plans = plan_copies(specs, context.platform.capabilities)
        self.is_offloaded = any(spec.is_offloaded for spec in specs)
        self.versions: list[int] | None = None
        """The versions of the unit's sharded parameters at the last fill. None once the copy has expired."""
        self.is_for_backward_only = False
        """Whether a new forward must fill the copy again, even while gradients are held back."""
        self.shards: dict[ShardedParam, torch.Tensor] = {}
        """The shards that lie in the copy as contiguous tensors."""
        self.scattered: dict[ShardedParam, torch.Tensor] = {}
        """The packed rows of the shards that the replicas cut along a dim other than 0."""
        self.flats: list[torch.Tensor] = []
        self._params, self._context = params, context
        self._landings: list[_Landing] = []
        self._borrowed: list[Flat] = []
        self._in_flight: list[Handle] = []
        for plan in self.plans:
            device = params[plan.members[0]].device
            flat = torch.zeros(plan.numel, dtype=plan.dtype, device=device.where, pin_memory=device.pinned)
            self.flats.append(flat)
            self._landings.append(landing := _Landing(flat, plan, params))
            for param, rows in landing.rows.items():
                pack = param.sharding.owned[0]
                if pack.shard_dim and not self.is_offloaded:
                    self.scattered[param] = rows
                else:
                    self.shards[param] = rows.view(-1)[: math.prod(pack.unpacked_shape)].view(
                        pack.unpacked_shape
                    )

    def start_fill(self) -> None:
        """Launch the replicas' all-gather.

        The caller's stream must already have waited for all readers of the copy.
        """
        self.wait()
        context = self._context
        if not self.is_offloaded:
            # The cast is on the caller's stream, so the pieces may be changed while the fill is in flight.
            for landing in self._landings:
                compat.foreach_copy_(landing.own_pieces, [param.local for param in landing.rows])
            with context.lend_to(context.replica_stream):
                return self._launch()
        self._borrowed = [context.pool.flat(plan.numel, plan.dtype) for plan in self.plans]
        pairs = zip(self._borrowed, self.plans, strict=True)
        self._landings = [_Landing(flat.tensor, plan, self._params) for flat, plan in pairs]
        with context.lend_to(context.all_gather_stream):
            for landing in self._landings:
                for target, param in zip(landing.own_pieces, landing.rows, strict=True):
                    target.copy_(param.local, non_blocking=True)
            self._launch()

    def wait(self) -> None:
        """Make the current stream wait for the fill, if one is in flight."""
        if not self._in_flight:
            return
        while self._in_flight:
            self._in_flight.pop(0).wait()
        for landing in self._landings if self.is_offloaded else ():
            for param, rows in landing.rows.items():
                shard = unpack_from_all_gather(rows, param.sharding.owned[0])
                self.shards[param].copy_(shard, non_blocking=True)

    def release(self) -> None:
        """Give back the device memory of an offloaded fill, which the caller's stream has waited for."""
        while self._borrowed:
            self._borrowed.pop().release()

    def add_copies(self, params: list[ShardedParam], targets: list[torch.Tensor], copies: Pairs) -> None:
        """Append to `copies` a copy of each shard into its target.

        The source is the working copy if it has the shard.
        """
        if not self.scattered:
            copies[0].extend(targets)
            return copies[1].extend([self.shards.get(param, param.local) for param in params])
        for param, target in zip(params, targets, strict=True):
            pairs = [(target, self.shards.get(param, param.local))]
            if param in self.scattered:
                pairs = matching_views(target, self.scattered[param], param.sharding.owned[0])[0]
            copies[0].extend(part for part, _ in pairs)
            copies[1].extend(source for _, source in pairs)

    def _launch(self) -> None:
        gathers: dict[dist.ProcessGroup, Pairs] = defaultdict(lambda: ([], []))
        for landing in self._landings:
            (group,) = next(iter(landing.rows)).sharding.replica_groups
            for whole, part in zip(gathers[group], landing.gathers, strict=True):
                whole += part
        with self._context.launch_lock:
            for group, (outputs, inputs) in gathers.items():
                if outputs:
                    collectives = self._context.platform.collectives
                    self._in_flight.append(collectives.all_gather_coalesced(outputs, inputs, group))
