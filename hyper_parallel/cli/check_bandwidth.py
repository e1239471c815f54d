"""Measures the bandwidth of each collective."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel.platform import Handle, Platform

_REPEATS = 5


@dataclass(frozen=True)
class Bandwidth:
    collective: str
    bytes: int
    """The size of the larger buffer."""
    seconds: float
    bus_gb_per_s: float
    """The bytes that each rank has to send, divided by the time. This is comparable with a link's rate."""


def measure_bandwidth(platform: Platform, group: dist.ProcessGroup) -> list[Bandwidth]:
    ranks, collectives = group.size(), platform.collectives
    elements = (2**21 if platform.device.type == "cpu" else 2**26) // ranks
    whole, other = torch.zeros(2, elements * ranks, device=platform.device)
    part, splits = other[:elements], [elements] * ranks
    starts: dict[str, Callable[[], Handle]] = {
        "all_gather": lambda: collectives.all_gather(whole, part, group),
        "reduce_scatter": lambda: collectives.reduce_scatter(part, whole, group),
        "all_reduce": lambda: collectives.all_reduce(whole, group),
        "all_to_all": lambda: collectives.all_to_all(other, whole, splits, splits, group),
    }
    results = []
    for name, start in starts.items():
        # The first call opens connections.
        _seconds(platform, start, 1)
        seconds = _seconds(platform, start, _REPEATS)
        sent = whole.nbytes * (ranks - 1) / ranks * (2 if name == "all_reduce" else 1)
        results.append(Bandwidth(name, whole.nbytes, seconds, sent / seconds / 1e9))
    return results


def _seconds(platform: Platform, start: Callable[[], Handle], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        start().wait()
    platform.synchronize()
    return (time.perf_counter() - began) / repeats
