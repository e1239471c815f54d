"""Measure the host's time in forward and backward, as on accelerators in a job of 1,024 ranks.

    python -m benchmarks.host_time

A CPU's collectives block, which hides what a cluster would feel. Here they return at once, the model is so
narrow that its time is the host's, and each meeting takes as long as ten rounds between hosts.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed.fsdp as fsdp2
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel
from benchmarks.harness import Row, Step, run, take_turns
from benchmarks.llama import WORKLOADS, with_our_collectives
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.platform import Handle

MEETING_SECONDS = 10 * 0.5e-3


def measure(mesh: DeviceMesh) -> Iterator[Row]:
    workload, meetings = WORKLOADS["deep"], []
    models = {
        "ours": workload.sharded(hyper_parallel, mesh["shard"]),
        "every unit": workload.sharded(hyper_parallel, mesh["shard"]),
        "FSDP2": with_our_collectives(workload.sharded(fsdp2, mesh["shard"])),
    }
    models["every unit"].set_schedule_replay(False)
    steps: dict[str, Step] = {name: workload.forward_backward(model) for name, model in models.items()}
    with _as_on_a_cluster(meetings):
        ms = {name: 1e3 * seconds for name, seconds in take_turns(steps, rounds=15).items()}
        meetings.clear()
        steps["ours"]()
    detail = "ours {ours:.0f}, FSDP2 {FSDP2:.0f}, ours without replay {every unit:.0f} ms".format_map(ms)
    yield Row("HSDP deep: host time at 1,024 ranks / FSDP2's", ms["ours"] / ms["FSDP2"], detail, at_most=0.85)
    yield Row("HSDP deep: host meetings per micro-batch", len(meetings), "FSDP2 0", at_most=4)


@contextmanager
def _as_on_a_cluster(meetings: list[str]) -> Iterator[None]:
    collectives, meet = hyper_parallel.get_platform().collectives, Agreement.meet

    def slow_meet(self: Agreement, place: str, *args: object, **kwargs: object) -> object:
        meetings.append(place)
        time.sleep(MEETING_SECONDS)
        return meet(self, place, *args, **kwargs)

    at_once = {name: lambda *_: Handle(int) for name in dir(collectives) if name.startswith("start_")}
    # Nothing fills the buffers, and arithmetic on what lies there must not be slower than usual.
    torch.set_flush_denormal(True)
    try:
        with mock.patch.multiple(collectives, **at_once), mock.patch.object(Agreement, "meet", slow_meet):
            yield
    finally:
        torch.set_flush_denormal(False)


if __name__ == "__main__":
    run(measure)
