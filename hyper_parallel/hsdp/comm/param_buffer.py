"""The storage of a unit's unsharded parameters of one dtype, and what an all-gather needs to fill it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from hyper_parallel._torch_compat import storage_address
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.pack_plan import shard_in_row, unpack_from_all_gather
from hyper_parallel.hsdp.comm.plan import GatherPlan
from hyper_parallel.hsdp.comm.pool import Staging
from hyper_parallel.hsdp.comm.tensors import ParamTensors


@dataclass
class Pairs:
    """Of one fused copy, or of one coalesced all-gather."""

    targets: list[torch.Tensor] = field(default_factory=list)
    sources: list[torch.Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class _Rows:
    """Views of one all-gather's output, which has a row for each rank."""

    flat: torch.Tensor
    matrix: torch.Tensor
    own: torch.Tensor
    own_shards: list[torch.Tensor]
    columns: Sequence[torch.Tensor]


class ParamBuffer:
    """Autograd holds the unsharded parameters, so their storage stays, and only its bytes come and go."""

    def __init__(self, plan: GatherPlan, params: Sequence[ParamTensors], context: CommContext) -> None:
        self.plan, self._context = plan, context
        self._params = [params[index] for index in plan.members]
        self.group = self._params[0].sharding.shard_group
        self.rank = self._params[0].sharding.rank
        self.flat = torch.empty(plan.numel, dtype=plan.dtype, device=context.device)
        self.storage, self.address = self.flat.untyped_storage(), storage_address(self.flat)
        self._nbytes = self.storage.nbytes()
        self._blocks, self._matrices = [], []
        for param, offset in zip(self._params, plan.offsets, strict=True):
            pack, rest = param.sharding.pack, self.flat[offset:]
            self._matrices.append(rest[: math.prod(pack.packed_shape)].view(pack.packed_shape))
            self._blocks.append(rest[: math.prod(pack.unpacked_shape)].view(pack.unpacked_shape))
            # `.data` has its own version counter, so refilling the buffer is no change to a saved tensor.
            param.set_unsharded(self._blocks[-1].data)
        self._direct = [
            self._rows(matrix, [param])
            for matrix, param in zip(self._matrices, self._params, strict=True)
            if not plan.packed_row
        ]
        self._widths = [matrix.size(1) for matrix in self._matrices]
        on_dim0 = all(param.sharding.pack.shard_dim == 0 for param in self._params)
        self._unpacks_at_once = on_dim0 and context.platform.capabilities.foreach
        self._staging: Staging | None = None
        self.storage.resize_(0)

    def prepare_gather(self, copies: Pairs, gathers: Pairs) -> None:
        """Take the memory for a gather, and add what is to be copied, and then gathered."""
        plan = self.plan
        if plan.packed_row:
            self._staging = self._context.pool.take(plan.world_size * plan.packed_row * plan.dtype.itemsize)
            rows = self._staged(self._staging)
            copies.targets += rows.own_shards
            copies.sources += [param.local for param in self._params]
            gathers.targets.append(rows.flat)
            gathers.sources.append(rows.own)
            return
        self.allocate()
        for rows, param in zip(self._direct, self._params, strict=True):
            shard, own, is_sent = param.local, rows.own, plan.world_size > 1 and rows.own.numel()
            is_as_needed = (
                shard.dtype == plan.dtype and shard.numel() == own.numel() and shard.is_contiguous()
            )
            if is_sent and is_as_needed and not param.device.offloaded:
                own = shard.view(-1)
            else:
                copies.targets += rows.own_shards
                copies.sources.append(shard)
            if is_sent:
                gathers.targets.append(rows.flat)
                gathers.sources.append(own)

    def unpack(self) -> None:
        """After the gather. Packed parameters get room only now, so a prefetch takes their size once."""
        if self._staging is None:
            return
        self.allocate()
        rows = self._staged(self._staging)
        if self._unpacks_at_once:
            torch.split_with_sizes_copy(rows.matrix, self._widths, 1, out=self._matrices)
        else:
            for param, columns, block in zip(self._params, rows.columns, self._blocks, strict=True):
                unpack_from_all_gather(columns, param.sharding.pack, out=block)
        self._give_back()

    def allocate(self) -> None:
        if self.storage.nbytes() != self._nbytes:
            self.storage.resize_(self._nbytes)

    def free(self) -> None:
        self._give_back()
        self.storage.resize_(0)

    def index_of(self, view: torch.Tensor) -> int:
        """The parameter that `view`, a view of this buffer, starts in."""
        start = view.storage_offset() * view.element_size() // self.plan.dtype.itemsize
        return max(
            index for index, at in zip(self.plan.members, self.plan.offsets, strict=True) if at <= start
        )

    def _give_back(self) -> None:
        if self._staging is not None:
            self._context.pool.give_back(self._staging)
            self._staging = None

    def _staged(self, staging: Staging) -> _Rows:
        def make() -> _Rows:
            flat = staging.flat(plan.world_size * plan.packed_row, plan.dtype)
            return self._rows(flat.view(plan.world_size, plan.packed_row), self._params)

        plan = self.plan
        return staging.views((plan, self.rank), make)

    def _rows(self, matrix: torch.Tensor, params: Sequence[ParamTensors]) -> _Rows:
        packs, rank = [param.sharding.pack for param in params], self.rank
        columns = matrix.split([pack.packed_shape[1] for pack in packs], dim=1)
        shards = [shard_in_row(part[rank], pack, rank) for part, pack in zip(columns, packs, strict=True)]
        return _Rows(matrix.view(-1), matrix, matrix[rank], shards, columns)
