"""Calling `fully_shard` on the blocks and the root of a model that every rank has loaded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel._huggingface import listed_for_fp32
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.hsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.hsdp.policies import leave_uncast
from hyper_parallel.platform import Platform

# Autocast casts inputs where they are used. Others, such as labels and rotary tables, must stay in fp32.
_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def check_model(model: nn.Module) -> None:
    """Raise if the model could not be sharded, trained or saved."""
    name = type(model).__name__
    if getattr(model, "is_quantized", False):
        raise ValueError(f"This {name} is quantized, and cannot be sharded. Remove quantization_config.")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError(f"This {name} is spread over several devices. Load it with device_map=None.")
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise ValueError("peft's prompt learning cannot be saved from a sharded model. Use LoRA.")
    for key, param in model.named_parameters():
        if param.is_meta:
            raise ValueError(f"{key} is on the meta device. Give the trainer a model that has its weights.")
        if isinstance(param, DTensor) and not isinstance(model, FSDPModule):
            raise ValueError(
                f"{key} is a DTensor, but this {name} is not a unit of hyper_parallel. "
                "Give the trainer a plain model, or call our fully_shard on the whole model too."
            )
        if isinstance(model, FSDPModule) and not _is_data_parallel(model, key, param):
            raise ValueError(
                f"Trainer gives each rank batches of its own, but {key} is not sharded for that. "
                "Call fully_shard on a mesh of all ranks, with no ignored_params or tensor parallelism."
            )


def _is_data_parallel(model: nn.Module, key: str, param: nn.Parameter) -> bool:
    path, _, name = key.rpartition(".")
    sharded = ShardedParam.managing(param, [(model.get_submodule(path), name)])
    return sharded is not None and sharded.sharding.data_ranks == dist.get_world_size()


def shard_model(
    model: nn.Module,
    blocks: list[nn.Module],
    platform: Platform,
    mesh: DeviceMesh,
    agreement: Agreement,
    mp_policy: MixedPrecisionPolicy | None,
    under_bf16_autocast: bool,
    **options: Any,
) -> None:
    """Broadcast rank 0's weights, as DDP does, and then `fully_shard` each block and the root."""
    tensors = dict(model.named_parameters()) | saved_buffers(model)
    lines = [f"{name} of shape {tuple(tensor.shape)}, {tensor.dtype}" for name, tensor in tensors.items()]
    agreement.require_same(f"the {type(model).__name__}", lines)
    copy_from_first_rank(tensors.values(), platform)
    gathers_in_bf16 = under_bf16_autocast and mp_policy is None
    if gathers_in_bf16:
        _leave_fp32_modules_uncast(model)
    policy = _BF16 if gathers_in_bf16 else mp_policy or MixedPrecisionPolicy()
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    # `generate` calls an encoder, or the model within peft's wrapper, without calling the root.
    if hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")
        if gathers_in_bf16:
            # accelerate gives `forward` alone its autocast, and an encoder's inputs may be fp32.
            vars(model)["generate"] = torch.autocast(platform.device.type, torch.bfloat16)(model.generate)


def _leave_fp32_modules_uncast(model: nn.Module) -> None:
    """Exempt from the cast to bf16 the parameters that transformers keeps in fp32, and batch norms'."""
    keys = dict(model.named_parameters())
    listed = listed_for_fp32(model, keys)
    for key in keys:
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        if key in listed or hasattr(module, "running_mean"):
            leave_uncast(module, name)


def saved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the persistent buffers. The others are caches, whose size may follow a rank's own batch."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


@torch.no_grad()
def copy_from_first_rank(tensors: Iterable[torch.Tensor], platform: Platform) -> None:
    world: Any = dist.group.WORLD
    for tensor in filter(torch.Tensor.numel, tensors):
        first = tensor.to(platform.device, memory_format=torch.contiguous_format, copy=True)
        platform.collectives.broadcast(first.view(-1), 0, world).wait()
        # A host's ranks share the pages of a weights file, until they write to them.
        if tensor.device.type != "cpu" or not torch.equal(tensor, first.cpu()):
            tensor.copy_(first)
