"""The config's schema. Each component defines its own section, and this file those of the training loop."""

from __future__ import annotations

import math
from typing import Annotated, Any

from pydantic import field_validator, model_validator

from hyper_parallel.distributed.mesh import fill_mesh_sizes
from hyper_parallel.layout import divisors
from hyper_parallel.train.checkpoint.store import CheckpointConfig
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.optimizer.build import OptimizerConfig
from hyper_parallel.train.optimizer.schedule import ScheduleConfig
from hyper_parallel.train.parallelize.balancing import MoeConfig
from hyper_parallel.train.parallelize.config import ParallelConfig, PrecisionConfig
from hyper_parallel.train.settings.by_step import by_step, phases
from hyper_parallel.train.settings.section import (
    Conflict,
    Count,
    FilePath,
    NonNegative,
    Positive,
    Section,
    Size,
)
from hyper_parallel.train.watch.monitor import LogConfig
from hyper_parallel.train.watch.sample import SampleConfig

FORMAT_VERSION = 1


class TrainConfig(Section):
    steps: Size | None = 100
    """Optimizer steps. Raise it to continue a finished run."""
    epochs: Positive | None = None
    """Passes over the data, in place of `steps`. The last batch may be short."""
    stop_at: Size | None = None
    """Save and stop after this step. The schedule stays that of the whole run."""
    global_batch_size: Annotated[int | dict[int, int], by_step(Size, Size)] = 16
    """Sequences in a step, over all ranks. `{0: 256, 2000: 1024}` changes that once 2,000 steps are done."""
    micro_batch_size: Size | None = None
    """Sequences in one forward pass on one rank. By default the most that divide its share of every batch."""
    max_grad_norm: NonNegative | None = 1.0
    """Clip the whole gradient to this norm. 0 or null turns that off."""

    @model_validator(mode="before")
    @classmethod
    def _epochs_in_place_of_steps(cls, given: Any) -> Any:
        return {"steps": None} | given if isinstance(given, dict) and given.get("epochs") else given

    @model_validator(mode="after")
    def _one_length(self) -> TrainConfig:
        if self.steps and self.epochs:
            raise Conflict("epochs", "give train.steps or train.epochs, not both. Set the other to null.")
        if not self.steps and not self.epochs:
            raise Conflict(
                "steps",
                "train.steps must be a whole number without train.epochs, but is empty. Set train.steps or "
                "train.epochs.",
            )
        if self.steps and self.stop_at and self.stop_at > self.steps:
            raise Conflict(
                "stop_at",
                f"train.stop_at={self.stop_at} is after the last step, {self.steps}. "
                "Unset it, or raise train.steps.",
            )
        return self

    @property
    def batch_sizes(self) -> list[int]:
        """The global batch of each phase of the run."""
        return list(phases(self.global_batch_size).values())

    def fitted_to(self, data_ranks: int) -> TrainConfig:
        micro, sizes = self.micro_batch_size, self.batch_sizes
        unit, common = data_ranks * (micro or 1), math.gcd(*sizes)
        if common % unit == 0:
            return self.model_copy(update={"micro_batch_size": micro or common // data_ranks})
        batch = next(size for size in sizes if size % unit)
        below = batch // unit * unit
        fix = f"train.global_batch_size={' or '.join(str(size) for size in (below, below + unit) if size)}"
        fix += " in its place" * (len(sizes) > 1)
        if micro and common % data_ranks == 0:
            fits = [size for size in range(1, min(2 * micro, 4096)) if common // data_ranks % size == 0]
            fix += f", or train.micro_batch_size={' or '.join(map(str, fits[-3:]))}"
        raise Conflict(
            "train.global_batch_size",
            f"a global batch of {batch} does not divide among {data_ranks} data rank(s)"
            + (f" in micro-batches of {micro}" if micro else "")
            + f". These would work: {fix}.",
        )


class ValidationConfig(Section):
    every: Count = 100
    """Steps between measurements of the validation loss. The last step has one too; 0 gives none at all."""
    sequences: Size = 256
    """The most held-out sequences to measure on, of each source."""


class Config(Section):
    version: Size = FORMAT_VERSION
    """The version of this schema."""
    platform: str = "auto"
    """`cuda`, `ascend`, `cpu`, `sim` or a plug-in. `auto` is the accelerator that is there, else the CPU."""
    seed: Count = 0
    """Decides the initial weights, the order of the data, and dropout."""
    output_dir: FilePath | None = None
    """The run's folder. By default `runs/NAME-HASH`, from the config's name and what it trains."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    parallel: ParallelConfig = ParallelConfig()
    precision: PrecisionConfig = PrecisionConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    moe: MoeConfig = MoeConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    train: TrainConfig = TrainConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    sample: SampleConfig = SampleConfig()

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"must be {FORMAT_VERSION} at most for this release of hyper-parallel")
        return version

    @model_validator(mode="after")
    def _check(self) -> Config:
        if self.model.lora and self.parallel.tensor > 1:
            raise Conflict("model.lora", "model.lora is not offered with parallel.tensor. Set that to 1.")
        context, seq_len = self.parallel.context, self.data.seq_len
        if seq_len % context:
            fits = " or ".join(str(n * context) for n in (seq_len // context, seq_len // context + 1) if n)
            raise Conflict(
                "parallel.context",
                f"{context} ranks do not divide a sequence. parallel.context splits each one of {seq_len} "
                f"tokens into equal parts. Set data.seq_len={fits}.",
            )
        if self.optimizer.qk_clip and context > 1:
            raise Conflict("parallel.context", "optimizer.qk_clip is not offered with parallel.context.")
        if self.optimizer.qk_clip and self.model.lora:
            raise Conflict(
                "model.lora", "optimizer.qk_clip scales weights that model.lora freezes. Remove one."
            )
        return self

    def fitted_to(self, world_size: int) -> Config:
        """Return this config with the mesh sizes and the micro-batch filled in for `world_size` ranks."""
        given = self.parallel
        try:
            replicate, shard, _ = fill_mesh_sizes(
                world_size, given.replicate, given.shard, given.tensor if given.tensor > 1 else None
            )
        except ValueError as error:
            raise Conflict(f"parallel.{'shard' if given.shard else 'replicate'}", str(error)) from error
        for axis, size in (("expert", given.expert), ("context", given.context)):
            if shard % size:
                fits = ", ".join(map(str, divisors(shard)))
                raise Conflict(
                    f"parallel.{axis}",
                    f"parallel.{axis}={size} must divide the {shard} rank(s) that shard. "
                    f"These would: {fits}.",
                )
        parallel = given.model_copy(update={"replicate": replicate, "shard": shard})
        return self.model_copy(
            update={"parallel": parallel, "train": self.train.fitted_to(replicate * shard // given.context)}
        )
