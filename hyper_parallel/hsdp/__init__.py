"""Hybrid sharded data parallelism: parameters are sharded over one mesh axis and replicated over the other.

These terms recur in the package:

A *unit* is what one `fully_shard` call makes, and a *root* is a unit with none around it. A *pass* is an
outermost forward, or a backward. A *meeting* is a barrier on the host that also merges a few facts
(`Agreement.meet`). A *schedule* is the recorded order of a pass's collectives. Under `shard_over_replicas`,
each replica stores a *piece* of a shard, and the *working copy* is that shard gathered from the pieces. A
*mask* is an integer with one bit for each parameter of a unit.
"""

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
