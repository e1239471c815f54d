"""Measure how much of a slow link's wait Muon hides, and its peak memory: `python -m benchmarks.overlap`.

Between CPU ranks on one host, communication costs work and no waiting. So it is made to cost time: each
all-to-all holds a link for its bytes over a rate, chosen so that the serial step waits as long as it works.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from benchmarks.harness import Row, Step, peak_bytes, run, take_turns
from benchmarks.muon_workloads import WORKLOADS, parameters
from hyper_parallel import get_platform
from hyper_parallel.distributed.host import HostChannel
from hyper_parallel.optim import Muon, Pipeline
from hyper_parallel.platform import Handle


class SlowLink:
    """This simulated link is full duplex. It carries one collective at a time, once all have started it.

    Arrival times are computed. A thread that slept them out would wake late while the cores are busy.
    """

    def __init__(self) -> None:
        self.seconds_per_byte, self.bytes = 0.0, 0
        self._collectives = get_platform().collectives
        self._queue: deque[tuple[Handle, torch.Tensor, int]] = deque()
        self._ends = [0.0]
        self._start = self._collectives.start_all_to_all

    def carry(self, step: Step) -> None:
        with mock.patch.object(self._collectives, "start_all_to_all", self._all_to_all):
            step()

    def _all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        received: list[int],
        sent: list[int],
        group: dist.ProcessGroup,
    ) -> Handle:
        size = max(sum(splits) - splits[group.rank()] for splits in (received, sent)) * input.element_size()
        self.bytes += size

        real = self._start(output, input, received, sent, group)
        # Ranks on one host share this clock.
        starts = torch.full((group.size(),), time.monotonic(), dtype=torch.float64)
        told = self._collectives.all_gather(starts, starts[group.rank()][None], group)
        number = len(self._ends) + len(self._queue)
        self._queue.append((told, starts, size))

        def arrive() -> None:
            real.wait()
            while len(self._ends) <= number:
                telling, times, length = self._queue.popleft()
                telling.wait()
                self._ends.append(max(self._ends[-1], float(times.max())) + length * self.seconds_per_byte)
            time.sleep(max(0.0, self._ends[number] - time.monotonic()))

        return Handle(arrive)


def hidden_wait(name: str, mesh: DeviceMesh) -> Iterator[Row]:
    serial, overlapped = (
        Muon(parameters(WORKLOADS[name], mesh), pipeline=Pipeline(overlap=on)).step for on in (False, True)
    )
    if get_platform().name != "cpu":
        seconds = take_turns({"serial": serial, "overlapped": overlapped})
        yield Row(
            f"Muon {name}: overlapped / serial step",
            seconds["overlapped"] / seconds["serial"],
            "on the real link",
        )
        return
    link = SlowLink()
    link.carry(serial)
    rates = HostChannel([dist.group.WORLD], "overlap").gather(
        take_turns({"": overlapped}, rounds=3)[""] / link.bytes
    )
    link.seconds_per_byte = rates[0]
    steps = {
        "fast": overlapped,
        "serial": partial(link.carry, serial),
        "overlapped": partial(link.carry, overlapped),
    }
    seconds = take_turns(steps, rounds=7)
    hidden = (seconds["serial"] - seconds["overlapped"]) / (seconds["serial"] - seconds["fast"])
    detail = f"{1e-6 / rates[0]:.0f} MB/s; " + ", ".join(
        f"{key} {1e3 * value:.0f} ms" for key, value in seconds.items()
    )
    yield Row(f"Muon {name}: share of a slow link's wait hidden", hidden, detail, at_least=0.8)


def memory(mesh: DeviceMesh) -> Iterator[Row]:
    params = parameters(WORKLOADS["smol"], mesh)
    for mebibytes in (512, 48, 24):
        step = Muon(params, pipeline=Pipeline(memory_budget_bytes=mebibytes * 2**20)).step
        step()  # The transport sets up buffers of its own, once.
        peak = peak_bytes(step) / 2**20
        yield Row(
            f"Muon smol: peak / budget of {mebibytes} MiB", peak / mebibytes, f"{peak:.1f} MiB", at_most=1.0
        )


def measure(mesh: DeviceMesh, workloads: Sequence[str] = ("smol",)) -> Iterator[Row]:
    for name in workloads:
        yield from hidden_wait(name, mesh)
    yield from memory(mesh)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(WORKLOADS):
        sys.exit(f"Unknown workloads {sorted(unknown)}. Choose from: {', '.join(WORKLOADS)}.")
    run(partial(measure, workloads=sys.argv[1:] or ["smol"]))
