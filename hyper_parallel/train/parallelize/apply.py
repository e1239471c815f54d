"""Apply tensor or expert parallelism, activation checkpointing, compilation and then HSDP to a model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from hyper_parallel import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.parallel import parallelize_experts
from hyper_parallel.parallel.expert import check_experts, group_experts
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.parallelize.compiler import Compiler
from hyper_parallel.train.parallelize.config import ParallelConfig
from hyper_parallel.train.parallelize.recompute import selective_checkpoint
from hyper_parallel.train.parallelize.tensor import plan_tensor_parallel
from hyper_parallel.train.ranks.job import Job


def blocks_for(source: ModelSource, model: nn.Module, config: ParallelConfig) -> list[nn.Module]:
    """Find the blocks that are sharded, recomputed and compiled one by one. The root unit holds the rest."""
    blocks = find_blocks(model, source.config.blocks)
    if missing := set(source.config.blocks) - {type(block).__name__ for block in blocks}:
        classes = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        raise ConfigError(
            f"model.blocks: found no block of class {min(missing)}. The classes are: {classes}."
        )
    blocks = [block for block in blocks if any(True for _ in block.parameters())]
    if not blocks and (config.activation_checkpointing or config.compile):
        raise ConfigError(f"Found no blocks to recompute or compile in {source.name}. Set model.blocks.")
    return blocks


def check_axes(source: ModelSource, model: nn.Module, config: ParallelConfig) -> None:
    """Raise `ConfigError` unless the model allows this `parallel.expert` and `parallel.context`."""
    try:
        if config.expert > 1:
            check_experts(model, config.expert)
    except ValueError as error:
        raise ConfigError(f"parallel.expert: {error}") from error
    try:
        if config.context > 1:
            source.check_context(model, config.context)
    except ValueError as error:
        raise ConfigError(f"parallel.context: {error}") from error


def expert_shard_dim(experts: int, ranks: int) -> int:
    """Choose the dim along which HSDP shards an expert stack: 0 if all `ranks` get whole experts, else 1."""
    return 0 if experts % ranks == 0 else 1


def parallelize(
    source: ModelSource,
    model: nn.Module,
    job: Job,
    config: ParallelConfig,
    policy: MixedPrecisionPolicy,
    compiler: Compiler | None = None,
) -> None:
    """Shard `model`, which is on the meta device, over the job's meshes."""
    check_axes(source, model, config)
    blocks, mesh = blocks_for(source, model, config), job.mesh
    for name, style in plan_tensor_parallel(source, model, config.tensor).items():
        parallelize_module(model.get_submodule(name), mesh["tensor"], style)
    options: dict[str, Any] = {"mesh": mesh["replicate", "shard"], "mp_policy": policy}
    options["shard_over_replicas"] = bool(config.shard_over_replicas)
    if config.offload:
        options["offload_policy"] = CPUOffloadPolicy()
    if config.bucket_bytes is not None:
        options["bucket_bytes"] = config.bucket_bytes
    if (divided := job.expert_mesh) is not None:
        for experts in parallelize_experts(model, divided["expert"]):
            dim = expert_shard_dim(experts.num_experts, mesh["shard"].size())  # type: ignore[arg-type]
            place: dict[str, Any] = {
                "mesh": divided["replicate", "expert_shard"],
                "shard_placement_fn": lambda _, dim=dim: Shard(dim),
            }
            fully_shard(experts, reshard_after_forward=config.reshard_after_forward, **options | place)
    else:
        group_experts(model)
    for block in blocks:
        if config.activation_checkpointing or compiler:
            # Wrapping `forward` keeps the parameters' names, and leaves the sharding hooks outside.
            block.forward = _wrapped(block.forward, config, compiler)
        fully_shard(block, reshard_after_forward=config.reshard_after_forward, **options)
    fully_shard(model, **options)


def _wrapped(
    forward: Callable[..., Any], config: ParallelConfig, compiler: Compiler | None
) -> Callable[..., Any]:
    if config.activation_checkpointing == "selective":
        if compiler:
            return compiler.compile(forward, "blocks", selective=True)
        return partial(selective_checkpoint, forward)
    if compiler:
        forward = compiler.compile(forward, "blocks")
    # `checkpoint` wraps the compiled function, since the compiler cannot trace a checkpoint of a
    # function that has side effects.
    return partial(checkpoint, forward, use_reentrant=False) if config.activation_checkpointing else forward
