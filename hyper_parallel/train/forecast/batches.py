"""Fit a config's global batch to a job as `train` would, or find the nearest config that it accepts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import gcd, lcm
from typing import Any

from hyper_parallel.train.config.schema import Config, TrainConfig
from hyper_parallel.train.settings.by_step import phases


@dataclass(frozen=True)
class Stage:
    """The steps of a run that have the same global batch size."""

    global_batch_size: int
    steps: int | None
    """None if `train.epochs` leaves the run's length to its data."""


def stages_of(train: TrainConfig) -> list[Stage]:
    """List the stages that the run reaches."""
    sizes = {
        first: size
        for first, size in phases(train.global_batch_size).items()
        if not train.steps or first < train.steps
    }
    if not train.steps:
        return [Stage(size, None) for size in sizes.values()]
    return [Stage(sizes[first], end - first) for first, end in pairwise([*sizes, train.steps])]


def largest_batch(train: TrainConfig) -> int:
    """Return the largest global batch that the run reaches. No step needs more memory than one of it."""
    return max(stage.global_batch_size for stage in stages_of(train))


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Copy `config` with other values for some `section.name` keys. It validates nothing."""
    for key, value in settings.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: dict(config)[section].model_copy(update={name: value})})
    return config


def as_overrides(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Write settings as words for a command line."""
    return tuple(f"{key}={str(value).lower()}" for key, value in settings.items())


def with_mesh(config: Config, world_size: int) -> Config:
    """Fill in `parallel.replicate` and `parallel.shard`, whether or not the batch suits them."""
    batch = world_size * (config.train.micro_batch_size or 1)
    fitted = with_settings(config, {"train.global_batch_size": batch}).fitted_to(world_size)
    return config.model_copy(update={"parallel": fitted.parallel})


def hsdp_ranks(config: Config) -> int:
    return (config.parallel.replicate or 1) * (config.parallel.shard or 1)


def batch_splits(config: Config, context_sizes: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Yield each `parallel.context`, from the config's up, at which all its batches divide among the ranks.

    With each comes a micro-batch: the largest that divides a rank's share, and is no larger than the
    config's or the one before. Without that limit, a larger context would save no memory.
    """
    ranks, batch, most = (
        hsdp_ranks(config),
        gcd(*config.train.batch_sizes),
        config.train.micro_batch_size,
    )
    for context in context_sizes:
        if context >= config.parallel.context and ranks % context == 0 == batch % (ranks // context):
            share = batch // (ranks // context)
            most = next(size for size in range(min(most or share, share), 0, -1) if share % size == 0)
            yield context, most


def keeping_the_batch(config: Config, context_sizes: tuple[int, ...]) -> dict[str, int] | None:
    """Find the settings to change so that `train` accepts the global batch. None means that none will do."""
    context, micro_batch = next(batch_splits(config, context_sizes), (0, 0))
    if not context:
        return None
    parallel, shard = config.parallel, lcm(config.parallel.shard or 1, context)
    settings = {
        "parallel.replicate": (parallel.replicate, hsdp_ranks(config) // shard),
        "parallel.shard": (parallel.shard, shard),
        "parallel.context": (parallel.context, context),
        "train.micro_batch_size": (config.train.micro_batch_size or micro_batch, micro_batch),
    }
    return {key: new for key, (old, new) in settings.items() if new != old}


def raising_the_batch(config: Config) -> dict[str, Any]:
    """Return the setting that raises each batch too small to give every rank a micro-batch, if any is."""
    least = hsdp_ranks(config) // config.parallel.context * (config.train.micro_batch_size or 1)
    sizes = phases(config.train.global_batch_size)
    if min(sizes.values()) >= least:
        return {}
    raised = {first: max(size, least) for first, size in sizes.items()}
    return {"train.global_batch_size": raised if len(raised) > 1 else least}
