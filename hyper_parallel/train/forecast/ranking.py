"""Which meshes fit a device, and what to change if none does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import Any

from hyper_parallel.layout import divisors
from hyper_parallel.platform import Platform
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.forecast.devices import Device
from hyper_parallel.train.forecast.memory import forecast_memory
from hyper_parallel.train.forecast.outline import Outline
from hyper_parallel.train.forecast.plans import make_plans
from hyper_parallel.train.forecast.timing import StepTime, estimate_time
from hyper_parallel.train.forecast.traffic import forecast_flows

_BUCKET_BYTES = 256 * 2**20
_MOST_DOUBLINGS = 6
_MOST_SHARDS = 4096


@dataclass(frozen=True)
class Candidate:
    replicate: int
    shard: int
    fits: bool
    peak_bytes_estimate: int
    step_seconds_estimate: StepTime
    expert: int = 1
    context: int = 1


@dataclass(frozen=True)
class Change:
    override: str
    peak_bytes_estimate: int
    """With this change and all before it."""


@dataclass(frozen=True)
class Advice:
    short_by_bytes: int
    """On the mesh that needs least."""
    changes: tuple[Change, ...]
    changes_suffice: bool
    world_size_that_fits: int | None
    """With none of the changes, and all data ranks sharding."""


def rank_meshes(config: Config, outline: Outline, platform: Platform, device: Device) -> list[Candidate]:
    """Every (replicate, shard, expert) of the job: those that fit by time, then the rest by memory.

    Splitting sequences only ever costs time, so more than the config's `context` is tried if none fits.
    """
    data_ranks = _data_ranks(config)
    candidates: list[Candidate] = []
    experts = gcd(*(layer.experts for layer in outline.expert_layers)) if config.parallel.tensor == 1 else 0
    for context in (size for size in outline.context_sizes if size >= config.parallel.context):
        if any(candidate.fits for candidate in candidates):
            break
        for shard in (size for size in divisors(data_ranks) if size % context == 0):
            for expert in divisors(gcd(shard, experts or 1)):
                plans = make_plans(
                    _on_mesh(config, data_ranks // shard, shard, expert, context), outline, platform
                )
                peak = forecast_memory(plans).peak_estimate
                time, fits = estimate_time(plans, forecast_flows(plans), device), peak <= device.usable_bytes
                candidates.append(Candidate(data_ranks // shard, shard, fits, peak, time, expert, context))
    return sorted(
        candidates, key=lambda c: (0, c.step_seconds_estimate.total) if c.fits else (1, c.peak_bytes_estimate)
    )


def advise(config: Config, outline: Outline, platform: Platform, device: Device, least: Candidate) -> Advice:
    """Make the changes that save memory, mildest first, until the `least` demanding mesh fits."""

    def peak_of(tried: Config) -> int:
        return forecast_memory(make_plans(tried, outline, platform)).peak_estimate

    changed, peak, changes = (
        _on_mesh(config, least.replicate, least.shard, least.expert, least.context),
        least.peak_bytes_estimate,
        [],
    )
    for key, value in _savings(outline):
        tried = _with(changed, key, value)
        # A change that saves under 1% of the device is not worth its cost, unless that is all it takes.
        if (lower := peak_of(tried)) <= max(device.usable_bytes, peak - device.usable_bytes // 100 - 1):
            changed, peak = tried, lower
            changes.append(Change(f"{key}={str(value).lower()}", peak))
        if peak <= device.usable_bytes:
            break
    larger = (_data_ranks(config) << doublings for doublings in range(1, _MOST_DOUBLINGS + 1))
    enough = next(
        (
            n
            for n in larger
            if n <= _MOST_SHARDS
            and peak_of(_on_mesh(config, 1, n, least.expert, least.context)) <= device.usable_bytes
        ),
        None,
    )
    return Advice(
        short_by_bytes=least.peak_bytes_estimate - device.usable_bytes,
        changes=tuple(changes),
        changes_suffice=peak <= device.usable_bytes,
        world_size_that_fits=enough and enough * config.parallel.tensor,
    )


def with_enough_sequences(config: Config, world_size: int) -> Config:
    """`config` fitted to the job. A batch too small to give each rank a micro-batch grows until it does."""
    least = (
        world_size // config.parallel.tensor // config.parallel.context * (config.train.micro_batch_size or 1)
    )
    if min(config.train.batch_sizes) < least:
        config = _with(config, "train.global_batch_size", least)
    return config.fitted_to(world_size)


def _savings(outline: Outline) -> Iterator[tuple[str, Any]]:
    yield "parallel.reshard_after_forward", True
    yield "train.micro_batch_size", 1
    if outline.blocks:
        yield "parallel.activation_checkpointing", True
    yield "parallel.bucket_bytes", _BUCKET_BYTES
    yield "precision.param", "bf16"
    yield "parallel.offload", True


def _data_ranks(config: Config) -> int:
    return (config.parallel.replicate or 1) * (config.parallel.shard or 1)


def _on_mesh(config: Config, replicate: int, shard: int, expert: int, context: int) -> Config:
    sizes = {"replicate": replicate, "shard": shard, "expert": expert, "context": context}
    return config.model_copy(update={"parallel": config.parallel.model_copy(update=sizes)})


def _with(config: Config, key: str, value: Any) -> Config:
    section, name = key.split(".")
    return config.model_copy(update={section: dict(config)[section].model_copy(update={name: value})})
