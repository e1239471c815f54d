"""Rank the meshes and kinds of recomputation on a device, and say what to change if none fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hyper_parallel.layout import divisors
from hyper_parallel.platform import Platform
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.forecast.batches import (
    as_overrides,
    batch_splits,
    hsdp_ranks,
    keeping_the_batch,
    stages_of,
    with_settings,
)
from hyper_parallel.train.forecast.devices import Device
from hyper_parallel.train.forecast.memory import forecast_memory
from hyper_parallel.train.forecast.outline import Outline
from hyper_parallel.train.forecast.plans import Planner
from hyper_parallel.train.forecast.timing import SELECTIVE_MARGIN, StepTime, assumptions, estimate_time
from hyper_parallel.train.forecast.traffic import forecast_flows

_BUCKET_BYTES = 256 * 2**20
_MOST_DOUBLINGS = 6
_MOST_SHARDS = 4096
_RECOMPUTATION = "parallel.activation_checkpointing"
_SECONDS_IN_A_DAY = 86_400


@dataclass(frozen=True)
class Candidate:
    """A mesh, a micro-batch size and a kind of recomputation that `train` accepts for the job."""

    replicate: int
    shard: int
    fits: bool
    peak_bytes_estimate: int
    step_seconds_estimate: StepTime
    """The time of a step with the run's largest global batch."""
    expert: int
    context: int
    micro_batch_size: int
    activation_checkpointing: bool | Literal["selective"]
    tokens_per_second_estimate: float
    """The mean of the whole run. Under `train.epochs`, the rate at the largest global batch."""
    days_estimate: float | None
    """None if `train.epochs` leaves the run's length to its data."""
    overrides: tuple[str, ...]
    """The words to add to `train`'s command line to get this candidate."""


@dataclass(frozen=True)
class Change:
    override: str
    peak_bytes_estimate: int
    """The peak with this change and all before it."""


@dataclass(frozen=True)
class Advice:
    short_by_bytes: int
    """The memory that a device lacks on the mesh that needs least."""
    changes: tuple[Change, ...]
    changes_suffice: bool
    world_size_that_fits: int | None
    """A number of ranks on which the job fits in one replica, with none of the changes."""


@dataclass(frozen=True)
class Ranking:
    device: Device
    usable_bytes: int
    meshes: tuple[Candidate, ...]
    """The meshes with the config's own recomputation, best first."""
    advice: Advice | None
    """None if one of `meshes` fits."""
    assumptions: tuple[str, ...]
    choices: tuple[Candidate, ...]
    """The meshes, each with the least recomputation that fits, or else with full. The best is first."""
    planned: Candidate
    """The mesh and recomputation that the rest of the report describes."""


def rank_meshes(
    given: Config, planned: Config, outline: Outline, platform: Platform, device: Device
) -> Ranking:
    """Rank the meshes that could train the config `given` on `device`.

    `planned` is the nearest config that `train` accepts. Its global batch is used, which is larger than that
    of `given` only if no mesh can train that.
    """
    batch = planned.train.global_batch_size
    needed = {"train.global_batch_size": batch} if batch != given.train.global_batch_size else {}
    search = _Search(with_settings(given, needed), outline, platform, device, needed)
    meshes = search.with_own_recomputation()
    own = planned.parallel
    mesh = _mesh(
        own.replicate or 1, own.shard or 1, own.expert, own.context, planned.train.micro_batch_size or 1
    )
    return Ranking(
        device=device,
        usable_bytes=device.usable_bytes,
        meshes=meshes,
        advice=None if meshes[0].fits else search.advise(meshes[0]),
        assumptions=assumptions(device),
        choices=search.with_least_recomputation(),
        planned=search.candidate(mesh),
    )


class _Search:
    def __init__(
        self, config: Config, outline: Outline, platform: Platform, device: Device, needed: Mapping[str, Any]
    ) -> None:
        self._config, self._outline, self._platform, self._device = config, outline, platform, device
        self._needed, self._planner = needed, Planner(outline, platform, samples_experts=True)
        self._splits = list(batch_splits(config, outline.context_sizes))
        self._peaks: dict[tuple[Any, ...], int] = {}
        self._candidates: dict[tuple[Any, ...], Candidate] = {}

    def with_own_recomputation(self) -> tuple[Candidate, ...]:
        """Rank the meshes under the config's own activation checkpointing.

        More context parallelism only costs time, so it is tried only while no mesh fits.
        """
        found: list[Candidate] = []
        for split in self._splits:
            if not any(candidate.fits for candidate in found):
                found += map(self.candidate, self._meshes(*split))
        return _best_first(found)

    def with_least_recomputation(self) -> tuple[Candidate, ...]:
        """Rank the meshes, each with the least activation checkpointing that makes it fit.

        Context parallelism may cost less than recomputing, so it is raised until a mesh fits without that.
        """
        kinds = (False, "selective", True) if self._outline.blocks else (False,)
        found: list[Candidate] = []
        for split in self._splits:
            if any(candidate.fits and not candidate.activation_checkpointing for candidate in found):
                break
            for mesh in self._meshes(*split):
                ways = [mesh | {_RECOMPUTATION: kind} for kind in kinds]
                fitting = (way for way in ways if self._peak(way) <= self._device.usable_bytes)
                found.append(self.candidate(next(fitting, ways[-1])))
        return _best_first(found)

    def candidate(self, settings: dict[str, Any]) -> Candidate:
        settings = settings | {_RECOMPUTATION: settings.get(_RECOMPUTATION, self._own_recomputation)}
        if (key := tuple(settings.values())) not in self._candidates:
            self._candidates[key] = self._estimate(settings)
        return self._candidates[key]

    def advise(self, least: Candidate) -> Advice:
        """List changes that save memory, mildest first, until `least`, the smallest candidate, fits."""
        mesh = _mesh(least.replicate, least.shard, least.expert, least.context, least.micro_batch_size)
        start, usable = with_settings(self._config, mesh), self._device.usable_bytes
        changed, peak, changes = start, least.peak_bytes_estimate, []
        for setting in _savings(self._outline):
            tried = with_settings(changed, setting)
            # A change that saves under 1% of the device is not worth its cost, unless that is all it takes.
            if (lower := self._peak_anew(tried)) <= max(usable, peak - usable // 100 - 1):
                changed, peak = tried, lower
                changes.append(Change(as_overrides(setting)[0], peak))
            if peak <= usable:
                break
        return Advice(
            short_by_bytes=least.peak_bytes_estimate - usable,
            changes=tuple(changes),
            changes_suffice=peak <= usable,
            world_size_that_fits=self._world_size_that_fits(start),
        )

    @property
    def _own_recomputation(self) -> bool | Literal["selective"]:
        return self._config.parallel.activation_checkpointing

    def _meshes(self, context: int, micro_batch: int) -> Iterator[dict[str, Any]]:
        ranks = hsdp_ranks(self._config)
        for shard in (size for size in divisors(ranks) if size % context == 0):
            for expert in (size for size in self._outline.expert_sizes if shard % size == 0):
                yield _mesh(ranks // shard, shard, expert, context, micro_batch)

    def _peak(self, settings: dict[str, Any]) -> int:
        if (key := tuple(settings.values())) not in self._peaks:
            plans = self._planner.plans(with_settings(self._config, settings))
            self._peaks[key] = forecast_memory(plans).peak_estimate
        return self._peaks[key]

    def _peak_anew(self, config: Config) -> int:
        """Estimate peak memory with a new `Planner`, since the shared one caches its plans by mesh."""
        plans = Planner(self._outline, self._platform, samples_experts=True).plans(config)
        return forecast_memory(plans).peak_estimate

    def _estimate(self, settings: dict[str, Any]) -> Candidate:
        config = with_settings(self._config, settings)
        parallel, stages, peak = config.parallel, stages_of(config.train), self._peak(settings)
        largest, times = self._planner.plans(config), {}
        for batch in {stage.global_batch_size for stage in stages}:
            plans = largest.with_batch(batch)
            times[batch] = estimate_time(plans, forecast_flows(plans), self._device)
        steps = [(stage.steps, stage.global_batch_size) for stage in stages if stage.steps]
        sequences = sum(count * batch for count, batch in steps or [(1, max(times))])
        seconds = sum(count * times[batch].total for count, batch in steps or [(1, max(times))])
        return Candidate(
            replicate=parallel.replicate or 1,
            shard=parallel.shard or 1,
            fits=peak <= self._device.usable_bytes,
            peak_bytes_estimate=peak,
            step_seconds_estimate=times[max(times)],
            expert=parallel.expert,
            context=parallel.context,
            micro_batch_size=config.train.micro_batch_size or 1,
            activation_checkpointing=parallel.activation_checkpointing,
            tokens_per_second_estimate=sequences * config.data.seq_len / seconds,
            days_estimate=seconds / _SECONDS_IN_A_DAY if steps else None,
            overrides=self._overrides(settings),
        )

    def _overrides(self, settings: dict[str, Any]) -> tuple[str, ...]:
        """Return a candidate's command-line overrides: its mesh, and what else differs from the config."""
        parallel, (first_context, first_micro_batch) = self._config.parallel, self._splits[0]
        is_default = settings["parallel.context"] == first_context
        implied = {
            "parallel.expert": parallel.expert if len(self._outline.expert_sizes) == 1 else None,
            "parallel.context": parallel.context,
            "train.micro_batch_size": self._config.train.micro_batch_size or first_micro_batch * is_default,
            _RECOMPUTATION: self._own_recomputation,
        }
        return as_overrides({k: v for k, v in {**settings, **self._needed}.items() if implied.get(k) != v})

    def _world_size_that_fits(self, config: Config) -> int | None:
        """Double the ranks until the job fits, for as long as its global batch gives each a micro-batch."""
        for ranks in (hsdp_ranks(config) << doublings for doublings in range(1, _MOST_DOUBLINGS + 1)):
            larger = with_settings(config, {"parallel.replicate": 1, "parallel.shard": ranks})
            changes = keeping_the_batch(larger, self._outline.context_sizes)
            # A micro-batch that the config leaves open shrinks with each rank's share.
            free = set() if self._config.train.micro_batch_size else {"train.micro_batch_size"}
            if ranks > _MOST_SHARDS or changes is None or changes.keys() - free:
                break
            if self._peak_anew(with_settings(larger, changes)) <= self._device.usable_bytes:
                return ranks * config.parallel.tensor
        return None


def _mesh(replicate: int, shard: int, expert: int, context: int, micro_batch: int) -> dict[str, Any]:
    return {
        "parallel.replicate": replicate,
        "parallel.shard": shard,
        "parallel.expert": expert,
        "parallel.context": context,
        "train.micro_batch_size": micro_batch,
    }


def _best_first(candidates: list[Candidate]) -> tuple[Candidate, ...]:
    """Sort those that fit by their time, and then the others by their memory."""

    def cost(candidate: Candidate) -> tuple[int, float]:
        margin = 1 + SELECTIVE_MARGIN * (candidate.activation_checkpointing == "selective")
        seconds = margin / candidate.tokens_per_second_estimate
        return (0, seconds) if candidate.fits else (1, candidate.peak_bytes_estimate)

    return tuple(sorted(candidates, key=cost))


def _savings(outline: Outline) -> Iterator[dict[str, Any]]:
    yield {"parallel.reshard_after_forward": True}
    yield {"train.micro_batch_size": 1}
    if outline.blocks:
        yield {_RECOMPUTATION: True}
    yield {"parallel.bucket_bytes": _BUCKET_BYTES}
    yield {"precision.param": "bf16"}
    yield {"parallel.offload": True}
