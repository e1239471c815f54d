"""Laying a model out over the mesh: tensor or expert parallelism, recomputation, compilation, then HSDP."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from pydantic import model_validator
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from hyper_parallel import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from hyper_parallel.parallel import parallelize_experts
from hyper_parallel.parallel.expert import check_experts
from hyper_parallel.platform import Capabilities, Platform
from hyper_parallel.train.config_section import Conflict, Count, Positive, Section, Size
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.job import Job
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.tensor_parallel import plan_tensor_parallel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

_CONTAINERS = (nn.ModuleList, nn.Sequential)


class ParallelConfig(Section):
    replicate: Size | None = None
    """Copies of the sharded model. By default 1, or the ranks that are left if `shard` is given."""
    shard: Size | None = None
    """Ranks that share one copy of the weights and optimizer state. By default the ranks that are left."""
    tensor: Size = 1
    """Ranks that split each layer's matrix products, and see the same batch."""
    expert: Size = 1
    """Of the ranks that shard, how many divide each layer's experts, and send each other tokens."""
    context: Size = 1
    """Of the ranks that shard, how many hold a stretch each of the same sequences."""
    reshard_after_forward: bool = True
    """Free a block's gathered weights after its forward pass. If false, more memory and fewer gathers."""
    bucket_bytes: Count | None = None
    """The size of a gradient bucket. By default that of `fully_shard`; 0 reduces each gradient alone."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, in place of keeping its activations."""
    compile: bool = False
    """Run each block through `torch.compile`."""
    offload: bool = False
    """Keep sharded weights, gradients and optimizer state in host memory."""
    timeout: Positive = 600.0
    """Seconds that a rank waits for the others before it gives up."""

    @model_validator(mode="after")
    def _check(self) -> ParallelConfig:
        if self.tensor > 1 and self.expert * self.context > 1:
            raise Conflict(
                "tensor", "parallel.tensor is not offered with parallel.expert or parallel.context."
            )
        return self

    def check_fits(self, platform: Platform) -> None:
        if self.compile and not platform.capabilities.compile:
            raise ConfigError(
                f"parallel.compile needs a compiler, and the platform {platform.name} has none here. "
                "Set parallel.compile=false."
            )


class PrecisionConfig(Section):
    param: Literal["auto", "fp32", "bf16"] = "auto"
    """The dtype of forward and backward. `auto` is the device's faster one. Master weights are fp32."""
    reduce: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which gradients are summed over ranks."""

    def policy(self, capabilities: Capabilities) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(DTYPES.get(self.param, capabilities.matmul_dtype), DTYPES[self.reduce])


def find_blocks(model: nn.Module, class_names: Sequence[str] = ()) -> list[nn.Module]:
    """The modules that are sharded, recomputed and compiled one by one. The rest is the root's unit."""

    def search(module: nn.Module, listed: bool) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = listed and not isinstance(child, nn.ModuleList) and any(True for _ in child.children())
            if type(child).__name__ in class_names if class_names else is_layer:
                yield child
            else:
                yield from search(child, isinstance(child, _CONTAINERS))

    found = dict.fromkeys(search(model, isinstance(model, _CONTAINERS)))
    if missing := set(class_names) - {type(block).__name__ for block in found}:
        classes = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        raise ConfigError(
            f"model.blocks: found no block of class {min(missing)}. The classes are: {classes}."
        )
    return [block for block in found if any(True for _ in block.parameters())]


def blocks_for(source: ModelSource, model: nn.Module, config: ParallelConfig) -> list[nn.Module]:
    blocks = find_blocks(model, source.config.blocks)
    if not blocks and (config.activation_checkpointing or config.compile):
        raise ConfigError(f"Found no blocks to recompute or compile in {source.name}. Set model.blocks.")
    return blocks


def check_axes(source: ModelSource, model: nn.Module, config: ParallelConfig) -> None:
    """Whether the model's experts and sequences can be split as asked. It needs no process group."""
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


def expert_shard_dim(experts: int, config: ParallelConfig) -> int:
    """By whole experts, if they divide among all the ranks that shard."""
    return 0 if experts % (config.shard or 1) == 0 else 1


def parallelize(
    source: ModelSource,
    model: nn.Module,
    job: Job,
    config: ParallelConfig,
    policy: MixedPrecisionPolicy,
) -> None:
    """Shard `model`, which is on the meta device, over the job's meshes."""
    check_axes(source, model, config)
    blocks, mesh = blocks_for(source, model, config), job.mesh
    for name, style in plan_tensor_parallel(source, model, config.tensor).items():
        parallelize_module(model.get_submodule(name), mesh["tensor"], style)
    options: dict[str, Any] = {"mesh": mesh["replicate", "shard"], "mp_policy": policy}
    if config.offload:
        options["offload_policy"] = CPUOffloadPolicy()
    if config.bucket_bytes is not None:
        options["bucket_bytes"] = config.bucket_bytes
    if (divided := job.expert_mesh) is not None:
        for experts in parallelize_experts(model, divided["expert"]):
            dim = expert_shard_dim(experts.num_experts, config)  # type: ignore[arg-type]
            place: dict[str, Any] = {
                "mesh": divided["replicate", "expert_shard"],
                "shard_placement_fn": lambda _, dim=dim: Shard(dim),
            }
            fully_shard(experts, reshard_after_forward=config.reshard_after_forward, **options | place)
    for block in blocks:
        # Wrapping `forward` keeps the parameters' names, and leaves the sharding hooks outside.
        if config.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if config.compile:
            block.forward = torch.compile(block.forward)
        fully_shard(block, reshard_after_forward=config.reshard_after_forward, **options)
    fully_shard(model, **options)
