"""From a sum over the shards' group to the sharded parameters' gradients: all-reduce, cast, divide, add."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.grad_buffer import ShardSum, become_grads
from hyper_parallel.hsdp.comm.pool import Flat
from hyper_parallel.hsdp.comm.reducer import Reducer, Stages
from hyper_parallel.platform import Event, Stream

NewGrads = list[tuple[int, torch.Tensor]]
"""Shards that wait to learn whether any rank used their parameter, each with that parameter's index."""


@dataclass(frozen=True)
class AllReduceHook:
    function: Callable[[torch.Tensor], None]
    stream: Stream | None


@dataclass
class AllReduce:
    """All that may launch a collective, the hook too, happens at stages that are the same on every rank."""

    total: ShardSum
    divisor: float
    hook: AllReduceHook | None
    reducer: Reducer
    new_grads: NewGrads
    _scratch: list[torch.Tensor] = field(default_factory=list)

    def stages(self, depth: int) -> Stages:
        total, plan, context = self.total, self.total.plan, self.reducer.context
        for _ in range(depth if plan.world_size > 1 else 0):
            yield
        total.complete()
        for bucket in plan.buckets:
            if bucket not in total.latest:
                total.flat.tensor[bucket.start : bucket.end].zero_()
        result, first = total.flat, total.params[0]
        if plan.dtype != plan.master_dtype:
            result = context.pool.flat(plan.numel, plan.master_dtype, not become_grads(total.params))
        if not first.sharding.replica_groups and not self.hook and not first.device.offloaded:
            self._divide(result.tensor)
            self._hand_over(result)
            return self._release(result)

        host = None
        if first.device.offloaded:
            host = torch.empty(
                plan.numel, dtype=plan.master_dtype, device="cpu", pin_memory=first.device.pinned
            )
        yield from self._on_the_all_reduce_stream(result, host)
        self._hand_over(result if host is None else Flat(host))
        self._release(result)

    def _on_the_all_reduce_stream(self, result: Flat, host: torch.Tensor | None) -> Stages:
        """The buffers are that stream's until the caller's is known to be after `done`."""
        reducer, stream = self.reducer, self.reducer.context.all_reduce_stream
        done, is_over = None, False
        try:
            yield from self._sum_over_replicas(result)
            self._divide_and_offload(result.tensor, host)
            done = reducer.latest_copy = stream.record_event()
            is_over = yield from reducer.until_ended(done, self._freed_bytes(result))
            if host is not None and not is_over and not reducer.is_draining:
                # The device's memory is wanted back, but the host need not wait for that.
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
        # A host that blocks in a wait should do so late, unless that holds on to memory.
        can_wait_for_the_end = not self.hook and not self._freed_bytes(result)
        for group in groups:
            handle = reducer.all_reduce(flat, group, self._scratch)
            try:
                yield
                while can_wait_for_the_end and group is groups[-1] and not reducer.is_draining:
                    yield
            finally:
                with context.platform.stream(context.all_reduce_stream):
                    handle.wait()

    def _divide_and_offload(self, result: torch.Tensor, host: torch.Tensor | None) -> None:
        context, hook = self.reducer.context, self.hook
        stream = context.all_reduce_stream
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
        """In the wider of the two dtypes."""
        summed, divisor = self.total.flat.tensor, self.divisor / self.total.predivisor
        is_narrowed = result.dtype.itemsize < summed.dtype.itemsize
        if is_narrowed and divisor != 1:
            summed.div_(divisor)
        if result is not summed:
            result.copy_(summed)
        if not is_narrowed and divisor != 1:
            result.div_(divisor)

    def _freed_bytes(self, result: Flat) -> int:
        stays = result is self.total.flat and not result.loan and become_grads(self.total.params)
        return 0 if stays else self.total.flat.tensor.nbytes

    def _hand_over(self, result: Flat) -> None:
        """Add to the gradients that exist at once, so that accumulating takes no second set of them."""
        total, existing, additions = self.total, [], []
        flat, offset = result.tensor, result.tensor.storage_offset()
        for index, param in zip(total.plan.members, total.params, strict=True):
            shard, grad = flat.as_strided(*param.sharding.in_row, offset), param.sharded.grad
            offset += param.sharding.pack.packed_shape[1]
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
        self.total.flat.release()
        result.release()
        self._scratch.clear()
