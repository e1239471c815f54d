"""Recording a schedule. It covers what any rank ran lately: each rank's own steps are a subsequence of it."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise

from hyper_parallel.hsdp.schedule.steps import Step

FORGET_AFTER = 8
"""A step is dropped once no rank has used it for this many passes in a row."""
# Beyond this, an exact match of steps that repeat would take seconds.
_LONGEST_EXACT_MATCH = 2000


@dataclass(eq=False)
class Schedule:
    """The recorded steps of one kind of pass, such as a training forward, which `purpose` names."""

    purpose: str
    number: int
    """An id that is the same on every rank."""
    steps: list[Step] = field(default_factory=list)
    idle: list[int] = field(default_factory=list)
    """For each step, the number of passes since any rank used it."""
    layouts: dict[int, Hashable] = field(default_factory=dict)
    """This rank's settings of each unit, when the steps were recorded."""

    def covers(self, trace: Sequence[Step]) -> bool:
        rest = iter(self.steps)
        return all(step in rest for step in trace)

    def cover(self, trace: Sequence[Step]) -> None:
        """Insert the steps of one rank's `trace` that the schedule lacks, each where it fits best."""
        matcher = SequenceMatcher(None, self.steps, trace, autojunk=len(trace) > _LONGEST_EXACT_MATCH)
        descending = _descends(self.steps)
        merged: list[tuple[Step, int]] = []
        for tag, start, end, first, last in matcher.get_opcodes():
            old = list(zip(self.steps[start:end], self.idle[start:end], strict=True))
            new = [(step, 0) for step in trace[first:last]]
            # Where no rank has run both, the ids hint at which comes first. Each list keeps its order.
            both = heapq.merge(old, new, key=lambda pair: pair[0].unit, reverse=descending)
            merged += new if tag == "equal" else both
        self.steps, self.idle = [step for step, _ in merged], [idle for _, idle in merged]

    def age(self, used: int) -> None:
        """Update each step's idle count after a replay. `used` has a bit for each that some rank needed."""
        self.idle = [0 if used >> at & 1 else idle + 1 for at, idle in enumerate(self.idle)]

    def forget_idle(self) -> bool:
        """Drop the steps that no rank has used for `FORGET_AFTER` passes. Return whether any were."""
        kept = [at for at, idle in enumerate(self.idle) if idle < FORGET_AFTER]
        forgets = len(kept) < len(self.steps)
        if forgets:
            self.steps, self.idle = [self.steps[at] for at in kept], [self.idle[at] for at in kept]
        return forgets


def _descends(steps: Sequence[Step]) -> bool:
    """Whether units mostly follow each other from high ids to low, as in backward."""
    return sum((a.unit > b.unit) - (a.unit < b.unit) for a, b in pairwise(steps)) > 0
