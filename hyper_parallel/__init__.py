"""Hybrid sharded data parallelism and pipelined Muon, written once for CUDA, Ascend and CPU."""

from hyper_parallel import _torch_import  # noqa: F401
from hyper_parallel.hsdp import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    UnshardHandle,
    fully_shard,
    register_fsdp_forward_method,
    share_comm_ctx,
)
from hyper_parallel.hsdp.whole import load_whole_weights, whole_weights
from hyper_parallel.optim.clipping import clip_grad_norm_, clip_grad_value_
from hyper_parallel.platform import get_platform

__version__ = "0.1.0"
__all__ = [
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "clip_grad_norm_",
    "clip_grad_value_",
    "fully_shard",
    "get_platform",
    "load_whole_weights",
    "register_fsdp_forward_method",
    "share_comm_ctx",
    "whole_weights",
]
