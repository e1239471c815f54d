"""`hyper-parallel check`: what to run first on a new machine or cluster."""

from __future__ import annotations

import argparse
import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist

from hyper_parallel import __version__
from hyper_parallel.cli.check_bandwidth import Bandwidth, measure_bandwidth
from hyper_parallel.cli.check_kernels import Comparison, attention_checks, compare_kernels, expert_checks
from hyper_parallel.cli.check_speed import Speed, measure_speed
from hyper_parallel.cli.check_training import training_checks
from hyper_parallel.cli.launch import add_nproc_argument, launch, positive_int, should_launch, world_size
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.platform import Platform, get_platform
from hyper_parallel.platform.contract import Outcome, run_contract, run_on_all_ranks

_FORMAT = 1


@dataclass
class CheckReport:
    """The content of the report file, which `--json` also prints.

    `error` says why the checks could not finish.
    """

    format: int = _FORMAT
    ok: bool = False
    error: str | None = None
    platform: str | None = None
    world_size: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    ranks: list[dict[str, str]] = field(default_factory=list)
    checks: list[Outcome] = field(default_factory=list)
    bandwidth: list[Bandwidth] = field(default_factory=list)
    speed: Speed | None = None
    kernels: list[Comparison] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--platform", metavar="P", help="cuda, ascend, cpu, sim or a plug-in (default: the accelerator here)"
    )
    add_nproc_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report, and nothing else")
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("hyper-parallel-check.json"),
        metavar="FILE",
        help="where to write the file for a bug report (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=positive_int,
        default=300,
        metavar="S",
        help="seconds to wait for a rank (default: 300)",
    )


def run(args: argparse.Namespace) -> int:
    report = CheckReport(platform=args.platform, world_size=world_size(args), versions=_versions())
    try:
        platform = get_platform(args.platform)
        if should_launch(args):
            return launch(args)
        with _stdout_to_stderr() if args.json else nullcontext():
            _check(platform, report, args.timeout, _Text(silent=args.json or not _is_first_rank()))
    except Exception as error:
        _publish(replace(report, error=str(error)), args)
        raise
    _publish(report, args)
    if not report.ok:
        # The launcher ends all ranks once one fails, and rank 0 has to finish printing first.
        Agreement([_world()], "check").meet("the end of the check")
    return 0 if report.ok else 1


def _check(platform: Platform, report: CheckReport, timeout: int, text: _Text) -> None:
    report.platform = platform.name
    text.line(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    mesh = platform.init_mesh(timeout=timeout)
    mine = {"host": socket.gethostname(), "torch": torch.__version__, "hyper-parallel": __version__}
    report.ranks = list(
        Agreement([_world()], "check").gather("the check", mine | platform.describe()).values()
    )
    text.devices(report)

    def note(outcomes: list[Outcome]) -> None:
        report.checks += outcomes
        text.outcomes(outcomes)

    note([_same_versions(report.ranks), *run_contract(platform, _world())])
    # After a failure, training could only hang or repeat it.
    if not any(outcome.error for outcome in report.checks):
        of_kernels = attention_checks(platform) | expert_checks(platform)
        for name, check in (training_checks(platform, mesh, timeout) | of_kernels).items():
            note([run_on_all_ranks(name, check, platform, _world())])
    if report.world_size > 1 and not any(outcome.error for outcome in report.checks):
        report.bandwidth = measure_bandwidth(platform, _world())
        text.bandwidth(report.bandwidth)
    if not any(outcome.error for outcome in report.checks):
        report.speed = measure_speed(platform, mesh, Agreement([_world()], "check"))
        text.speed(report.speed)
        for comparison in compare_kernels(platform, Agreement([_world()], "check")):
            report.kernels.append(comparison)
            text.kernel(comparison, is_first=len(report.kernels) == 1)
            if comparison.is_wrong_and_on:
                note([Outcome(f"kernels: {comparison.name}", comparison.advice)])
    failed = sum(outcome.error is not None for outcome in report.checks)
    report.ok = not failed
    text.line(
        f"{failed} of {len(report.checks)} checks FAILED."
        if failed
        else f"All {len(report.checks)} checks passed."
    )


class _Text:
    """Prints each result as soon as it is known, so that the output shows where a hang is."""

    def __init__(self, silent: bool) -> None:
        self._silent = silent

    def line(self, text: str) -> None:
        if not self._silent:
            print(text, flush=True)

    def devices(self, report: CheckReport) -> None:
        hosts = len({rank["host"] for rank in report.ranks})
        self.line(f"platform {report.platform}: {report.world_size} rank(s) on {hosts} host(s)")
        hidden = {"host", *report.versions}
        kinds = Counter(
            ", ".join(
                value if key == "device" else f"{key} {value}"
                for key, value in rank.items()
                if key not in hidden
            )
            for rank in report.ranks
        )
        for kind, count in kinds.items():
            self.line(f"  {count} x {kind}")

    def outcomes(self, outcomes: list[Outcome]) -> None:
        topics: dict[str, list[Outcome]] = {}
        for outcome in outcomes:
            topics.setdefault(outcome.name.partition(":")[0], []).append(outcome)
        for topic, members in topics.items():
            failures = [outcome for outcome in members if outcome.error]
            if not failures:
                self.line(f"ok      {members[0].name if len(members) == 1 else f'{topic} ({len(members)})'}")
            for failure in failures:
                self.line(f"FAILED  {failure.name}: {failure.error}")

    def bandwidth(self, results: list[Bandwidth]) -> None:
        self.line(f"bus bandwidth, with {results[0].bytes / 2**20:.0f} MiB buffers:")
        for result in results:
            self.line(f"  {result.collective:<15}{result.bus_gb_per_s:8.2f} GB/s")

    def speed(self, speed: Speed) -> None:
        self.line(f"forward and backward of {speed.workload}:")
        self.line(f"  {'hyper-parallel':<15}{speed.seconds * 1e3:8.1f} ms")
        self.line(
            f"  {'FSDP2':<15}{speed.fsdp2_seconds * 1e3:8.1f} ms"
            if speed.fsdp2_seconds
            else f"  {speed.error}"
        )

    def kernel(self, comparison: Comparison, is_first: bool) -> None:
        if is_first:
            self.line("optional kernels, and their time over the portable one's:")
        own, portable = comparison.seconds, comparison.portable_seconds
        share = f"{own / portable:.2f} ({own * 1e3:.1f} ms). " if own and portable else ""
        self.line(f"  {comparison.name}: {share}{comparison.advice}")


def _same_versions(ranks: list[dict[str, str]]) -> Outcome:
    name = "versions: the same on every rank"
    for index, rank in enumerate(ranks):
        for package in ("torch", "hyper-parallel"):
            if rank[package] != ranks[0][package]:
                where = f"rank {index} on {rank['host']}"
                return Outcome(
                    name, f"{where} has {package} {rank[package]}, but rank 0 has {ranks[0][package]}"
                )
    return Outcome(name)


def _versions() -> dict[str, str]:
    return {"hyper-parallel": __version__, "torch": torch.__version__, "Python": sys.version.split()[0]}


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect file descriptor 1, since communication libraries log to it and it must hold only the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _publish(report: CheckReport, args: argparse.Namespace) -> None:
    if not _is_first_rank():
        return
    text = json.dumps(asdict(report), indent=2)
    try:
        args.report.write_text(text + "\n")
        print(text if args.json else f"Wrote {args.report}. Attach it to a bug report.", flush=True)
    except OSError as error:
        print(text, flush=True)
        print(f"Cannot write {args.report}: {error.strerror}. Choose another with --report.", file=sys.stderr)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD
