"""Every rank launches every step of the schedule, in order, whatever its own model does.

So no collective is ever mismatched, and nobody has to ask. A rank moves on only when it needs a unit, when
a bucket fills, or when its pass ends: ranks whose models have collectives of their own then all launch ours
between the same two of those.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hyper_parallel.hsdp.schedule.steps import Kind, Launcher, Step
from hyper_parallel.hsdp.schedule.taken import Taken

_GATHERS = (Kind.GATHER, Kind.PREFETCH)


class Replay:
    def __init__(
        self, steps: Sequence[Step], held: Collection[int], launcher: Launcher, taken: Taken
    ) -> None:
        """All ranks have the weights of the units in `held`."""
        self.position = 0
        self.used = 0
        """A bit for each step that this rank had a use for."""
        self.ahead: int | None = None
        """The unit that was prefetched for a later step. Its weights must stay until then."""
        self.due: set[int] = set()
        """The units whose backward has ended on this rank since they were last reduced."""
        self._steps, self._launcher, self._taken = steps, launcher, taken
        self._unlaunched: list[int] = []
        """The places of the gathers that are still to be launched, last first."""
        self._ahead_at = -1
        self.is_finished = not steps
        first_gather_is_spared = set(held)
        for at, step in enumerate(steps):
            if step.kind in _GATHERS and step.unit in first_gather_is_spared:
                first_gather_is_spared.remove(step.unit)
            elif step.kind in _GATHERS:
                self._unlaunched.append(at)
        self._unlaunched.reverse()

    def advance_to(self, step: Step) -> bool:
        """Launch all up to the next `step`, and that. False, with nothing launched, if it is not to come."""
        try:
            target = self._steps.index(step, self.position)
        except ValueError:
            return False
        if step.kind == Kind.BUCKET and any(
            s.kind < Kind.BUCKET for s in self._steps[self.position : target]
        ):
            # It is for a later run of the unit, and this rank may need what lies between.
            return False
        while self.position < target:
            self._run(mine=False)
        self._run(mine=True)
        return True

    def finish(self) -> None:
        """Launch the rest."""
        if not self.is_finished:
            self.is_finished = True
            while self.position < len(self._steps):
                self._run(mine=False)
            self._launcher.drain()

    def _run(self, mine: bool) -> None:
        at, launcher = self.position, self._launcher
        step = self._steps[at]
        self.position += 1
        if step.kind == Kind.BUCKET:
            launcher.reduce(step.unit, step.bucket)
        elif step.kind == Kind.REDUCE:
            mine = step.unit in self.due or launcher.has_unreduced(step.unit)
            self.due.discard(step.unit)
            launcher.reduce(step.unit, None)
        else:
            self._unshard(at, step, mine)
        self.used |= mine << at

    def _unshard(self, at: int, step: Step, mine: bool) -> None:
        launcher = self._launcher
        if at == self._ahead_at:
            self.ahead = None
        elif self._unlaunched and self._unlaunched[-1] == at:
            launcher.gather(self._steps[self._unlaunched.pop()].unit)
        if step.kind != Kind.PREFETCH:
            launcher.begin_unit()
        upcoming = self._choose_ahead() if step.looks_ahead and self.ahead is None else None
        # Both come before the prefetch, which can then use the same memory.
        if not mine:
            self._taken.pass_by(step.unit, keep=step.unit == self.ahead)
        elif step.kind == Kind.GATHER:
            launcher.wait(step.unit)
        # A unit that runs twice in a row simply keeps its weights.
        if upcoming is not None and (upcoming, Kind.GATHER) != (step.unit, step.kind):
            launcher.gather(upcoming)

    def _choose_ahead(self) -> int | None:
        if self._unlaunched and self._steps[self._unlaunched[-1]].kind == Kind.GATHER:
            self._ahead_at = self._unlaunched.pop()
            self.ahead = self._steps[self._ahead_at].unit
        return self.ahead
