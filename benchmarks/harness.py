"""The benchmarks' shared tools launch ranks, time contestants in turns, count calls and print rows."""

from __future__ import annotations

import gc
import json
import os
import pkgutil
import platform as host
import statistics
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel import get_platform
from hyper_parallel.distributed.host import HostChannel

Step = Callable[[], object]
Measure = Callable[[DeviceMesh], Iterable["Row"]]
_QUIET_RANKS = {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"}


@dataclass(frozen=True)
class Row:
    """A row is one measured figure and its target. `detail` gives the numbers that it was computed from."""

    what: str
    value: float
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"<= {self.at_most:g}: {'met' if self.value <= self.at_most else 'MISSED'}"
        if self.at_least is not None:
            return f">= {self.at_least:g}: {'met' if self.value >= self.at_least else 'MISSED'}"
        return ""


def run(measure: Measure, nproc: int = 2) -> None:
    """Print each row that `measure(mesh)` gives on rank 0 of a (1, ranks) mesh, as soon as it is measured.

    Each is also added to the JSON lines file that BENCH_ROWS names, so that a time limit loses none.
    Outside torchrun, this starts the same `python -m` command on `nproc` ranks, or on BENCH_RANKS, with one
    thread each. `--fp32` multiplies in that dtype even where bf16 is faster.
    """
    if "WORLD_SIZE" not in os.environ:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        module, ranks = sys.modules["__main__"].__spec__.name, os.environ.get("BENCH_RANKS", nproc)
        command = [sys.executable, *launcher, f"--nproc-per-node={ranks}", "-m", "--", module, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=_QUIET_RANKS | os.environ).returncode)
    if "--fp32" in sys.argv:
        sys.argv.remove("--fp32")
        get_platform().capabilities = replace(get_platform().capabilities, matmul_dtype=torch.float32)
    mesh = get_platform().init_mesh()
    machine, file = _machine(), Path(os.environ.get("BENCH_ROWS", "runs/benchmarks.jsonl"))
    if dist.get_rank() == 0:
        print(f"{machine}. Rows are added to {file}.", flush=True)
        file.parent.mkdir(parents=True, exist_ok=True)
    for row in measure(mesh):
        if dist.get_rank() == 0:
            digits = 6 if row.value >= 1000 else 4 if 1 < row.value < 1.01 else 3
            print(f"{row.what:<66}{row.value:>9.{digits}g}  {row.target:<17}{row.detail}", flush=True)
            with file.open("a") as lines:
                print(json.dumps({"machine": machine} | asdict(row)), file=lines)
    barrier()


def each_of(*parts: Measure | str) -> Measure:
    """Join `parts` into one benchmark, which runs them all and fails at its end if one has failed.

    A part that is given as `module:function` is imported only then. One that lacks a package says so.
    """

    def measure(mesh: DeviceMesh) -> Iterator[Row]:
        failures = 0
        for part in parts:
            try:
                yield from (pkgutil.resolve_name(part) if isinstance(part, str) else part)(mesh)
            except Exception as error:
                if isinstance(error, ModuleNotFoundError) and is_another_package(error.name or ""):
                    print(f"SKIPPED: {part} needs the package {error.name}.", flush=True)
                else:
                    failures += 1
                    traceback.print_exc()
            gc.collect()
        if failures:
            sys.exit(f"{failures} part(s) FAILED.")

    return measure


def is_another_package(module: str) -> bool:
    """Whether `module` is a third party's. A missing module of torch or of this project is a fault."""
    return not module.startswith(("torch.", "hyper_parallel", "benchmarks", "tests"))


def has_accelerator() -> bool:
    """Whether the device is fast enough for the sizes of a real model."""
    platform = get_platform()
    return platform.device.type != "cpu" and platform.capabilities.matmul_dtype != torch.float32


def _machine() -> str:
    platform = get_platform()
    cpu = f"{_cpu_name()}, " if platform.device.type == "cpu" else ""
    return (
        f"{dist.get_world_size()} rank(s) on {cpu}{platform.describe()['device']}; "
        f"products in {platform.capabilities.matmul_dtype}; torch {torch.__version__}"
    )


def barrier() -> None:
    """Wait until every rank's device is idle."""
    get_platform().synchronize()
    HostChannel([dist.group.WORLD], "benchmark").union(0)


def take_turns(steps: Mapping[str, Step], rounds: int = 7, before: Step | None = None) -> dict[str, float]:
    """Run the steps in turns, between barriers, and return each one's median seconds.

    A first round is run and dropped. `before` runs ahead of each step, untimed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            if before:
                before()
            barrier()
            start = time.perf_counter()
            step()
            barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def in_fast_dtype(step: Step) -> Step:
    """Make a peer's Muon `step` multiply in fp32 where its bf16 would be emulated, and far slower."""
    if get_platform().capabilities.matmul_dtype == torch.bfloat16:
        return step

    def run_in_fp32() -> None:
        with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.to(torch.float32, copy=True)):
            step()

    return run_in_fp32


def count_calls(step: Step) -> tuple[int, int]:
    """Count the operators and the collectives that one call of `step` issues on this rank.

    Operators are the outermost ones that compute, so a foreach kernel is one and a view is none: about
    the launches on an accelerator. A collective that a backend builds from sends and receives is one.
    """
    collectives, calls = get_platform().collectives, Counter[str]()
    starts = [name for name in dir(collectives) if name.startswith("start_")]

    def counted(name: str) -> Step:
        start = getattr(collectives, name)

        def call(*args: object) -> object:
            with torch.profiler.record_function("c10d::platform"):
                return start(*args)

        return call

    for name in starts:
        setattr(collectives, name, counted(name))
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
    finally:
        for name in starts:
            delattr(collectives, name)

    def visit(events: Iterable, in_operator: bool = False) -> None:
        for event in events:
            if event.name.startswith("c10d::"):
                calls["collectives"] += event.name not in ("c10d::send", "c10d::recv_")
                continue
            is_operator = event.name.startswith("aten::")
            if is_operator and not in_operator:
                calls["operators"] += _computes(event.name.removeprefix("aten::"), event.cpu_children)
            # An operator on DTensors makes its collectives inside itself.
            visit(event.cpu_children, in_operator or is_operator)

    visit(event for event in profile.events() if event.cpu_parent is None)
    return calls["operators"], calls["collectives"]


def peak_bytes(step: Step) -> int:
    """Return the peak device memory of one call of `step`, beyond what was held before it."""
    device = get_platform().device.type
    # Earlier garbage that is freed within the step would lower its peak.
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    on_device = [event for event in events if (event.device_type().name == "CPU") == (device == "cpu")]
    on_device.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in on_device), initial=0))


def _computes(name: str, children: list) -> bool:
    if "empty" in name or name in (
        "item",
        "_unsafe_view",
        "resolve_conj",
        "_has_compatible_shallow_copy_type",
    ):
        return False
    packet = getattr(torch.ops.aten, name)
    if any(getattr(packet, overload).is_view for overload in packet.overloads()):
        # `to` and `contiguous` return a view or a copy.
        return any(
            _computes(c.name.removeprefix("aten::"), c.cpu_children) for c in children if "aten::" in c.name
        )
    return True


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), host.machine()
    )
