"""Running a function on parameters: the plans, bound to memory and kept, and the streams."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel.optim.redistribute.buffers import Buffers
from hyper_parallel.optim.redistribute.function import MatrixFunction
from hyper_parallel.optim.redistribute.offload import OnHost
from hyper_parallel.optim.redistribute.pipeline import ScheduleRun, Streams
from hyper_parallel.optim.redistribute.schedule import Schedule, make_plan
from hyper_parallel.optim.redistribute.specs import ParamSpec, Settings
from hyper_parallel.optim.redistribute.stages import Stages
from hyper_parallel.platform import Platform

_KEPT_PLANS = 8


@dataclass(frozen=True)
class _BoundPlan:
    schedules: list[Buffers]
    filler: Buffers | None


class Runner:
    """For one device. `meshes` gives the process groups of each mesh that the specs name."""

    def __init__(
        self,
        settings: Settings,
        meshes: Sequence[Sequence[dist.ProcessGroup]],
        platform: Platform,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self._meshes, self._platform, self._device = meshes, platform, device
        self._plans: dict[Hashable, _BoundPlan] = {}
        self._streams: Streams | None = None

    def run(
        self,
        function: MatrixFunction,
        key: Hashable,
        specs: Callable[[], Mapping[int, ParamSpec]],
        offloaded: Set[int] = frozenset(),
    ) -> None:
        """`specs` is called only for a `key` that is new. The `offloaded` have their shards on the host."""
        if offloaded:
            on_host = OnHost(function, offloaded, self._platform)
            try:
                return self.run(on_host, key, specs)
            finally:
                on_host.drain()
        plan = self._plans[key] = self._plans.pop(key) if key in self._plans else self._bind(specs())
        if len(self._plans) > _KEPT_PLANS:
            del self._plans[next(iter(self._plans))]
        all_buffers = filter(None, (*plan.schedules, plan.filler))
        stages = Stages(function, (bucket for buffers in all_buffers for bucket in buffers.buckets))
        for index, buffers in enumerate(plan.schedules):
            overlaps = buffers.schedule.assignment.lookahead
            if overlaps and self._streams is None:
                self._streams = Streams(self._platform.new_comm_stream(), self._platform.new_stream())
            filler = None if index else plan.filler
            ScheduleRun(buffers, filler, stages, self._platform, self._streams if overlaps else None).run()

    def _bind(self, specs: Mapping[int, ParamSpec]) -> _BoundPlan:
        def bind(schedule: Schedule) -> Buffers:
            groups = self._meshes[schedule.submesh.mesh]
            return Buffers(schedule, self.settings.dtype, self._device, self._platform.collectives, groups)

        plan = make_plan(specs, self.settings)
        return _BoundPlan(list(map(bind, plan.schedules)), bind(plan.filler) if plan.filler else None)
