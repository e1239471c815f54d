"""Ordering the steps that no schedule covers: ranks say what they need, and all serve the most urgent.

The order only saves work. The result is right in any order, since a rank gets what it needs before it goes
on, and a reduction is a sum: a rank gives zeros for a gradient that it lacks, and one that comes late is
reduced late and added. A rank whose pass has ended needs nothing, and serves until the others have ended too.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from hyper_parallel.hsdp.schedule.steps import Kind, Launcher, Meeting, Step, Taken


class Need(NamedTuple):
    """A rank's request for a step, such as a unit's all-gather. The greatest request runs first."""

    urgency: list[int]
    step: Sequence[Any]
    running: list[int]
    """The units whose backward is running on this rank.

    Once this need is served, all other units get reduced.
    """
    upcoming: list[int]
    """The id of a unit to prefetch, as a list of one or none."""


class Vote(NamedTuple):
    """What a rank sends when the ranks choose their next step, or all ranks' merged.

    It travels as JSON, so keys are strings and masks are hex.
    """

    need: Sequence[Any]
    held: list[int]
    signatures: dict[str, Any]
    """The digests of units on which all ranks agree. Any other unit is compared in full before it is used."""
    unreduced: dict[str, str]
    outcome: dict[str, str]

    @staticmethod
    def combine(first: Sequence[Any], second: Sequence[Any]) -> Vote:
        a, b = Vote(*first), Vote(*second)
        return Vote(
            max(list(a.need), list(b.need)),
            list(set(a.held).intersection(b.held)),
            {
                unit: signature
                for unit, signature in a.signatures.items()
                if b.signatures.get(unit) == signature
            },
            either_masks(a.unreduced, b.unreduced),
            either_masks(a.outcome, b.outcome),
        )


class Negotiation:
    """Runs the steps that the recorded schedule lacks. The ranks agree on each before they launch it."""

    def __init__(
        self, place: str, compared: Collection[int], launcher: Launcher, taken: Taken, meet: Meeting
    ) -> None:
        self.has_served = False
        """Whether some rank has left the schedule."""
        self.ahead: int | None = None
        """The id of the unit that was prefetched and has not begun yet, or None."""
        self._place, self._compared = place, set(compared)
        self._launcher, self._taken, self._meet = launcher, taken, meet

    def ask(self, need: Need, closed: Collection[int]) -> set[int]:
        """Run the steps that any rank asks for, until `need` has run. Return the units reduced meanwhile.

        `closed` are the units whose backward has ended on this rank, so that their gradients can be reduced.
        """
        need = need._replace(step=list(need.step))
        reduced: set[int] = set()
        while True:
            unreduced = self._launcher.unreduced()
            offered = {unit: unreduced[unit] for unit in (*closed, *need.running) if unit in unreduced}
            vote = self._vote(need, offered, {})
            reduced |= self._serve(vote, need)
            if vote.need[1] == need.step:
                return reduced

    def close(self, outcome: dict[str, int]) -> dict[str, int]:
        """Run the other ranks' steps until none asks for more. Return `outcome`, ORed over all ranks."""
        while True:
            vote = self._vote(None, self._launcher.unreduced(), outcome | self._launcher.outcome())
            if not vote.need and not vote.unreduced:
                break
            self._serve(vote, None)
        self._prefetch(None, None)
        if self.has_served:
            self._launcher.drain()
        return {key: int(bits, 16) for key, bits in vote.outcome.items()}

    def _vote(self, need: Need | None, unreduced: dict[int, int], outcome: dict[str, int]) -> Vote:
        launcher, step = self._launcher, Step(*need.step) if need else None
        named = {*unreduced, *([step.unit, *need.upcoming] if step and need else [])} - self._compared
        own = Vote(
            need or [],
            # Leaving out a held unit only costs a gather, and a pass that followed its schedule needs no more
            # gathers.
            launcher.held() if need or self.has_served else [],
            {str(unit): sorted(launcher.signatures([unit]).values()) for unit in named},
            {str(unit): hex(bits) for unit, bits in unreduced.items()},
            {key: hex(bits) for key, bits in outcome.items()},
        )
        vote = Vote(*self._meet(self._place, own, Vote.combine, doing=launcher.describe(step)))
        self._compared.update(map(int, vote.signatures))
        return vote

    def _serve(self, vote: Vote, own: Need | None) -> set[int]:
        self.has_served = True
        launcher, need = self._launcher, Need(*vote.need) if vote.need else None
        step = Step(*need.step) if need else None
        wanted = Step(*own.step).unit if own else None
        over = sorted(set(map(int, vote.unreduced)).difference(need.running if need else ()))
        for unit in [step.unit, *over] if step else over:
            if unit not in self._compared:
                launcher.compare(unit)
                self._compared.add(unit)
        # What is needed now goes out first, and what is needed next goes after the gradients are freed.
        if (
            step
            and step.kind in (Kind.GATHER, Kind.PREFETCH)
            and (step.refills or step.unit not in vote.held)
        ):
            launcher.gather(step.unit, step.refills)
        for unit in over:
            launcher.reduce(unit, None, int(vote.unreduced[str(unit)], 16))
        if step and step.kind == Kind.BUCKET:
            launcher.reduce(step.unit, step.bucket)
        elif step and need:
            self._begin(step, need.upcoming, vote.held, wanted)
        return set(over)

    def _begin(self, step: Step, upcoming: list[int], held: list[int], wanted: int | None) -> None:
        launcher = self._launcher
        if step.unit == self.ahead:
            self.ahead = None
        if step.unit != wanted:
            self._taken.pass_by(step.unit)
        elif step.kind == Kind.GATHER:
            launcher.wait(step.unit)
        if step.kind == Kind.PREFETCH:
            return
        launcher.begin_unit()
        for unit in upcoming:
            if unit in self._compared and unit not in (step.unit, *held):
                self._prefetch(unit, wanted)

    def _prefetch(self, unit: int | None, wanted: int | None) -> None:
        if self.ahead is not None and self.ahead not in (unit, wanted):
            self._taken.pass_by(self.ahead)
        self.ahead = unit
        if unit is not None:
            self._launcher.gather(unit)


def either_masks(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    """OR two tables of hex masks, key by key."""
    return ours | {key: hex(int(bits, 16) | int(ours.get(key, "0"), 16)) for key, bits in theirs.items()}
