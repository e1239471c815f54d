"""The plans of HSDP and Muon for one model on one mesh."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from math import prod

import torch
from torch.distributed.tensor import Shard

from hyper_parallel.hsdp.comm.plan import ParamSpec, UnitSummary, plan_gathers, plan_grads, summarize_unit
from hyper_parallel.hsdp.pack_plan import build_rs_plan
from hyper_parallel.layout.blocks import Shape, contiguous_strides
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.rule import RuleWork
from hyper_parallel.optim.redistribute import PlanSummary, summarize_plan
from hyper_parallel.platform import Platform
from hyper_parallel.train.config.replicas import shards_over_replicas
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.forecast.outline import Outline, Weight


@dataclass(frozen=True)
class Unit(UnitSummary):
    """A unit's summary, with the launches that each of its collectives takes on the platform."""

    gather_launches: tuple[int, ...]
    scatter_launches: tuple[int, ...]
    replica_gather_launches: tuple[int, ...]
    replica_scatter_launches: tuple[int, ...]


@dataclass(frozen=True)
class Plans:
    """As the rank at `coordinate` makes them."""

    config: Config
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
    """Under expert parallelism: those of the experts, on their own mesh. All else here is without them."""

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
        return max(train.batch_sizes) // (data_ranks * (train.micro_batch_size or 1))

    def local_numel(self, weight: Weight) -> int:
        return prod(weight.layout(self.mesh).local_shape(self.coordinate))


def make_plans(config: Config, outline: Outline, platform: Platform, rank: int = 0) -> Plans:
    """`config` is fitted to the job. Rank 0 has the largest shards, and Muon's largest matrix."""
    parallel = config.parallel
    mesh = {"replicate": parallel.replicate or 1, "shard": parallel.shard or 1, "tensor": parallel.tensor}
    if parallel.expert == 1:
        return _plans_on(mesh, config, outline, platform, rank)
    dense, experts = outline.divide_experts()
    divided = mesh | {"shard": mesh["shard"] // parallel.expert, "tensor": parallel.expert}
    of_experts = _plans_on(divided, config, experts, platform, rank)
    return replace(_plans_on(mesh, config, dense, platform, rank), experts=of_experts)


def _plans_on(mesh: dict[str, int], config: Config, outline: Outline, platform: Platform, rank: int) -> Plans:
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
    if matrices := [(w.shape, w.placed_on(mesh), w.view) for w in outline.weights if w.view]:
        work = RuleWork(optimizer.rule, optimizer.iteration, orthogonalizer)
        muon = summarize_plan(matrices, mesh, orthogonalizer.settings(optimizer.pipeline.build()), work, rank)
    return Plans(
        config=config,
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
