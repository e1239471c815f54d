"""A unit's gradients of one dtype, from whole on each rank to summed over the shards' group.

Each bucket is reduce-scattered, in one launch, into its slice of one flat sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.pack_plan import pack_for_reduce_scatter
from hyper_parallel.hsdp.comm.plan import GradBucket, GradPlan, Scatter
from hyper_parallel.hsdp.comm.pool import Flat
from hyper_parallel.hsdp.comm.reducer import PendingScatter, Reducer, ReduceSettings
from hyper_parallel.hsdp.comm.tensors import ParamTensors


@dataclass
class ShardSum:
    """What has been reduce-scattered since the last all-reduce."""

    plan: GradPlan
    params: Sequence[ParamTensors]
    """The plan's members."""
    flat: Flat
    predivisor: int
    used: int = 0
    """A bit for each parameter to which this rank has given a gradient."""
    latest: dict[GradBucket, PendingScatter] = field(default_factory=dict)

    def complete(self) -> None:
        for scatter in self.latest.values():
            scatter.complete()


class GradBuffer:
    def __init__(self, plan: GradPlan, params: Sequence[ParamTensors], context: CommContext) -> None:
        self.plan, self._params, self._context = plan, params, context
        self._members = [params[index] for index in plan.members]
        self._sharding = self._members[0].sharding
        self._predivisor = _predivisor(self._sharding.data_ranks) if plan.dtype == torch.float16 else 1
        self.sum: ShardSum | None = None

    def reduce_scatter(
        self, bucket: GradBucket, held: int, reducer: Reducer, unit: str, settings: ReduceSettings
    ) -> None:
        """A gradient that this rank lacks counts as zeros. Those in `held` count as used."""
        plan, pool, group = self.plan, self._context.pool, self._sharding.shard_group
        finishing, depth = settings.all_reduce, settings.depth
        if self.sum is None:
            is_kept = not finishing or (plan.dtype == plan.master_dtype and become_grads(self._members))
            flat = pool.flat(plan.numel, plan.dtype, borrowed=not is_kept)
            self.sum = ShardSum(plan, self._members, flat, self._predivisor)
        self.sum.used |= held & bucket.mask
        whole, earlier = self.sum.flat.tensor, self.sum.latest.get(bucket)
        target = whole if len(plan.buckets) == 1 else whole[bucket.start : bucket.end]
        result = pool.flat(target.numel(), plan.dtype) if earlier else Flat(target)
        outputs, inputs, handle = [], [], None
        for scatter, output in zip(bucket.scatters, _split(result.tensor, bucket), strict=True):
            if group is None or not scatter.row:
                self._pack(scatter, output)
            else:
                outputs.append(output)
                inputs.append(self._rows(scatter))
        if group is not None and outputs:
            handle = reducer.reduce_scatter(outputs, [rows.tensor for rows in inputs], group, settings)

        def finish() -> None:
            if earlier:
                earlier.complete()
            if handle:
                handle.wait()
            for rows in inputs:
                rows.release()
            if earlier:
                target.add_(result.tensor)
                result.release()

        self.sum.latest[bucket] = PendingScatter(unit, target.nbytes * plan.world_size, depth, finish)
        reducer.add_scatter(self.sum.latest[bucket])

    def _rows(self, scatter: Scatter) -> Flat:
        param, dtype = self._params[scatter.members[0]], self.plan.dtype
        if scatter.as_is and (grad := param.grad) is not None:
            param.grad = None
            return Flat(grad.to(dtype).contiguous().view(-1))
        rows = self._context.pool.flat(self.plan.world_size * scatter.row, dtype)
        self._pack(scatter, rows.tensor)
        return rows

    def _pack(self, scatter: Scatter, out: torch.Tensor) -> None:
        """One fused operator pads, interleaves and casts the gradients."""
        params = [self._params[index] for index in scatter.members]
        grads = [param.grad for param in params]
        for param in params:
            param.grad = None
        dtypes = {grad.dtype for grad in grads if grad is not None}
        if not dtypes or not scatter.row:
            out.zero_()
            return
        dtype, ranks = dtypes.pop() if len(dtypes) == 1 else out.dtype, self.plan.world_size
        lacking = [
            p.sharding.pack.packed_shape[1] for p, grad in zip(params, grads, strict=True) if grad is None
        ]
        zeros = out.new_zeros(ranks * max(lacking), dtype=dtype) if lacking else out
        parts = []
        for param, grad in zip(params, grads, strict=True):
            pack = param.sharding.pack
            if not pack.packed_shape[1]:
                continue
            if grad is None:
                grad = zeros[: ranks * pack.packed_shape[1]]
            elif pack.shard_dim or not pack.unpacked_shape:
                grad = pack_for_reduce_scatter(grad, pack)
            parts.append(grad.contiguous() if grad.dtype == dtype else grad.to(dtype).contiguous())
        compat.chunk_cat(parts, 0, ranks, out=out.view(ranks, -1))
        if self._predivisor != 1:
            out.div_(self._predivisor)


def become_grads(params: Sequence[ParamTensors]) -> bool:
    """Whether a flat sum can stay, with the parameters' gradients as its views."""
    return not params[0].device.offloaded and all(param.sharded.grad is None for param in params)


def _split(flat: torch.Tensor, bucket: GradBucket) -> list[torch.Tensor]:
    rows = [scatter.row for scatter in bucket.scatters]
    return [flat] if len(rows) == 1 else list(flat.split_with_sizes(rows))


def _predivisor(ranks: int) -> int:
    """float16 overflows in a sum and underflows in a mean. So divide half before, as FSDP2 does."""
    return 1 << ((ranks - 1).bit_length() + 1) // 2
