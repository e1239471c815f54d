"""Which of a unit's gradients have arrived, and their way through its buckets to the sharded parameters."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.all_reduce import AllReduce, AllReduceHook, NewGrads
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.grad_buffer import GradBuffer
from hyper_parallel.hsdp.comm.plan import GradBucket, GradPlan, ParamSpec, plan_grads
from hyper_parallel.hsdp.comm.reducer import Reducer, ReduceSettings
from hyper_parallel.hsdp.comm.tensors import ParamTensors


class Gradients:
    """A reduction is a sum, so it is right at any time: what arrives later is reduced later and added."""

    def __init__(
        self, params: Sequence[ParamTensors], context: CommContext, bucket_bytes: int | None
    ) -> None:
        self.specs: tuple[ParamSpec, ...] = ()
        self.held = 0
        """Whole gradients on this rank."""
        self.used = 0
        """What this rank has given to the sums that await `attach`."""
        self._params, self._context, self._bucket_bytes = params, context, bucket_bytes
        self._arrived = 0
        """Since the unit's backward began."""
        self._planned: tuple[tuple[ParamSpec, ...], int] = ((), 0)
        self._buckets: list[tuple[GradBuffer, GradBucket]] = []
        self._sent_early: set[GradBucket] = set()
        self._unfinished: dict[GradBuffer, None] = {}
        self._new_grads: NewGrads = []

    @property
    def is_holding(self) -> bool:
        return bool(self.held or self._unfinished)

    def can_reduce(self, settings: ReduceSettings) -> bool:
        return settings.sync and bool(self.held or (settings.all_reduce and self._unfinished))

    @property
    def contributed(self) -> int:
        """What this rank holds, or has given to unfinished sums."""
        return functools.reduce(
            operator.or_, (buffer.sum.used for buffer in self._unfinished if buffer.sum), self.held
        )

    def unfinished_layouts(self) -> list[tuple[int, ...]]:
        return [buffer.plan.members for buffer in self._unfinished]

    def collect(self, index: int) -> bool:
        """Take over the gradient that autograd left on the unsharded parameter. False if there is none."""
        if not self._params[index].take_grad(self.specs[index].reduce_dtype):
            return False
        self.held |= 1 << index
        return True

    def bucket_filled_by(self, index: int, trainable: int) -> int | None:
        """The bucket that has just become full, unless it is the last to, and so goes with the unit."""
        if self._bucket_bytes is None or self._arrived >> index & 1:
            return None
        self._arrived |= 1 << index
        self._plan(trainable)
        if not trainable & ~self._arrived:
            return None
        full = (
            at
            for at, (_, b) in enumerate(self._buckets)
            if b.mask >> index & 1 and not b.mask & ~self._arrived
        )
        return next(full, None)

    def end_backward(self) -> None:
        self._arrived = 0

    def reduce_bucket(self, at: int, settings: ReduceSettings, reducer: Reducer, unit: str) -> None:
        self._plan(settings.trainable)
        if settings.sync and at < len(self._buckets):
            self._sent_early.add(self._buckets[at][1])
            # Its own unit's end is a stage too.
            self._reduce_scatter(
                *self._buckets[at], replace(settings, depth=settings.depth + 1), reducer, unit
            )

    def reduce(
        self, also: int, settings: ReduceSettings, hook: AllReduceHook | None, reducer: Reducer, unit: str
    ) -> None:
        """The buckets that have not gone early, then the all-reduce. `also` count even if frozen."""
        sent_early, self._sent_early = self._sent_early, set()
        if not settings.sync:
            return
        reducer.end_unit()
        self._plan(settings.trainable | also & (1 << len(self._params)) - 1)
        for buffer, bucket in self._buckets:
            if bucket not in sent_early:
                self._reduce_scatter(buffer, bucket, settings, reducer, unit)
        for buffer in self._unfinished if settings.all_reduce else ():
            total, buffer.sum = buffer.sum, None
            assert total is not None
            self.used |= total.used
            divisor = settings.divisor or total.params[0].sharding.data_ranks
            all_reduce = AllReduce(total, divisor, hook, reducer, self._new_grads)
            reducer.add_sum(unit, all_reduce.stages(settings.depth))
        if settings.all_reduce:
            self._unfinished.clear()

    def attach(self, used: int) -> list[torch.nn.Parameter]:
        """Give their new gradients to the parameters that some rank `used`, and return all of those."""
        for index, shard in self._new_grads:
            param = self._params[index]
            grad = param.sharded.grad
            if not used >> index & 1:
                continue
            if grad is None:
                param.sharded.grad = compat.wrap_local(shard, param.spec)
                continue
            if isinstance(grad, DTensor) and grad.placements != param.sharding.placements:
                # A term of the loss on the sharded parameter itself put it there.
                grad = param.sharded.grad = grad.redistribute(placements=param.sharding.placements)
            compat.local_tensor(grad).add_(shard)
        self._new_grads.clear()
        self.used = 0
        return [param.sharded for index, param in enumerate(self._params) if used >> index & 1]

    def discard(self) -> None:
        """Forget every gradient that has not reached the sharded parameters."""
        for param in self._params:
            param.grad = None
            if param.unsharded is not None:
                param.unsharded.grad = None
        unfinished, self._unfinished = self._unfinished, {}
        self.held = self.used = self._arrived = 0
        self._sent_early.clear()
        self._new_grads.clear()
        for buffer in unfinished:
            total, buffer.sum = buffer.sum, None
            if total is not None:
                total.complete()

    def _reduce_scatter(
        self, buffer: GradBuffer, bucket: GradBucket, settings: ReduceSettings, reducer: Reducer, unit: str
    ) -> None:
        buffer.reduce_scatter(bucket, self.held, reducer, unit, settings)
        self.held &= ~bucket.mask
        self._unfinished[buffer] = None

    def _plan(self, mask: int) -> None:
        # A sum begun under another plan stays in `_unfinished`, and is finished beside the new one.
        if self._planned != (self.specs, mask):
            self._planned = (self.specs, mask)
            plans = plan_grads(self.specs, mask, self._bucket_bytes, self._context.platform.capabilities)
            # Ranks may have planned at different moments, and must still go on with the same sums.
            begun = {_key(buffer.plan): buffer for buffer in self._unfinished}
            buffers = [
                begun.get(_key(plan)) or GradBuffer(plan, self._params, self._context) for plan in plans
            ]
            self._buckets = [(buffer, bucket) for buffer in buffers for bucket in buffer.plan.buckets]
            self._buckets.sort(key=lambda pair: -min(pair[1].members))


def _key(plan: GradPlan) -> tuple[object, ...]:
    return plan.dtype, plan.master_dtype, plan.members
