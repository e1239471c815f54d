"""Runs any function of a whole matrix on sharded parameters. Each matrix has one owner, which computes it.

Each file uses only those above it. Down to `plan.py` they work on shapes and mesh sizes, with no tensors.

    options, function   what the caller provides
    lines               how a result that is only some rows or columns travels back
    owners              which rank computes each matrix, and in which bucket
    routes              the copies and collectives that move a bucket
    plan                the buckets of a whole step, and what they cost
    buffers             a plan's offsets as views of memory
    offload             staging for shards that are in host memory
    runner              the order of the work, and its streams
"""

from hyper_parallel.optim.redistribute.function import Lines, MatrixFunction, ParamSpec, Work
from hyper_parallel.optim.redistribute.options import Pipeline, Settings
from hyper_parallel.optim.redistribute.plan import (
    AxisTraffic,
    Plan,
    PlanSummary,
    Schedule,
    make_plan,
    summarize_plan,
)

__all__ = [
    "AxisTraffic",
    "Lines",
    "MatrixFunction",
    "ParamSpec",
    "Pipeline",
    "Plan",
    "PlanSummary",
    "Schedule",
    "Settings",
    "Work",
    "make_plan",
    "summarize_plan",
]
