"""What a unit holds and sends, read from its plans, without a process group."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from hyper_parallel.hsdp.comm.plan import ParamSpec, plan_gathers, plan_grads
from hyper_parallel.hsdp.comm.reducer import SLACK_BYTES
from hyper_parallel.platform import Capabilities


@dataclass(frozen=True)
class UnitSummary:
    """Bytes on one rank. A collective is given by the size of this rank's part in it."""

    gathered_bytes: int
    prefetched_bytes: int
    """Until a unit runs, its packed parameters lie only in the staging buffer."""
    gather_staging_bytes: int
    grad_bytes: int
    """The flat buffers that the sharded gradients are views of, with their padding."""
    whole_grad_bytes: int
    """Unsharded gradients that wait for their bucket to fill."""
    reduce_staging_bytes: int
    all_gathers: tuple[int, ...]
    reduce_scatters: tuple[int, ...]
    """One for each bucket."""
    shard_all_reduces: tuple[int, ...]
    """Of the parameters that are not sharded."""
    replica_all_reduces: tuple[int, ...]


def summarize_unit(
    specs: tuple[ParamSpec, ...], trainable: int, capabilities: Capabilities, bucket_bytes: int | None
) -> UnitSummary:
    """One gather and one reduction of a unit. `trainable` has a bit for each parameter."""
    gathers = plan_gathers(specs, capabilities)
    grads = plan_grads(specs, trainable, bucket_bytes, capabilities)
    buckets = [(plan, bucket) for plan in grads for bucket in plan.buckets]
    results = [(plan, (bucket.end - bucket.start) * plan.dtype.itemsize) for plan, bucket in buckets]
    whole = [prod(spec.pack.unpacked_shape) * spec.compute_dtype.itemsize for spec in specs]
    sums = [(plan, plan.numel * plan.dtype.itemsize) for plan in grads if plan.numel]
    sharded = [spec for spec in specs if spec.pack.world_size > 1]
    gathered = sum(spec.row * spec.compute_dtype.itemsize for spec in sharded)
    # What is sent, and a result that is then added to an earlier one.
    in_flight = [size * (1 + plan.world_size * (plan.world_size > 1)) for plan, size in results]
    return UnitSummary(
        gathered_bytes=sum(plan.numel * plan.dtype.itemsize for plan in gathers),
        prefetched_bytes=sum(plan.numel * plan.dtype.itemsize for plan in gathers if not plan.packed_row),
        gather_staging_bytes=sum(plan.world_size * plan.packed_row * plan.dtype.itemsize for plan in gathers),
        grad_bytes=sum(plan.numel * plan.master_dtype.itemsize for plan in grads),
        whole_grad_bytes=max((sum(whole[i] for i in bucket.members) for _, bucket in buckets), default=0),
        reduce_staging_bytes=min(sum(in_flight), SLACK_BYTES + 2 * max(in_flight, default=0)),
        all_gathers=(gathered,) if gathered else (),
        reduce_scatters=tuple(size for plan, size in results if size and plan.world_size > 1),
        shard_all_reduces=tuple(size for plan, size in sums if plan.world_size == 1),
        replica_all_reduces=tuple(size for _, size in sums),
    )
