"""Where a unit's parameters and gradients lie in its buffers: pure functions of shapes and sizes.

Plans are cached, so equal blocks share one, and they compare by identity, which makes them cheap keys.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

import torch

from hyper_parallel.hsdp.pack_plan import ReduceScatterPlan, packs_as_view
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy
from hyper_parallel.platform import Capabilities

SUMMED_ON_THE_WIRE = (torch.float32, torch.bfloat16, torch.float16)
"""The dtypes that every platform can sum in a collective. Others (fp64, complex) are summed on arrival."""
SLACK_BYTES = 256 * 2**20
"""How much memory reductions may hold on to, before the caller's stream waits early to get it back."""


@dataclass(frozen=True)
class ParamSpec:
    """The layout and dtypes of one parameter, from which its unit's communication buffers are planned."""

    pack: ReduceScatterPlan
    """How the parameter is cut into shards. For a replicated parameter, its `world_size` is 1."""
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    mesh: int = 0
    """The index of the parameter's mesh among those of its unit."""
    is_extended: bool = False
    """Whether an all-gather extension gathers the parameter, which then has no place in a buffer."""
    is_offloaded: bool = False
    replica_pack: ReduceScatterPlan | None = None
    """How the replicas cut this rank's shard, if the parameter is sharded over them too."""

    @staticmethod
    def under(
        policy: MixedPrecisionPolicy, pack: ReduceScatterPlan, dtype: torch.dtype, offloaded: bool = False
    ) -> ParamSpec:
        """Describe a parameter of `dtype` in a unit with `policy`."""
        compute = reduce = dtype
        if dtype.is_floating_point:
            compute = policy.param_dtype or dtype
            # A sum of float16 over many ranks overflows, and a mean underflows.
            reduce = policy.reduce_dtype or (torch.float32 if compute == torch.float16 else compute)
        return ParamSpec(pack, dtype, compute, reduce, is_offloaded=offloaded)

    @property
    def uses_shard(self) -> bool:
        """Whether the forward can use this rank's shard as the whole weight, with no copy or cast."""
        is_ready = (
            not self.replica_pack.shard_dim if self.replica_pack else self.compute_dtype == self.master_dtype
        )
        return self.pack.world_size == 1 and is_ready and not (self.is_offloaded or self.is_extended)

    @property
    def most_padding(self) -> float:
        """The largest ratio of padded to real size at which `shard_over_replicas` adds no traffic."""
        return 2 * self.reduce_dtype.itemsize / (self.reduce_dtype.itemsize + self.compute_dtype.itemsize)

    @property
    def row(self) -> int:
        """The number of elements for each rank, with padding."""
        return self.pack.packed_shape[1]


@dataclass(frozen=True, eq=False)
class GatherPlan:
    """The layout of one buffer of unsharded parameters. `members` are their indices in the unit."""

    dtype: torch.dtype
    world_size: int
    numel: int
    members: tuple[int, ...]
    offsets: tuple[int, ...]
    packed_row: int
    """The length of a rank's row in the staging buffer. With 0, members are gathered straight into place."""


@dataclass(frozen=True, eq=False)
class CopyPlan:
    """The layout of one buffer of a `WorkingCopy`: the shards, as gathered from the replicas.

    `members` are the parameters' indices in the unit. Each has one row for each replica.
    """

    dtype: torch.dtype
    numel: int
    members: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Scatter:
    """The gradients in one buffer of a reduce-scatter, which gives `row` elements to each rank."""

    members: tuple[int, ...]
    row: int
    as_is: bool
    """Whether this is a lone gradient, which is sent from where it lies."""


@dataclass(frozen=True, eq=False)
class GradBucket:
    """Gradients that share one launch. The result is `flat[start:end]` of the gradient buffer."""

    scatters: tuple[Scatter, ...]
    """Each large gradient that can be sent from where it lies has a scatter, and the rest share one."""
    members: tuple[int, ...]
    mask: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class GradPlan:
    """The layout of one flat buffer of sharded gradients. `members` lie in it in the order of the buckets."""

    dtype: torch.dtype
    master_dtype: torch.dtype
    world_size: int
    numel: int
    members: tuple[int, ...]
    buckets: tuple[GradBucket, ...]
    over_replicas: GradPlan | None = None
    """The reduce-scatter of this buffer over the replicas, in one bucket. None if they all-reduce it."""


@lru_cache(maxsize=1024)
def plan_gathers(specs: tuple[ParamSpec, ...], capabilities: Capabilities) -> tuple[GatherPlan, ...]:
    """Plan a buffer of large parameters and one of packed ones, for each dtype and set of ranks."""
    groups = defaultdict(list)
    for index, spec in enumerate(specs):
        world_size = spec.pack.world_size
        is_small = spec.row * world_size * spec.compute_dtype.itemsize < capabilities.pack_below_bytes
        packed = _needs_unpacking(spec) or (is_small and world_size > 1)
        if not spec.is_extended and not spec.uses_shard:
            groups[spec.compute_dtype, world_size, packed, spec.mesh].append(index)
    plans = []
    for (dtype, world_size, packed, _), members in groups.items():
        alignment = max(1, capabilities.alignment_bytes // dtype.itemsize)
        sizes = [_round_up(specs[index].row * world_size, alignment) for index in members]
        packed = packed and (len(members) > 1 or _needs_unpacking(specs[members[0]]))
        plans.append(
            GatherPlan(
                dtype,
                world_size,
                # Divisible, so that any group of the ranks can keep an equal part each after forward.
                _round_up(sum(sizes), world_size),
                tuple(members),
                tuple(accumulate(sizes[:-1], initial=0)),
                packed_row=sum(specs[index].row for index in members) if packed else 0,
            )
        )
    return tuple(plans)


@lru_cache(maxsize=1024)
def plan_copies(specs: tuple[ParamSpec, ...], capabilities: Capabilities) -> tuple[CopyPlan, ...]:
    """Plan the buffers that shards are gathered into from the replicas, one for each dtype and mesh."""
    groups: dict[tuple[torch.dtype, int], dict[int, int]] = defaultdict(dict)
    for index, spec in enumerate(specs):
        if spec.replica_pack:
            alignment = max(1, capabilities.alignment_bytes // spec.compute_dtype.itemsize)
            size = _round_up(math.prod(spec.replica_pack.packed_shape), alignment)
            groups[spec.compute_dtype, spec.mesh][index] = size
    return tuple(
        CopyPlan(dtype, sum(sizes.values()), tuple(sizes), tuple(accumulate(sizes.values(), initial=0))[:-1])
        for (dtype, _), sizes in groups.items()
    )


@lru_cache(maxsize=1024)
def plan_grads(
    specs: tuple[ParamSpec, ...], mask: int, bucket_bytes: int | None, capabilities: Capabilities
) -> tuple[GradPlan, ...]:
    """Plan buffers for the parameters whose bits are set in `mask`, last first, as backward meets them."""
    groups = defaultdict(list)
    for index, spec in reversed(list(enumerate(specs))):
        if mask >> index & 1:
            key = spec.reduce_dtype, spec.master_dtype, spec.pack.world_size, spec.replica_pack is not None
            groups[key, spec.mesh].append(index)
    plans = []
    for ((dtype, master_dtype, world_size, has_pieces), _), members in groups.items():
        sizes = {index: specs[index].row * world_size * dtype.itemsize for index in members}
        buckets, start = [], 0
        for run in _fill_buckets(sizes, bucket_bytes):
            direct = [i for i in run if sizes[i] >= capabilities.pack_below_bytes and _sends_as_is(specs[i])]
            parts = [*([index] for index in direct), sorted(set(run) - set(direct), reverse=True)]
            scatters = tuple(
                Scatter(tuple(part), sum(specs[i].row for i in part), part[0] in direct)
                for part in parts
                if part
            )
            end = start + sum(scatter.row for scatter in scatters)
            in_order = tuple(index for part in parts for index in part)
            buckets.append(GradBucket(scatters, in_order, sum(1 << index for index in run), start, end))
            start = end
        in_order = tuple(index for bucket in buckets for index in bucket.members)
        second = None
        if has_pieces:
            bits = sum(1 << index for index in members)
            (second,) = plan_grads(tuple(map(_as_shard_sum, specs)), bits, None, capabilities)
        plans.append(GradPlan(dtype, master_dtype, world_size, start, in_order, tuple(buckets), second))
    return tuple(plans)


@dataclass(frozen=True)
class UnitSummary:
    """The bytes that a unit holds and sends on one rank. A collective's size is that of this rank's part."""

    gathered_bytes: int
    prefetched_bytes: int
    """The bytes that a prefetch allocates in place.

    Packed parameters stay in the staging buffer until the unit runs.
    """
    gather_staging_bytes: int
    grad_bytes: int
    """The bytes of the flat buffers that the sharded gradients are views of, with their padding."""
    whole_grad_bytes: int
    """The most bytes of unsharded gradients that wait for their bucket to fill."""
    reduce_staging_bytes: int
    all_gathers: tuple[int, ...]
    reduce_scatters: tuple[int, ...]
    """The bytes of each reduce-scatter. There is one for each bucket."""
    shard_all_reduces: tuple[int, ...]
    """The all-reduces over the shards' group, which parameters that are not sharded need."""
    replica_all_reduces: tuple[int, ...]
    working_copy_bytes: int
    held_grad_bytes: int
    """Under `shard_over_replicas`, the bytes of reduce-scattered sums that wait for the last micro-batch."""
    replica_all_gathers: tuple[int, ...]
    replica_reduce_scatters: tuple[int, ...]


def summarize_unit(
    specs: tuple[ParamSpec, ...], trainable: int, capabilities: Capabilities, bucket_bytes: int | None
) -> UnitSummary:
    """Count one gather and one reduction of a unit. `trainable` has a bit for each parameter."""
    gathers = plan_gathers(specs, capabilities)
    grads = plan_grads(specs, trainable, bucket_bytes, capabilities)
    buckets = [(plan, bucket) for plan in grads for bucket in plan.buckets]
    results = [(plan, (bucket.end - bucket.start) * plan.dtype.itemsize) for plan, bucket in buckets]
    whole = [math.prod(spec.pack.unpacked_shape) * spec.compute_dtype.itemsize for spec in specs]
    sums = [(plan, plan.numel * plan.dtype.itemsize) for plan in grads if plan.numel]
    cut = [(plan.over_replicas, size) for plan, size in sums if plan.over_replicas]
    sums = [(plan, size) for plan, size in sums if not plan.over_replicas]
    pieces = sum(s.replica_pack.packed_shape[1] * s.compute_dtype.itemsize for s in specs if s.replica_pack)
    sharded = [spec for spec in specs if spec.pack.world_size > 1]
    gathered = sum(spec.row * spec.compute_dtype.itemsize for spec in sharded)
    # Each bucket holds what it sends, and a result that is then added to an earlier one.
    in_flight = [size * (1 + plan.world_size * (plan.world_size > 1)) for plan, size in results]
    return UnitSummary(
        gathered_bytes=sum(plan.numel * plan.dtype.itemsize for plan in gathers),
        prefetched_bytes=sum(plan.numel * plan.dtype.itemsize for plan in gathers if not plan.packed_row),
        gather_staging_bytes=sum(plan.world_size * plan.packed_row * plan.dtype.itemsize for plan in gathers),
        grad_bytes=sum((plan.over_replicas or plan).numel * plan.master_dtype.itemsize for plan in grads),
        whole_grad_bytes=max((sum(whole[i] for i in bucket.members) for _, bucket in buckets), default=0),
        reduce_staging_bytes=min(sum(in_flight), SLACK_BYTES + 2 * max(in_flight, default=0)),
        all_gathers=(gathered,) if gathered else (),
        reduce_scatters=tuple(size for plan, size in results if size and plan.world_size > 1),
        shard_all_reduces=tuple(size for plan, size in sums if plan.world_size == 1),
        replica_all_reduces=tuple(size for _, size in sums),
        working_copy_bytes=sum(plan.numel * plan.dtype.itemsize for plan in plan_copies(specs, capabilities)),
        held_grad_bytes=sum(size for _, size in cut),
        replica_all_gathers=(pieces,) if pieces else (),
        replica_reduce_scatters=tuple(plan.numel * plan.dtype.itemsize for plan, _ in cut if plan.numel),
    )


def _as_shard_sum(spec: ParamSpec) -> ParamSpec:
    """Describe a parameter's sum over the shards as a gradient, which the replicas then reduce-scatter."""
    pack = spec.replica_pack or spec.pack
    return replace(spec, pack=pack, compute_dtype=spec.reduce_dtype, replica_pack=None)


def _sends_as_is(spec: ParamSpec) -> bool:
    # float16 is divided before it is sent, which needs a copy.
    is_unchanged = spec.compute_dtype == spec.reduce_dtype and spec.reduce_dtype != torch.float16
    is_sent = spec.pack.world_size > 1 and spec.reduce_dtype in SUMMED_ON_THE_WIRE
    return is_sent and is_unchanged and packs_as_view(spec.pack)


def _fill_buckets(sizes: dict[int, int], bucket_bytes: int | None) -> list[list[int]]:
    limit = math.inf if bucket_bytes is None else bucket_bytes
    runs: list[list[int]] = []
    total = 0
    for index, size in sizes.items():
        if not runs or limit == 0 or total + size > limit:
            runs.append([])
            total = 0
        runs[-1].append(index)
        total += size
    return runs


def _needs_unpacking(spec: ParamSpec) -> bool:
    return spec.pack.pack_kind == "chunk_cat_non_dim0"


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
