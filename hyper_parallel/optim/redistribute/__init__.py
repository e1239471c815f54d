"""Runs any function of a whole matrix on sharded parameters. Each matrix has one owner, which computes it.

`function.py` is the seam. Owners, buckets, offsets and collectives are pure functions of shapes and mesh
sizes; `runner.py` binds them to memory and streams.
"""

from hyper_parallel.optim.redistribute.function import Lines, MatrixFunction, Work
from hyper_parallel.optim.redistribute.options import Pipeline
from hyper_parallel.optim.redistribute.schedule import Plan, Schedule, make_plan
from hyper_parallel.optim.redistribute.specs import ParamSpec, Settings
from hyper_parallel.optim.redistribute.summary import AxisTraffic, PlanSummary, summarize_plan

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
