"""A `Report` holds everything that `plan` says. `plan --json` prints these dataclasses field by field."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.optim.redistribute import PlanSummary
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.forecast.batches import (
    Stage,
    as_overrides,
    keeping_the_batch,
    raising_the_batch,
    stages_of,
    with_mesh,
    with_settings,
)
from hyper_parallel.train.forecast.devices import Device, platform_to_plan_for
from hyper_parallel.train.forecast.memory import Memory, forecast_memory
from hyper_parallel.train.forecast.outline import Outline, outline_model
from hyper_parallel.train.forecast.plans import Planner
from hyper_parallel.train.forecast.ranking import Ranking, rank_meshes
from hyper_parallel.train.forecast.storage import (
    Checkpoint,
    HostMemory,
    forecast_checkpoint,
    forecast_host_memory,
)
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
class Run:
    """The length of the whole run.

    `steps` and `tokens` are None if `train.epochs` leaves them to the data.
    """

    steps: int | None
    tokens: int | None
    stages: tuple[Stage, ...]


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
    activation_checkpointing: bool | Literal["selective"]
    run: Run
    checkpoint: Checkpoint
    host_memory_bytes: HostMemory


def make_report(given: Config, world_size: int, device: Device | None = None, rank: int = 0) -> Report:
    """Forecast the run, and one step on `rank` at the largest global batch.

    With a `device`, also rank the meshes by their speed on it.
    """
    try:
        given = with_mesh(given, world_size)
        name, platform = platform_to_plan_for(
            device.platform if device and device.platform else given.platform
        )
        outline = outline_model(given, platform)
        changes, warnings = _nearest_accepted(given, outline, world_size, may_change_mesh=device is not None)
        config = with_settings(given, changes).fitted_to(world_size)
    except Conflict as conflict:
        raise ConfigError(f"{conflict.key}: {conflict}") from None
    plans = Planner(outline, platform, rank).plans(config)
    memory, checkpoint = forecast_memory(plans), forecast_checkpoint(plans)
    ranking = rank_meshes(given, config, outline, platform, device) if device else None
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
        global_batch_size=plans.global_batch_size,
        micro_batch_size=config.train.micro_batch_size or 1,
        micro_batches=plans.micro_batches,
        memory_bytes=memory,
        traffic=by_axis_and_purpose(forecast_flows(plans), plans.mesh),
        host_meetings=forecast_meetings(plans),
        muon=_muon_work([part.muon for part in plans.parts if part.muon]),
        ranking=ranking,
        warnings=(*warnings, *outline.notes),
        activation_checkpointing=config.parallel.activation_checkpointing,
        run=_run(config),
        checkpoint=checkpoint,
        host_memory_bytes=forecast_host_memory(
            plans, memory, checkpoint, (device or Device).devices_per_node
        ),
    )


def _nearest_accepted(
    given: Config, outline: Outline, world_size: int, may_change_mesh: bool
) -> tuple[dict[str, Any], list[str]]:
    """Find the settings to change if `train` would refuse the global batch, and a warning that says so."""
    keeping, raising = keeping_the_batch(given, outline.context_sizes), raising_the_batch(given)
    refusal = f"train would refuse this global batch on {world_size} ranks"
    to_keep, to_raise = (shlex.join(as_overrides(settings or {})) for settings in (keeping, raising))
    if keeping and may_change_mesh:
        return keeping, [f"As the config stands, {refusal}. This plan keeps the batch, and is for {to_keep}."]
    if raising:
        other = f"To keep the batch, add {to_keep}." if keeping else "No other mesh would accept it."
        return raising, [f"{refusal}, since it is too small. This plan is for {to_raise}. {other}"]
    return {}, []


def _run(config: Config) -> Run:
    stages = stages_of(config.train)
    sequences = sum(stage.global_batch_size * (stage.steps or 0) for stage in stages)
    return Run(config.train.steps, sequences * config.data.seq_len or None, tuple(stages))


def _muon_work(plans: list[PlanSummary]) -> MuonWork | None:
    """Sum Muon's work over the model's meshes: that of the experts, and that of the rest."""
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
