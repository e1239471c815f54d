"""Everything that `plan` says. Its JSON is these dataclasses, field by field."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.optim.redistribute import PlanSummary
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.forecast.devices import Device, platform_to_plan_for
from hyper_parallel.train.forecast.memory import Memory, forecast_memory
from hyper_parallel.train.forecast.outline import outline_model
from hyper_parallel.train.forecast.plans import make_plans
from hyper_parallel.train.forecast.ranking import (
    Advice,
    Candidate,
    advise,
    rank_meshes,
    with_enough_sequences,
)
from hyper_parallel.train.forecast.timing import assumptions
from hyper_parallel.train.forecast.traffic import (
    Meetings,
    Traffic,
    by_axis_and_purpose,
    forecast_flows,
    forecast_meetings,
)
from hyper_parallel.train.settings.section import Conflict

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Owner:
    rank: int
    flops: int


@dataclass(frozen=True)
class MuonWork:
    owners: tuple[Owner, ...]
    imbalance: float
    idle_ranks: int
    buckets: int
    serial: bool
    serial_for_budget: bool
    memory_budget_bytes: int


@dataclass(frozen=True)
class Ranking:
    device: Device
    usable_bytes: int
    meshes: tuple[Candidate, ...]
    advice: Advice | None
    """None if some mesh fits."""
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    format_version: int
    model: str
    parameter_count: int
    platform: str
    compute_dtype: str
    world_size: int
    mesh: dict[str, int]
    shard_over_replicas: bool
    seq_len: int
    global_batch_size: int
    micro_batch_size: int
    micro_batches: int
    memory_bytes: Memory
    traffic: tuple[Traffic, ...]
    host_meetings: Meetings
    muon: MuonWork | None
    ranking: Ranking | None
    warnings: tuple[str, ...]


def make_report(given: Config, world_size: int, device: Device | None = None, rank: int = 0) -> Report:
    """One step of `rank`, on the config's own mesh. With a `device`, the other meshes too."""
    try:
        config = with_enough_sequences(given, world_size)
    except Conflict as conflict:
        raise ConfigError(f"{conflict.key}: {conflict}") from None
    name, platform = platform_to_plan_for(device.platform if device and device.platform else config.platform)
    outline = outline_model(config)
    plans, ranking, warnings = make_plans(config, outline, platform, rank), None, []
    if device:
        meshes = rank_meshes(config, outline, platform, device)
        advice = None if meshes[0].fits else advise(config, outline, platform, device, meshes[0])
        ranking = Ranking(device, device.usable_bytes, tuple(meshes), advice, assumptions(device))
    if (batch := max(config.train.batch_sizes)) != max(given.train.batch_sizes):
        warnings.append(
            f"A global batch of {given.train.global_batch_size} is too small for {world_size} ranks, and "
            f"train would refuse it. This plan is for train.global_batch_size={batch}."
        )
    warnings += outline.notes
    return Report(
        format_version=FORMAT_VERSION,
        model=outline.name,
        parameter_count=sum(prod(weight.shape) for weight in outline.weights),
        platform=name,
        compute_dtype=dtype_name(plans.compute_dtype),
        world_size=world_size,
        mesh=plans.mesh | {axis: n for axis, n in config.parallel if axis in ("expert", "context") and n > 1},
        shard_over_replicas=plans.shards_over_replicas,
        seq_len=config.data.seq_len,
        global_batch_size=batch,
        micro_batch_size=config.train.micro_batch_size or 1,
        micro_batches=plans.micro_batches,
        memory_bytes=forecast_memory(plans),
        traffic=by_axis_and_purpose(forecast_flows(plans), plans.mesh),
        host_meetings=forecast_meetings(plans),
        muon=_muon_work([part.muon for part in plans.parts if part.muon]),
        ranking=ranking,
        warnings=tuple(warnings),
    )


def _muon_work(plans: list[PlanSummary]) -> MuonWork | None:
    """Of the model's meshes together."""
    if not plans:
        return None
    by_rank = [sum(each) for each in zip(*(plan.flops_by_rank for plan in plans), strict=True)]
    return MuonWork(
        owners=tuple(Owner(rank, flops) for rank, flops in enumerate(by_rank) if flops),
        imbalance=max(by_rank) * len(by_rank) / sum(by_rank),
        idle_ranks=by_rank.count(0),
        buckets=sum(plan.buckets for plan in plans),
        serial=all(plan.serial for plan in plans),
        serial_for_budget=any(plan.serial_for_budget for plan in plans),
        memory_budget_bytes=max(plan.budget_bytes for plan in plans),
    )
