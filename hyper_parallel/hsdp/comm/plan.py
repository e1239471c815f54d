"""Where a unit's parameters and gradients lie in its buffers: pure functions of shapes and sizes.

Plans are cached, so equal blocks share one, and they compare by identity, which makes them cheap keys.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch

from hyper_parallel.hsdp.comm.pack_plan import ReduceScatterPlan, packs_as_view
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy
from hyper_parallel.platform import Capabilities

SUMMED_ON_THE_WIRE = (torch.float32, torch.bfloat16, torch.float16)
"""Every platform sums these. Others (fp64, complex) travel as they are, and are summed on arrival."""


@dataclass(frozen=True)
class ParamSpec:
    """What planning needs to know of one parameter. A replicated one has a pack plan for one rank."""

    pack: ReduceScatterPlan
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    mesh: int = 0
    """Which of its unit's meshes it is on."""
    is_extended: bool = False
    """It is gathered through its own all-gather extension, and so has no place in a buffer."""

    @staticmethod
    def under(policy: MixedPrecisionPolicy, pack: ReduceScatterPlan, dtype: torch.dtype) -> ParamSpec:
        if not dtype.is_floating_point:
            return ParamSpec(pack, dtype, dtype, dtype)
        compute_dtype = policy.param_dtype or dtype
        # A sum of float16 over many ranks overflows, and a mean underflows.
        unless_given = torch.float32 if compute_dtype == torch.float16 else compute_dtype
        return ParamSpec(pack, dtype, compute_dtype, policy.reduce_dtype or unless_given)

    @property
    def row(self) -> int:
        """Elements per rank, with padding."""
        return self.pack.packed_shape[1]


@dataclass(frozen=True, eq=False)
class GatherPlan:
    """One parameter buffer. Parameters are named by their index in the unit."""

    dtype: torch.dtype
    world_size: int
    numel: int
    members: tuple[int, ...]
    offsets: tuple[int, ...]
    packed_row: int
    """If 0, each is gathered straight into its place. Else all go through a staging buffer of such rows."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """The gradients in one buffer of a reduce-scatter, which gives `row` elements to each rank."""

    members: tuple[int, ...]
    row: int
    as_is: bool
    """A lone gradient, which is sent from where it lies."""


@dataclass(frozen=True, eq=False)
class GradBucket:
    """Gradients that share one launch. The result is `flat[start:end]` of the gradient buffer."""

    scatters: tuple[Scatter, ...]
    """One for each large gradient that can be sent from where it lies, and one for the rest, packed."""
    members: tuple[int, ...]
    mask: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class GradPlan:
    """One gradient buffer. `members` lie in it one after the other, in the order of the buckets."""

    dtype: torch.dtype
    master_dtype: torch.dtype
    world_size: int
    numel: int
    members: tuple[int, ...]
    buckets: tuple[GradBucket, ...]


@lru_cache(maxsize=1024)
def plan_gathers(specs: tuple[ParamSpec, ...], capabilities: Capabilities) -> tuple[GatherPlan, ...]:
    """For each dtype and set of ranks, a buffer of the large parameters and one of the packed ones."""
    groups = defaultdict(list)
    for index, spec in enumerate(specs):
        world_size = spec.pack.world_size
        is_small = spec.row * world_size * spec.compute_dtype.itemsize < capabilities.pack_below_bytes
        packed = _needs_unpacking(spec) or (is_small and world_size > 1)
        if not spec.is_extended:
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
def plan_grads(
    specs: tuple[ParamSpec, ...], mask: int, bucket_bytes: int | None, capabilities: Capabilities
) -> tuple[GradPlan, ...]:
    """Buffers for the parameters whose bits are set in `mask`, last first, as backward meets them."""
    groups = defaultdict(list)
    for index, spec in reversed(list(enumerate(specs))):
        if mask >> index & 1:
            groups[spec.reduce_dtype, spec.master_dtype, spec.pack.world_size, spec.mesh].append(index)
    plans = []
    for (dtype, master_dtype, world_size, _), members in groups.items():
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
        plans.append(GradPlan(dtype, master_dtype, world_size, start, in_order, tuple(buckets)))
    return tuple(plans)


def _sends_as_is(spec: ParamSpec) -> bool:
    # float16 is scaled on its way.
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
