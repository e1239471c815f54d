"""Reducing a unit's gradients: sum over the shards, sum over the replicas, divide, and add to `.grad`.

`Gradients` holds them, `GradBuffer` reduce-scatters them, and `AllReduce` finishes the sum. `Reducer`
launches the collectives, and moves every reduction on by one *stage* for each unit's backward.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.context import CommContext, Flat, profiled
from hyper_parallel.hsdp.comm.extensions import CustomComm
from hyper_parallel.hsdp.comm.plan import (
    SLACK_BYTES,
    SUMMED_ON_THE_WIRE,
    GradBucket,
    GradPlan,
    ParamSpec,
    Scatter,
    plan_grads,
)
from hyper_parallel.hsdp.pack_plan import pack_for_reduce_scatter
from hyper_parallel.hsdp.param import InRow, ShardedParam
from hyper_parallel.platform import Event, Handle, Stream

Stages = Generator[None, None, None]
"""A generator that starts something, yields while it runs, and waits for it in a `finally`."""
NewGrads = list[tuple[int, torch.Tensor]]
"""Pairs of a parameter's index and its new sharded gradient, kept until some rank is known to use it."""


@dataclass(frozen=True)
class ReduceSettings:
    """The settings of a unit's reduction.

    Ranks must agree on them, and a backward keeps those that it began with.
    """

    divisor: float | None = None
    """The sum is divided by this. None stands for the number of ranks in each parameter's mesh."""
    sync: bool = True
    all_reduce: bool = True
    zeros_for_unused: bool = False
    depth: int = 1
    """The number of units' backwards during which a reduce-scatter may stay in flight."""
    custom: CustomComm | None = None
    separate_group: bool = False
    trainable: int = 0
    """A mask of the parameters that require gradients, with one bit for each parameter of the unit."""

    @functools.cached_property
    def text(self) -> str:
        return repr(self)

    def as_setters(self) -> list[str]:
        return [
            f"set_requires_gradient_sync({self.sync})",
            f"set_requires_all_reduce({self.all_reduce})",
            f"set_gradient_divide_factor({self.divisor})",
            f"set_reduce_scatter_unused_params({self.zeros_for_unused})",
            f"set_reduce_scatter_max_input_buffers({self.depth})",
            f"set_custom_reduce_scatter({self.custom})",
            f"set_separate_reduce_scatter_group({self.separate_group})",
        ]


@dataclass(frozen=True)
class AllReduceHook:
    """The function that the user gave to `set_all_reduce_hook`, and the stream to run it on."""

    function: Callable[[torch.Tensor], None]
    stream: Stream | None


class Gradients:
    """The gradients of one unit that have not reached its sharded parameters.

    A reduction is a sum, so it is right at any time: what arrives later is reduced later and added.
    """

    def __init__(
        self, params: Sequence[ShardedParam], context: CommContext, bucket_bytes: int | None
    ) -> None:
        self.specs: tuple[ParamSpec, ...] = ()
        self.held = 0
        """A mask of the parameters whose unsharded gradients this rank holds."""
        self.used = 0
        """A mask of the parameters for which this rank put a gradient into the sums that await `attach`."""
        self.bucket_bytes = bucket_bytes
        self._params, self._context = params, context
        self._arrived = 0
        """A mask of the parameters whose gradients have arrived since the unit's backward began."""
        self._planned: tuple[tuple[ParamSpec, ...], int] = ((), 0)
        self._buckets: list[tuple[GradBuffer, GradBucket]] = []
        self._sent_early: set[GradBucket] = set()
        self._unfinished: dict[GradBuffer, None] = {}
        self._new_grads: NewGrads = []

    @property
    def is_holding(self) -> bool:
        """Whether there are gradients that have not been reduced, or only over the shards."""
        return bool(self.held or self._unfinished)

    def can_reduce(self, settings: ReduceSettings) -> bool:
        return settings.sync and bool(self.held or (settings.all_reduce and self._unfinished))

    @property
    def contributed(self) -> int:
        """A mask of the parameters whose gradients this rank holds, or has put into unfinished sums."""
        return functools.reduce(
            operator.or_, (buffer.sum.used for buffer in self._unfinished if buffer.sum), self.held
        )

    def unfinished_layouts(self) -> list[tuple[int, ...]]:
        return [buffer.plan.members for buffer in self._unfinished]

    def add(self, index: int, grad: torch.Tensor | None) -> None:
        """Accumulate a whole gradient of the parameter at `index`."""
        if grad is not None:
            param = self._params[index]
            param.grad = (
                grad if param.grad is None else param.grad.to(self.specs[index].reduce_dtype).add_(grad)
            )
            self.held |= 1 << index

    def bucket_filled_by(self, index: int, trainable: int) -> int | None:
        """Return the bucket that the gradient at `index` has just filled, or None.

        A unit's last gradient gives None, since its bucket is reduced when the unit's backward ends.
        """
        if self._arrived >> index & 1:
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
        """Start the reduce-scatter of a full bucket, while its unit's backward goes on."""
        self._plan(settings.trainable)
        if settings.sync and at < len(self._buckets):
            self._sent_early.add(self._buckets[at][1])
            # The reduction that ends this unit's backward also advances a stage, so the depth is one more.
            self._reduce_scatter(
                *self._buckets[at], replace(settings, depth=settings.depth + 1), reducer, unit
            )

    def reduce(
        self, also: int, settings: ReduceSettings, hook: AllReduceHook | None, reducer: Reducer, unit: str
    ) -> None:
        """Start reducing the remaining buckets, and then the all-reduce.

        `also` is a bit mask of parameters to include even if they are now frozen.
        """
        sent_early, self._sent_early = self._sent_early, set()
        if not settings.sync:
            return
        reducer.advance(only_after_unit=True)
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
        """Put the new gradients in `.grad` of the parameters in the mask `used`, and return those."""
        for index, shard in self._new_grads:
            param = self._params[index]
            grad = param.sharded.grad
            if not used >> index & 1:
                continue
            if grad is None:
                if not param.local.is_contiguous():
                    # Fused optimizers pair a weight and its gradient by address, even under channels_last.
                    shard = torch.empty_like(param.local).copy_(shard)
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
            plans = plan_grads(self.specs, mask, self.bucket_bytes, self._context.platform.capabilities)
            # Ranks may have planned at different moments, and must still go on with the same sums.
            begun = {_key(buffer.plan): buffer for buffer in self._unfinished}
            buffers = [
                begun.get(_key(plan)) or GradBuffer(plan, self._params, self._context) for plan in plans
            ]
            self._buckets = [(buffer, bucket) for buffer in buffers for bucket in buffer.plan.buckets]
            self._buckets.sort(key=lambda pair: -min(pair[1].members))


def _key(plan: GradPlan) -> tuple[object, ...]:
    return plan.dtype, plan.master_dtype, plan.members


@dataclass
class ShardSum:
    """The flat sum of all that a `GradBuffer` has reduce-scattered since the last all-reduce."""

    plan: GradPlan
    params: Sequence[ShardedParam]
    flat: Flat
    predivisor: int
    used: int = 0
    """A bit for each parameter to which this rank has given a gradient."""
    latest: dict[GradBucket, PendingScatter] = field(default_factory=dict)

    def complete(self) -> None:
        for scatter in self.latest.values():
            scatter.complete()


class GradBuffer:
    """A unit's gradients of one dtype. Each bucket is reduce-scattered into its slice of one flat sum."""

    def __init__(self, plan: GradPlan, params: Sequence[ShardedParam], context: CommContext) -> None:
        self.plan, self._params, self._context = plan, params, context
        self._members = [params[index] for index in plan.members]
        self._sharding = self._members[0].sharding
        self._predivisor = _predivisor(self._sharding.data_ranks) if plan.dtype == torch.float16 else 1
        self.sum: ShardSum | None = None

    def reduce_scatter(
        self, bucket: GradBucket, held: int, reducer: Reducer, unit: str, settings: ReduceSettings
    ) -> None:
        """Launch one bucket's reduce-scatter, with zeros for missing gradients.

        `held` is a bit mask of the parameters that have a gradient on this rank. They are marked as used.
        """
        plan, pool, group = self.plan, self._context.pool, self._sharding.shard_group
        finishing, depth = settings.all_reduce, settings.depth
        if self.sum is None:
            is_last = plan.dtype == plan.master_dtype and not plan.over_replicas
            is_kept = not finishing or (is_last and _become_grads(self._members))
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
        """Pad, interleave and cast the gradients into `out`, with one fused operator."""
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


def _become_grads(params: Sequence[ShardedParam]) -> bool:
    """Whether the `.grad`s of `params` can be views of the reduced buffer, which saves a copy."""
    return not params[0].device.offloaded and all(param.sharded.grad is None for param in params)


def _split(flat: torch.Tensor, bucket: GradBucket) -> list[torch.Tensor]:
    rows = [scatter.row for scatter in bucket.scatters]
    return [flat] if len(rows) == 1 else list(flat.split_with_sizes(rows))


def _views(flat: Flat, rows: list[InRow]) -> Iterator[torch.Tensor]:
    """Yield the tensors that lie in `flat` one after the other, each in its padded row."""
    offset = int(flat.tensor.storage_offset())
    for shape, strides, length in rows:
        yield flat.tensor.as_strided(shape, strides, offset)
        offset += length


def _predivisor(ranks: int) -> int:
    """Choose a divisor for before the sum, since float16 overflows in sums and underflows in means."""
    return 1 << ((ranks - 1).bit_length() + 1) // 2


@dataclass
class AllReduce:
    """Finishes a `ShardSum`: sums it over the replicas, divides it, and adds it to the sharded gradients.

    All that may launch a collective, the hook too, happens at stages that are the same on every rank.
    """

    total: ShardSum
    divisor: float
    hook: AllReduceHook | None
    reducer: Reducer
    new_grads: NewGrads
    _scratch: list[torch.Tensor] = field(default_factory=list)
    _scatter: tuple[list[torch.Tensor], list[torch.Tensor]] | None = None
    """The outputs and inputs of the replicas' reduce-scatter, which takes the place of their all-reduce."""
    _sent: list[Flat] = field(default_factory=list)

    def stages(self, depth: int) -> Stages:
        """Do the work as a generator, which `Reducer` advances once for each unit's backward."""
        total, plan, context = self.total, self.total.plan, self.reducer.context
        for _ in range(depth if plan.world_size > 1 else 0):
            yield
        total.complete()
        for bucket in plan.buckets:
            if bucket not in total.latest:
                total.flat.tensor[bucket.start : bucket.end].zero_()
        if plan.over_replicas:
            total, plan = self._cut_for_replicas(plan.over_replicas), plan.over_replicas
        result, first = total.flat, total.params[0]
        if plan.dtype != plan.master_dtype:
            result = context.pool.flat(plan.numel, plan.master_dtype, not _become_grads(total.params))
        if not first.sharding.replica_groups and not self.hook and not first.device.offloaded:
            self._divide(result.tensor)
            self._hand_over(result)
            return self._release(result)

        host = None
        if first.device.offloaded:
            host = torch.empty(
                plan.numel, dtype=plan.master_dtype, device="cpu", pin_memory=first.device.pinned
            )
        yield from self._on_the_replica_stream(result, host)
        self._hand_over(result if host is None else Flat(host))
        self._release(result)

    def _cut_for_replicas(self, plan: GradPlan) -> ShardSum:
        """Pack the sum for the replicas' reduce-scatter, and make its output the new `total`."""
        before, pool = self.total, self.reducer.context.pool
        params = dict(zip(before.plan.members, before.params, strict=True))
        shards = dict(
            zip(params, _views(before.flat, [p.sharding.in_row for p in before.params]), strict=True)
        )
        is_kept = plan.dtype == plan.master_dtype and _become_grads(before.params)
        flat = pool.flat(plan.numel, plan.dtype, borrowed=not is_kept)
        self.total = ShardSum(plan, [params[index] for index in plan.members], flat, before.predivisor)
        self._sent.append(before.flat)
        self._scatter = outputs, inputs = [], []
        (bucket,) = plan.buckets
        for scatter, output in zip(bucket.scatters, _split(flat.tensor, bucket), strict=True):
            if not scatter.row:
                continue
            if scatter.as_is:
                rows = Flat(shards[scatter.members[0]].contiguous().view(-1))
            else:
                rows = pool.flat(plan.world_size * scatter.row, plan.dtype)
                parts = [(shards[index], params[index].sharding.owned[0]) for index in scatter.members]
                parts = [(shard, pack) for shard, pack in parts if shard.numel()]
                packed = [
                    pack_for_reduce_scatter(s, pack) if pack.shard_dim else s.contiguous()
                    for s, pack in parts
                ]
                compat.chunk_cat(packed, 0, plan.world_size, out=rows.tensor.view(plan.world_size, -1))
            self._sent.append(rows)
            outputs.append(output)
            inputs.append(rows.tensor)
        return self.total

    def _on_the_replica_stream(self, result: Flat, host: torch.Tensor | None) -> Stages:
        """Sum, divide and offload on the replicas' stream, which owns the buffers until the event `done`."""
        reducer, stream = self.reducer, self.reducer.context.replica_stream
        done, is_over = None, False
        try:
            yield from self._sum_over_replicas(result)
            self._divide_and_offload(result.tensor, host)
            done = reducer.latest_copy = stream.record_event()
            is_over = yield from reducer.until_ended(done, self._freed_bytes(result))
            if host is not None and not is_over and not reducer.is_draining:
                # The device memory is needed back, so the caller's stream waits. The host does not have to.
                self._order_after(done)
                self._release(result)
                is_over = yield from reducer.until_ended(done, 0)
            if host is not None and not is_over:
                # The other units queue their copies meanwhile, so that one wait serves all.
                yield
        finally:
            if not is_over and host is not None:
                (done and reducer.latest_copy or stream.record_event()).synchronize()
            elif not is_over:
                self._order_after(done or stream.record_event())

    def _order_after(self, event: Event) -> None:
        self.reducer.context.platform.current_stream().wait_event(event)

    def _sum_over_replicas(self, result: Flat) -> Stages:
        reducer, context, flat = self.reducer, self.reducer.context, self.total.flat.tensor
        groups = self.total.params[0].sharding.replica_groups if flat.numel() else ()
        # Where a wait blocks the host, it should come at the end of backward, unless that would hold on to
        # memory.
        can_wait_for_the_end = not self.hook and not self._freed_bytes(result)
        for group in groups:
            if self._scatter:
                handle = reducer.scatter_on(context.replica_stream, *self._scatter, group, self._scratch)
            else:
                handle = reducer.all_reduce(flat, group, self._scratch)
            try:
                yield
                while can_wait_for_the_end and group is groups[-1] and not reducer.is_draining:
                    yield
            finally:
                with context.platform.stream(context.replica_stream):
                    handle.wait()

    def _divide_and_offload(self, result: torch.Tensor, host: torch.Tensor | None) -> None:
        context, hook = self.reducer.context, self.hook
        stream = context.replica_stream
        was_lent = self.total.params[0].sharding.replica_groups and result.numel()
        with context.platform.stream(stream) if was_lent else context.lend_to(stream):
            self._divide(result)
            if hook and hook.stream:
                with context.lend_to(hook.stream):
                    hook.function(result)
                stream.wait_stream(hook.stream)
            elif hook:
                hook.function(result)
            if host is not None:
                host.copy_(result, non_blocking=True)

    def _divide(self, result: torch.Tensor) -> None:
        """Divide the summed gradients by `divisor`, in the wider dtype, and write them to `result`."""
        summed, divisor = self.total.flat.tensor, self.divisor / self.total.predivisor
        is_narrowed = result.dtype.itemsize < summed.dtype.itemsize
        if is_narrowed and divisor != 1:
            summed.div_(divisor)
        if result is not summed:
            result.copy_(summed)
        if not is_narrowed and divisor != 1:
            result.div_(divisor)

    def _freed_bytes(self, result: Flat) -> int:
        stays = result is self.total.flat and not result.loan and _become_grads(self.total.params)
        return sum(flat.tensor.nbytes for flat in (self._sent if stays else [*self._sent, self.total.flat]))

    def _hand_over(self, result: Flat) -> None:
        """Add the reduced gradients to the `.grad`s that exist, so that accumulation keeps no second set.

        The others are kept until `Gradients.attach`.
        """
        total, existing, additions = self.total, [], []
        shards = _views(result, [param.sharding.owned_in_row for param in total.params])
        for index, param, shard in zip(total.plan.members, total.params, shards, strict=True):
            grad = param.sharded.grad
            if isinstance(grad, DTensor) and grad.placements == param.sharding.placements:
                existing.append(compat.local_tensor(grad))
                additions.append(shard)
            elif result.loan:
                self.new_grads.append((index, shard.clone(memory_format=torch.contiguous_format)))
            else:
                self.new_grads.append((index, shard.contiguous()))
        if existing:
            compat.foreach_add_(existing, additions)

    def _release(self, result: Flat) -> None:
        for flat in (*self._sent, self.total.flat, result):
            flat.release()
        self._scratch, self._sent, self._scatter = [], [], None


@dataclass(eq=False)
class PendingScatter:
    """A reduce-scatter in flight. It is waited for after `stages_left` more units' backwards."""

    unit: str
    nbytes: int
    stages_left: int
    finish: Callable[[], None] | None

    def complete(self) -> None:
        """Make the caller's stream wait for the reduce-scatter, and free its input.

        A second call does nothing.
        """
        finish, self.finish = self.finish, None
        if finish is not None:
            finish()


class Reducer:
    """Launches and advances the gradient reductions of one `Scope`.

    They advance by one stage for each unit's backward, so all ranks launch theirs in one order.
    """

    def __init__(self, context: CommContext, agreement: Agreement) -> None:
        self.context = context
        self.is_draining = False
        self.latest_copy: Event | None = None
        """The latest event on the replicas' stream. One wait for it covers every unit's offload."""
        self._lent_bytes = 0
        """The size of the sums that other streams are working on, and that will be freed."""
        self._agreement = agreement
        self._scatters: list[PendingScatter] = []
        self._sums: list[tuple[str, Stages]] = []
        self._unit_has_begun = False

    def begin_unit(self) -> None:
        self._unit_has_begun = True

    def advance(self, only_after_unit: bool = False) -> None:
        """Advance every reduction by one stage.

        With `only_after_unit`, do nothing unless a unit has begun since the last such call. That unit's
        backward is then already queued, so waiting for earlier reductions does not stall the device.
        """
        if only_after_unit:
            if not self._unit_has_begun:
                return
            self._unit_has_begun = False
        for scatter in self._scatters:
            scatter.stages_left -= 1
            if scatter.stages_left <= 0:
                self._wait(scatter)
        self._scatters = [scatter for scatter in self._scatters if scatter.finish]
        for unit, stages in list(self._sums):
            self._step(unit, stages)

    def add_scatter(self, scatter: PendingScatter) -> None:
        # A large unit with many buckets must not hold all of its whole gradients.
        earlier = [each for each in self._scatters if each.unit == scatter.unit and each.finish]
        self._scatters.append(scatter)
        if sum(each.nbytes for each in earlier[:-1]) > SLACK_BYTES:
            self._wait(earlier[0])

    def add_sum(self, unit: str, stages: Stages) -> None:
        self._sums.append((unit, stages))
        self._step(unit, stages)

    def drain(self, may_linger: bool = False) -> None:
        """Finish all reductions. With `may_linger`, leave them running if no `.grad` depends on them."""
        if may_linger and not self._sums:
            return
        self.is_draining = True
        try:
            while self._scatters or self._sums:
                self.advance()
        finally:
            self.is_draining = False

    def abandon(self) -> None:
        """Wait for what is in flight, and start nothing more."""
        scatters, sums, self._scatters, self._sums = self._scatters, self._sums, [], []
        for scatter in scatters:
            self._wait(scatter)
        for unit, stages in sums:
            with self._agreement.in_step(f"the all-reduce of {unit}"):
                stages.close()

    def until_ended(self, event: Event, nbytes: int) -> Generator[None, None, bool]:
        """Yield until `event` has happened, and return True. Its work holds `nbytes` of buffers.

        Return False early if backward is ending, or if other such work holds too much memory.
        """
        self._lent_bytes += nbytes
        try:
            while not event.query():
                if self.is_draining or (nbytes and self._lent_bytes - nbytes > SLACK_BYTES):
                    return False
                yield
            return True
        finally:
            self._lent_bytes -= nbytes

    def reduce_scatter(
        self,
        outputs: list[torch.Tensor],
        inputs: list[torch.Tensor],
        group: dist.ProcessGroup,
        settings: ReduceSettings,
    ) -> Handle:
        """Start a reduce-scatter over the shards.

        Keep the buffers alive until the handle has been waited for.
        """
        context, stream = self.context, self.context.reduce_scatter_stream
        group = separate_group(group) if settings.separate_group else group
        if not settings.custom:
            return self.scatter_on(stream, outputs, inputs, group, [])
        with context.lend_to(stream):
            return settings.custom.reduce_scatter_coalesced(outputs, inputs, group)

    def scatter_on(
        self,
        stream: Stream,
        outputs: list[torch.Tensor],
        inputs: list[torch.Tensor],
        group: dist.ProcessGroup,
        scratch: list[torch.Tensor],
    ) -> Handle:
        """Start a reduce-scatter on `stream`.

        Keep the buffers and `scratch` alive until the handle has been waited for.
        """
        context, collectives = self.context, self.context.platform.collectives
        if outputs[0].dtype in SUMMED_ON_THE_WIRE:
            with context.lend_to(stream), context.launch_lock:
                return collectives.reduce_scatter_coalesced(outputs, inputs, group)
        (output,), (rows,) = outputs, inputs
        scratch.append(parts := torch.empty_like(rows))
        splits = [output.numel()] * group.size()
        with context.lend_to(stream), context.launch_lock:
            return _summing(collectives.all_to_all(parts, rows, splits, splits, group), parts, output)

    def all_reduce(self, flat: torch.Tensor, group: dist.ProcessGroup, scratch: list[torch.Tensor]) -> Handle:
        """Start an all-reduce of `flat`. Keep it and `scratch` alive until the handle has been waited for."""
        context, collectives = self.context, self.context.platform.collectives
        if flat.dtype in SUMMED_ON_THE_WIRE:
            with context.lend_to(context.replica_stream), context.launch_lock:
                return collectives.all_reduce(flat, group)
        scratch.append(parts := flat.new_empty(group.size() * flat.numel()))
        with context.lend_to(context.replica_stream), context.launch_lock:
            return _summing(collectives.all_gather(parts, flat, group), parts, flat)

    def _wait(self, scatter: PendingScatter) -> None:
        with (
            self._agreement.in_step(f"the reduce-scatter of {scatter.unit}"),
            profiled("wait_for_reduce_scatter", scatter.unit),
        ):
            scatter.complete()

    def _step(self, unit: str, stages: Stages) -> None:
        with self._agreement.in_step(f"the all-reduce of {unit}"), profiled("all_reduce", unit):
            if next(stages, "done") == "done":
                self._sums.remove((unit, stages))


def separate_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Get a second group of the same ranks, whose collectives do not queue behind those of `group`."""

    def make() -> dist.ProcessGroup:
        ranks, timeout = dist.get_process_group_ranks(group), compat.group_timeout(group)
        if ranks != sorted(ranks):
            raise ValueError(
                f"A separate reduce-scatter group needs shards in the order of ranks, not {ranks}. Build "
                "the mesh with ascending ranks, or do not ask for a separate group."
            )
        return dist.new_group(ranks, timeout, dist.get_backend(group), use_local_synchronization=True)

    return owned_by(group, separate_group, make)


def _summing(handle: Handle, parts: torch.Tensor, output: torch.Tensor) -> Handle:
    def finish() -> None:
        handle.wait()
        torch.sum(parts.view(-1, output.numel()), dim=0, out=output)

    return Handle(finish)
