"""Hybrid sharded data parallelism: sharded over one mesh axis, replicated over the other."""

from hyper_parallel.hsdp.api import fully_shard, register_fsdp_forward_method, share_comm_ctx
from hyper_parallel.hsdp.module import FSDPModule
from hyper_parallel.hsdp.pack_plan import (
    ReduceScatterPlan,
    build_rs_plan,
    pack_for_reduce_scatter,
    unpack_from_all_gather,
)
from hyper_parallel.hsdp.policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from hyper_parallel.hsdp.state import HSDPState, UnshardHandle

__all__ = [
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "FSDPModule",
    "HSDPState",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "ReduceScatterPlan",
    "UnshardHandle",
    "build_rs_plan",
    "fully_shard",
    "pack_for_reduce_scatter",
    "register_fsdp_forward_method",
    "share_comm_ctx",
    "unpack_from_all_gather",
]
