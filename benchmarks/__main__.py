"""Every benchmark that has a target, in one table: `make bench`."""

from __future__ import annotations

from collections.abc import Iterator

from torch.distributed.device_mesh import DeviceMesh

from benchmarks import checkpoint, host_time, hsdp_step, muon_step, overlap, trainer_parts
from benchmarks.harness import Row, run


def measure(mesh: DeviceMesh) -> Iterator[Row]:
    for benchmark in (muon_step, overlap, hsdp_step, host_time, checkpoint, trainer_parts):
        yield from benchmark.measure(mesh)


run(measure)
