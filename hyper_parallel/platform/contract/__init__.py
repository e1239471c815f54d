"""What the core relies on, as checks that any backend can run. `hyper-parallel check` runs them too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from hyper_parallel.distributed.agreement import Agreement, RankFailed
from hyper_parallel.platform.contract import collectives, device
from hyper_parallel.platform.interface import Platform

__all__ = ["Outcome", "run_contract"]


@dataclass(frozen=True)
class Outcome:
    """The result of one check on all ranks."""

    name: str
    error: str | None = None
    """The first rank's error, or None if the check passed on every rank."""


def run_contract(platform: Platform, group: dist.ProcessGroup | None = None) -> list[Outcome]:
    """Check a backend's streams, events and collectives on all ranks of `group`, by default the whole job.

    Every rank gets the same outcomes.
    """
    if group is None:
        if not dist.is_initialized():
            platform.init_mesh()
        group = dist.group.WORLD
    assert group is not None
    clauses = [(name, partial(clause, platform)) for name, clause in device.CLAUSES.items()]
    clauses += [(name, partial(clause, platform, group)) for name, clause in collectives.CLAUSES.items()]
    return [run_on_all_ranks(name, clause, platform, group) for name, clause in clauses]


def run_on_all_ranks(
    name: str, check: Callable[[], object], platform: Platform, group: dist.ProcessGroup
) -> Outcome:
    """Run `check` on every rank of `group`, and give all of them the first failure."""
    try:
        with (
            Agreement([group], "contract").all_or_none(name, all_raise=lambda first: first),
            platform.checking(),
        ):
            check()
            platform.synchronize()
    except RankFailed as first:
        return Outcome(name, f"rank {first.rank}: {first.kind}: {first.message}")
    return Outcome(name)
