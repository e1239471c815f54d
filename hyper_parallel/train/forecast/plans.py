"""Run the planners of HSDP and Muon for one model on one mesh, without a process group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, prod

import torch
from torch.distributed.tensor import Shard

from hyper_parallel.hsdp.comm.plan import ParamSpec, UnitSummary, plan_gathers, plan_grads, summarize_unit
from hyper_parallel.hsdp.pack_plan import build_rs_plan
from hyper_parallel.layout.blocks import Shape, contiguous_strides
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.rule import RuleWork
from hyper_parallel.optim.redistribute import AxisTraffic, PlanSummary, summarize_plan
from hyper_parallel.platform import Platform
from hyper_parallel.train.config.replicas import shards_over_replicas
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.forecast.batches import largest_batch
from hyper_parallel.train.forecast.outline import Outline, Weight

_FEWEST_SAMPLED = 256
_SAMPLED_FOR_EACH_RANK = 2


@dataclass(frozen=True)
class Unit(UnitSummary):
    """A `UnitSummary`, plus the number of launches that each of its collectives takes on the platform."""

    gather_launches: tuple[int, ...]
    scatter_launches: tuple[int, ...]
    replica_gather_launches: tuple[int, ...]
    replica_scatter_launches: tuple[int, ...]


@dataclass(frozen=True)
class Plans:
    """The plans of HSDP and Muon for one step, as the rank at `coordinate` makes them."""

    config: Config
    global_batch_size: int
    outline: Outline
    mesh: dict[str, int]
    shards_over_replicas: bool
    coordinate: Shape
    compute_dtype: torch.dtype
    muon_dtype: torch.dtype
    root: Unit
    blocks: tuple[Unit, ...]
    muon: PlanSummary | None
    experts: Plans | None = None
    """Under expert parallelism, the experts' plans on their own mesh. The other fields then omit experts."""

    @property
    def parts(self) -> list[Plans]:
        return [self, self.experts] if self.experts else [self]

    @property
    def micro_batch_tokens(self) -> int:
        return (
            (self.config.train.micro_batch_size or 1)
            * self.config.data.seq_len
            // self.config.parallel.context
        )

    @property
    def micro_batches(self) -> int:
        train, parallel = self.config.train, self.config.parallel
        data_ranks = (parallel.replicate or 1) * (parallel.shard or 1) // parallel.context
        return self.global_batch_size // (data_ranks * (train.micro_batch_size or 1))

    def with_batch(self, size: int) -> Plans:
        """Return the plans of a step with another global batch."""
        return replace(self, global_batch_size=size, experts=self.experts and self.experts.with_batch(size))

    def local_numel(self, weight: Weight) -> int:
        return prod(weight.layout(self.mesh).local_shape(self.coordinate))


class Planner:
    """Makes `Plans` for configs that differ only in mesh, batch and recomputation, with shared work cached.

    Rank 0 has the largest shards and Muon's largest matrix. With `samples_experts`, Muon's figures for a
    large mixture of experts are scaled up from a few of its layers.
    """

    def __init__(
        self, outline: Outline, platform: Platform, rank: int = 0, samples_experts: bool = False
    ) -> None:
        self._outline, self._platform, self._rank, self._samples = outline, platform, rank, samples_experts
        self._known: dict[tuple[int, ...], Plans] = {}

    def plans(self, config: Config) -> Plans:
        """Plan a step with the largest global batch of `config`, which is fitted to the job."""
        parallel = config.parallel
        mesh = {"replicate": parallel.replicate or 1, "shard": parallel.shard or 1, "tensor": parallel.tensor}
        if parallel.expert == 1:
            return self._of_part(self._outline, mesh, config)
        dense, experts = self._outline.dense_and_experts
        divided = mesh | {"shard": mesh["shard"] // parallel.expert, "tensor": parallel.expert}
        return replace(self._of_part(dense, mesh, config), experts=self._of_part(experts, divided, config))

    def _of_part(self, part: Outline, mesh: dict[str, int], config: Config) -> Plans:
        if (key := (id(part), *mesh.values())) not in self._known:
            self._known[key] = _plans_on(mesh, config, part, self._platform, self._rank, self._samples)
        return replace(self._known[key], config=config)


def _plans_on(
    mesh: dict[str, int], config: Config, outline: Outline, platform: Platform, rank: int, samples: bool
) -> Plans:
    parallel, optimizer, capabilities = config.parallel, config.optimizer, platform.capabilities
    policy, sizes = config.precision.policy(capabilities), tuple(mesh.values())
    coordinate = tuple(rank // step % n for step, n in zip(contiguous_strides(sizes), sizes, strict=True))

    @cache
    def spec(weight: Weight) -> ParamSpec:
        shards = mesh["shard"] if weight.shape else 1
        dim = weight.shard_dim(mesh)
        pack = build_rs_plan(
            weight.block(mesh["tensor"]), shards, dim, strided=weight.cut == Shard(0) and not dim
        )
        own = replace(policy, param_dtype=None) if weight.is_uncast else policy
        found = ParamSpec.under(own, pack, weight.dtype, parallel.offload)
        if weight.replica_cut is None:
            return found
        shard = replace(weight, replica_cut=None).layout(mesh).local_shape(coordinate)
        return replace(found, replica_pack=build_rs_plan(shard, mesh["replicate"], weight.replica_cut.dim))

    if over_replicas := shards_over_replicas(config, platform):
        outline = outline.with_weights(lambda weight: weight.over_replicas(mesh, spec(weight).most_padding))

    @cache
    def unit(weights: tuple[Weight, ...]) -> Unit:
        trainable = sum(1 << at for at, weight in enumerate(weights) if weight.group is not None)
        return _unit(tuple(map(spec, weights)), trainable, platform, parallel.bucket_bytes)

    orthogonalizer, muon = Orthogonalizer.on(platform, optimizer.newton_schulz.build()), None
    sample, scale = _sample(outline, mesh) if samples else (outline.weights, 1.0)
    if matrices := [(w.shape, w.placed_on(mesh), w.view) for w in sample if w.view]:
        work = RuleWork(optimizer.rule, optimizer.iteration, orthogonalizer)
        muon = summarize_plan(matrices, mesh, orthogonalizer.settings(optimizer.pipeline.build()), work, rank)
        muon = _scaled(muon, scale) if scale > 1 else muon
    return Plans(
        config=config,
        global_batch_size=largest_batch(config.train),
        outline=outline,
        mesh=mesh,
        shards_over_replicas=over_replicas,
        coordinate=coordinate,
        compute_dtype=policy.param_dtype or torch.float32,
        muon_dtype=orthogonalizer.wire_dtype,
        root=unit(outline.root),
        blocks=tuple(map(unit, outline.blocks)),
        muon=muon,
    )


def _sample(outline: Outline, mesh: dict[str, int]) -> tuple[Sequence[Weight], float]:
    """Take the experts of a few layers to stand for all that Muon steps, with the factor to scale them by.

    Planning Muon takes time for each matrix, and a large mixture of experts has tens of thousands.
    """
    stepped = {w: (w.view, count) for w, count in outline.weight_counts.items() if w.view}
    stacks = {w: each for w, each in stepped.items() if w.is_expert}
    own = {w: w.layout(mesh).largest_local_shape[0] for w in stacks}
    planned = sum(count * own[w] * max(1, len(view.split)) for w, (view, count) in stacks.items())
    # So many ranks share the work on one rank's experts.
    ranks = max((prod(mesh.values()) * own[w] // w.shape[0] for w in stacks), default=1)
    if planned <= (wanted := max(_FEWEST_SAMPLED, _SAMPLED_FOR_EACH_RANK * ranks)):
        return outline.weights, 1.0
    sample = [w for w, (_, count) in stacks.items() for _ in range(ceil(count * wanted / planned))]
    whole = sum(count * prod(w.shape) for w, (_, count) in stepped.items())
    return sample, whole / sum(prod(w.shape) for w in sample)


def _scaled(sample: PlanSummary, scale: float) -> PlanSummary:
    """Scale Muon's plan for a few layers up by `scale`.

    Scratch memory is bounded, and ranks differ by about one matrix of work, so neither of those grows.
    """
    more = round((scale - 1) * sum(sample.flops_by_rank) / (len(sample.flops_by_rank) - sample.idle_ranks))
    traffic = {
        axis: AxisTraffic(round(sent.collectives * scale), round(sent.bytes_sent * scale))
        for axis, sent in sample.traffic.items()
    }
    flops = tuple(each and each + more for each in sample.flops_by_rank)
    return replace(sample, flops_by_rank=flops, buckets=round(sample.buckets * scale), traffic=traffic)


def _unit(specs: tuple[ParamSpec, ...], trainable: int, platform: Platform, bucket_bytes: int | None) -> Unit:
    capabilities = platform.capabilities
    summary = summarize_unit(specs, trainable, capabilities, bucket_bytes)
    gathers, scatters = [1] * len(summary.all_gathers), [1] * len(summary.reduce_scatters)
    fills, sums = [1] * len(summary.replica_all_gathers), [1] * len(summary.replica_reduce_scatters)
    if not platform.collectives.coalesces:
        grads = plan_grads(specs, trainable, bucket_bytes, capabilities)
        fills = [sum(spec.replica_pack.packed_shape[1] > 0 for spec in specs if spec.replica_pack)] * len(
            fills
        )
        cut = [plan.over_replicas for plan in grads if plan.over_replicas and plan.over_replicas.numel]
        sums = [sum(scatter.row > 0 for scatter in plan.buckets[0].scatters) for plan in cut]
        sharded = [plan for plan in plan_gathers(specs, capabilities) if plan.world_size > 1]
        buffers = sum(1 if p.packed_row else sum(specs[at].row > 0 for at in p.members) for p in sharded)
        gathers = [buffers] * len(gathers)
        scatters = [
            sum(scatter.row > 0 for scatter in bucket.scatters)
            for plan in grads
            for bucket in plan.buckets
            if plan.world_size > 1 and bucket.end > bucket.start
        ]
    return Unit(
        **vars(summary),
        gather_launches=tuple(gathers),
        scatter_launches=tuple(scatters),
        replica_gather_launches=tuple(fills),
        replica_scatter_launches=tuple(sums),
    )
