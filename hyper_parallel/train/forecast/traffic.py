"""Count the collectives that one rank launches in one step, and the bytes that it sends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import lcm, prod
from typing import Literal

from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from hyper_parallel.optim.muon.sinkhorn import Axes, all_reduce_sizes
from hyper_parallel.train.forecast.outline import SplitLayer, Weight
from hyper_parallel.train.forecast.plans import Plans

Purpose = Literal["weights", "gradients", "muon", "scalars", "activations"]
Kind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "muon"]
Phase = Literal["first forward", "forward", "backward", "last backward", "exposed", "optimizer"]
"""A phase is the computation that a collective overlaps with. An exposed one overlaps with none."""

_FP32 = 4
# A norm travels with a flag for NaN.
_NORM_BYTES = 2 * _FP32


@dataclass(frozen=True)
class Flow:
    """All of a step's collectives of one kind, on one mesh axis and in one phase."""

    axis: str
    purpose: Purpose
    kind: Kind
    phase: Phase
    collectives: int
    bytes_sent: int
    ranks: int
    stride: int
    """The difference in global rank between neighbours along the axis."""


@dataclass(frozen=True)
class Traffic:
    axis: str
    purpose: Purpose
    collectives: int
    bytes_sent: int
    estimated: bool


@dataclass(frozen=True)
class Meetings:
    """How often in one step the ranks exchange a message on the host to agree on something."""

    hsdp: int
    optimizer: int
    trainer: int
    rounds: int
    """The rounds of messages, one after the other, that a meeting of all ranks takes."""


def forecast_meetings(plans: Plans) -> Meetings:
    mesh = plans.mesh

    def groups(part: Plans, weight: Weight) -> tuple[object, ...]:
        """Name a weight's process groups. Meshes share a group only for an axis that spans the job."""
        axes = [axis for axis in weight.placed_on(part.mesh) if part.mesh[axis] > 1]
        return tuple("job" if part.mesh[a] == prod(mesh.values()) else (part is plans, a) for a in axes)

    stepped = [(part, w) for part in plans.parts for w in part.outline.weight_counts if w.group is not None]
    meshes = {groups(part, weight) for part, weight in stepped} - {()}
    return Meetings(
        # The ranks meet at the start and at the end of each forward and each backward.
        hsdp=4 * plans.micro_batches * (mesh["replicate"] * mesh["shard"] > 1),
        # With several meshes, one round spreads an error between them, and a second confirms it.
        optimizer=len(meshes) * (2 if len(meshes) > 1 else 1),
        trainer=int(max(mesh.values()) > 1),
        rounds=sum((ranks - 1).bit_length() for ranks in mesh.values()),
    )


def forecast_flows(plans: Plans) -> list[Flow]:
    flows = [*_of_mesh(plans), *_activations(plans), *_tokens(plans), *_heads(plans)]
    for flow in _of_mesh(plans.experts) if plans.experts else ():
        if flow.purpose == "scalars" and flow.axis == "tensor" and flow.ranks == prod(plans.mesh.values()):
            continue  # Their norm travels with the others', in the same group.
        flows.append(
            replace(flow, axis={"shard": "expert_shard", "tensor": "expert"}.get(flow.axis, flow.axis))
        )
    return [flow for flow in flows if flow.collectives and flow.ranks > 1]


def _of_mesh(plans: Plans) -> Iterator[Flow]:
    yield from (*_hsdp(plans), *_over_replicas(plans), *_scalars(plans), *_sinkhorn(plans))
    for axis, sent in plans.muon.traffic.items() if plans.muon else ():
        count, size = sent.collectives, sent.bytes_sent
        yield Flow(axis, "muon", "muon", "optimizer", count, size, plans.mesh[axis], _stride(plans, axis))


def _sinkhorn(plans: Plans) -> Iterator[Flow]:
    """Count the Sinkhorn optimizer's all-reduces of row and column norms. Weights on a mesh share them."""
    by_mesh: dict[tuple[str, ...], list[tuple[Axes, int, int]]] = {}
    for weight in plans.outline.weights if plans.config.optimizer.sinkhorn else ():
        if weight.table:
            layout, transposed = weight.layout(plans.mesh), weight.table.transposed
            rows, columns = layout.local_shape(plans.coordinate)[:: -1 if transposed else 1]
            axes = tuple(axis for axis in weight.placed_on(plans.mesh) if plans.mesh[axis] > 1)
            by_mesh.setdefault(axes, []).append((Axes.of(layout, transposed), rows, columns))
    for axes, tables in by_mesh.items():
        for axis in axes:
            sizes = [_FP32 * size for size in all_reduce_sizes(tables, list(plans.mesh).index(axis))]
            yield _flow(plans, axis, "muon", "all_reduce", "exposed", sizes)


def _tokens(plans: Plans) -> Iterator[Flow]:
    """Count the all-to-alls of expert parallelism, for even routing: counts, then tokens there and back."""
    ranks, forwards = plans.config.parallel.expert, 1 + plans.config.parallel.recomputes_everything
    for layer, count in Counter(plans.outline.expert_layers).items():
        rows = plans.micro_batch_tokens * layer.top_k * layer.width * plans.compute_dtype.itemsize
        sizes = [4 * layer.experts, rows, rows] * forwards + [rows, rows]
        yield _all_to_alls(plans, "expert", ranks, sizes * count)


def _heads(plans: Plans) -> Iterator[Flow]:
    """Count the all-to-alls of context parallelism: for queries, keys, values and attention's output."""
    outline, ranks = plans.outline, plans.config.parallel.context
    if ranks > 1:
        heads, key_heads = outline.attention_heads[0], lcm(outline.attention_heads[-1], ranks)
        layers, passes = len(outline.blocks), 2 + plans.config.parallel.recomputes_everything
        queries = plans.micro_batch_tokens * outline.attention_width // layers * plans.compute_dtype.itemsize
        yield _all_to_alls(
            plans, "context", ranks, [queries, queries * key_heads // heads] * 2 * layers * passes
        )


def _all_to_alls(plans: Plans, axis: str, ranks: int, sizes: list[int]) -> Flow:
    count, sent = plans.micro_batches * len(sizes), plans.micro_batches * sum(sizes) * (ranks - 1) // ranks
    return Flow(axis, "activations", "all_to_all", "exposed", count, sent, ranks, 1)


def by_axis_and_purpose(flows: list[Flow], axes: Iterable[str]) -> tuple[Traffic, ...]:
    """Sum the flows. Those of activations are estimates, since the routers or torch decide what is sent."""
    totals = []
    for axis in dict.fromkeys([*axes, *(flow.axis for flow in flows)]):
        for purpose in dict.fromkeys(flow.purpose for flow in flows if flow.axis == axis):
            alike = [flow for flow in flows if (flow.axis, flow.purpose) == (axis, purpose)]
            count, sent = sum(f.collectives for f in alike), sum(f.bytes_sent for f in alike)
            totals.append(Traffic(axis, purpose, count, sent, estimated=purpose == "activations"))
    return tuple(totals)


def _flow(
    plans: Plans, axis: str, purpose: Purpose, kind: Kind, phase: Phase, sizes: Iterable[int], times: int = 1
) -> Flow:
    """Make a `Flow` from `sizes`, this rank's bytes in each collective, assuming ring algorithms."""
    ranks, stride = plans.mesh[axis], _stride(plans, axis)
    sent = [2 * size * (ranks - 1) // ranks if kind == "all_reduce" else size * (ranks - 1) for size in sizes]
    return Flow(axis, purpose, kind, phase, times * len(sent), times * sum(sent), ranks, stride)


def _coalesced(
    plans: Plans,
    axis: str,
    times: int,
    purpose: Purpose,
    kind: Kind,
    phase: Phase,
    calls: list[tuple[int, int]],
) -> Flow:
    """Make a flow of coalesced collectives. Each of `calls` is a pair of bytes and launches."""
    flow = _flow(plans, axis, purpose, kind, phase, [size for size, _ in calls], times)
    return replace(flow, collectives=times * sum(launches for _, launches in calls))


def _stride(plans: Plans, axis: str) -> int:
    return prod(list(plans.mesh.values())[list(plans.mesh).index(axis) + 1 :])


def _hsdp(plans: Plans) -> Iterator[Flow]:
    """Count HSDP's collectives. The root's gather and its last reduction have nothing to overlap with."""
    root, blocks, times = plans.root, plans.blocks, plans.micro_batches

    coalesced = partial(_coalesced, plans, "shard", times)
    first, *others = (list(zip(u.all_gathers, u.gather_launches, strict=True)) for u in (root, *blocks))
    gathers = [call for calls in others for call in calls]
    yield coalesced("weights", "all_gather", "exposed", first)
    yield coalesced("weights", "all_gather", "forward", gathers)
    if plans.config.parallel.reshard_after_forward:
        yield coalesced("weights", "all_gather", "backward", gathers)

    buckets = [b for u in (*blocks, root) for b in zip(u.reduce_scatters, u.scatter_launches, strict=True)]
    yield coalesced("gradients", "reduce_scatter", "backward", buckets[:-1])
    yield coalesced("gradients", "reduce_scatter", "exposed", buckets[-1:])
    unsharded = [size for unit in (root, *blocks) for size in unit.shard_all_reduces]
    yield _flow(plans, "shard", "gradients", "all_reduce", "last backward", unsharded)
    sums = [size for block in blocks for size in block.replica_all_reduces]
    yield _flow(plans, "replicate", "gradients", "all_reduce", "last backward", sums)
    yield _flow(plans, "replicate", "gradients", "all_reduce", "exposed", root.replica_all_reduces)


def _over_replicas(plans: Plans) -> Iterator[Flow]:
    """Count what `shard_over_replicas` adds: gathers in the first forward, scatters in the last backward."""
    coalesced = partial(_coalesced, plans, "replicate", 1)
    for units, is_hidden in (([plans.root], False), (plans.blocks, True)):
        fills = [
            call for u in units for call in zip(u.replica_all_gathers, u.replica_gather_launches, strict=True)
        ]
        sums = [
            call
            for u in units
            for call in zip(u.replica_reduce_scatters, u.replica_scatter_launches, strict=True)
        ]
        yield coalesced("weights", "all_gather", "first forward" if is_hidden else "exposed", fills)
        yield coalesced("gradients", "reduce_scatter", "last backward" if is_hidden else "exposed", sums)


def _scalars(plans: Plans) -> Iterator[Flow]:
    """Count the all-reduces of the loss, the gradient's norm, each tensor's norm and QK-clip's logits."""

    def spread(weight: Weight) -> tuple[tuple[str, bool], ...]:
        placements = weight.placed_on(plans.mesh).items()
        return tuple((axis, place.is_replicate()) for axis, place in placements if plans.mesh[axis] > 1)

    outline = plans.outline
    loss = _FP32 * (2 + outline.balanced_loads if outline.balanced_loads else 1)
    reductions = [(["replicate", "shard"], loss)] * any(
        not weight.is_expert for weight in outline.weight_counts
    )
    reductions += [(list(dict(axes)), _NORM_BYTES) for axes in set(map(spread, outline.weight_counts))]
    if plans.config.optimizer.clip_norm:
        alike = Counter((spread(w), w.group) for w in outline.weights if w.group is not None)
        reductions += [(list(dict(axes)), count * _NORM_BYTES) for (axes, _), count in alike.items()]
    heads: Counter[tuple[str, ...]] = Counter()
    for query, count in outline.clipped_heads:
        heads[tuple(query.placed_on(plans.mesh))] += count
    reductions += [(list(axes), count * _FP32) for axes, count in heads.items()]
    for axis in plans.mesh:
        sizes = [size for axes, size in reductions if axis in axes]
        yield _flow(plans, axis, "scalars", "all_reduce", "exposed", sizes)


def _activations(plans: Plans) -> Iterator[Flow]:
    sizes: dict[Kind, list[int]] = {"all_reduce": [], "all_gather": []}
    for layer in plans.outline.split_layers:
        for kind, numel in _exchanges(layer, plans):
            sizes[kind].append(numel * plans.compute_dtype.itemsize)
    for kind, each in sizes.items():
        yield _flow(plans, "tensor", "activations", kind, "exposed", each, plans.micro_batches)


def _exchanges(layer: SplitLayer, plans: Plans) -> list[tuple[Kind, int]]:
    """List a tensor-parallel layer's collectives for one micro-batch, as (kind, elements on this rank)."""
    module, style, tokens, ranks = layer.module, layer.style, plans.micro_batch_tokens, plans.mesh["tensor"]
    forward: list[tuple[Kind, int]] = []
    backward: list[tuple[Kind, int]] = []
    if isinstance(module, nn.Linear) and isinstance(style, ColwiseParallel):
        backward.append(("all_reduce", tokens * module.in_features))
        if style.output_layouts[0].is_replicate():
            forward.append(("all_gather", tokens * module.out_features // ranks))
    elif isinstance(module, nn.Linear) and isinstance(style, RowwiseParallel):
        forward.append(("all_reduce", tokens * module.out_features))
        if style.input_layouts[0].is_replicate():
            backward.append(("all_gather", tokens * module.in_features // ranks))
    else:
        backward += [("all_reduce", param.numel()) for param in module.parameters()]
    recomputed = layer.in_block and bool(plans.config.parallel.activation_checkpointing)
    return forward * (1 + recomputed) + backward
