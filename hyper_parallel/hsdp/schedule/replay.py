"""Running one forward or backward on one rank: an opening meeting, a replay, and a closing meeting.

A meeting is a barrier on the host that merges the ranks' facts (`Agreement.meet`).

The closing meeting begins for a rank as soon as it needs what the rest of the schedule lacks, and lasts until
no rank needs anything. So without a schedule, all of a pass is negotiated.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple

from hyper_parallel.hsdp.schedule.negotiate import Need, Negotiation
from hyper_parallel.hsdp.schedule.record import Schedule
from hyper_parallel.hsdp.schedule.steps import Kind, Launcher, Meeting, Step, Taken

_GATHERS = (Kind.GATHER, Kind.PREFETCH)
_KEPT_SCHEDULES = 8
_USED_STEPS = "steps"
# Filling all at once would hold up the first unit's compute, by the host's time for each launch.
_FILLS_FOR_EACH_GATHER = 3


class _Opening(NamedTuple):
    """What a rank tells the others at the start of a forward or backward, or all ranks' merged."""

    purpose: str | None
    number: int | None
    """The number of the schedule that fits this rank's settings."""
    signatures: dict[str, str] | None
    """Digests of the schedule's units, by mesh. None forbids a replay."""
    held: list[int]
    pieces: list[int]
    unfilled: list[int]

    @staticmethod
    def combine(first: Sequence[Any], second: Sequence[Any]) -> _Opening:
        a, b = _Opening(*first), _Opening(*second)
        signatures = None
        if a.signatures is not None and b.signatures is not None:
            is_same = all(a.signatures.get(mesh, each) == each for mesh, each in b.signatures.items())
            signatures = a.signatures | b.signatures if is_same else None
        return _Opening(
            a.purpose if a.purpose == b.purpose else None,
            a.number if a.number == b.number else None,
            signatures,
            list(set(a.held).intersection(b.held)),
            list(set(a.pieces).intersection(b.pieces)),
            sorted({*a.unfilled, *b.unfilled}),
        )


class Pass:
    """Orders the collectives of one forward or backward on one rank.

    It replays a recorded schedule as far as that fits. The ranks agree on the other steps one by one.
    """

    def __init__(
        self,
        place: str,
        ending: str,
        purpose: str,
        schedules: list[Schedule],
        launcher: Launcher,
        meet: Meeting,
    ) -> None:
        """Wait for all ranks, and pick one of `schedules` (latest first) that has this `purpose`.

        Nothing is replayed if the ranks' purposes differ. `place` and `ending` label the first host barrier
        and the later ones.
        """
        self._place, self._schedules, self._launcher, self._meet = ending, schedules, launcher, meet
        self._own = next(filter(self._fits, [each for each in schedules if each.purpose == purpose]), None)
        units = self._own.layouts if self._own else {}
        signatures = launcher.signatures(units) if all(map(launcher.allows_replay, units)) else None
        number = self._own.number if self._own else None
        own = _Opening(purpose, number, signatures, launcher.held(), launcher.pieces(), launcher.unfilled())
        agreed = _Opening(*meet(place, own, _Opening.combine))
        launcher.agree_on_pieces(agreed.pieces)
        launcher.agree_on_unfilled(agreed.unfilled)

        self._schedule = self._own if agreed.purpose and agreed.number is not None else None
        self.is_replaying = self._schedule is not None and agreed.signatures is not None
        if agreed.purpose and not self._schedule:
            self._schedule = Schedule(purpose, 1 + max((each.number for each in schedules), default=0))
        steps = self._schedule.steps if self._schedule and self.is_replaying else []
        self._taken = Taken(launcher)
        self._replay = Replay(steps, agreed.held, set(agreed.unfilled), launcher, self._taken)
        self._negotiation = Negotiation(
            self._place, units if self.is_replaying else (), launcher, self._taken, meet
        )
        self._trace: list[Step] = []
        """This rank's own steps, as they would be if it were alone."""
        self.with_grads: set[int] = set()
        """The units that have received a gradient since their backward last ended. The caller adds them."""
        self._need = Need([-1], (), [], [])

    @property
    def position(self) -> int:
        return self._replay.position

    def is_prefetched(self, unit: int) -> bool:
        """Whether the unit was prefetched for a later step, so that its weights must not be freed."""
        return unit in (self._replay.ahead, self._negotiation.ahead)

    def unshard(
        self,
        unit: int,
        urgency: list[int],
        running: list[int],
        *,
        looks_ahead: bool = True,
        needs_weights: bool = True,
    ) -> None:
        """Begin `unit`, and gather it if it `needs_weights`.

        Units that are not `running` become due for reduction.
        """
        if self.with_grads:
            self._end_backward_of(self.with_grads.difference(running))
        self._need = Need(urgency, (), running, [])
        kind = Kind.GATHER if needs_weights and unit not in self._taken else Kind.ENTER
        self._trace.append(step := Step(kind, unit, 0, looks_ahead))
        if not self._replay.advance_to(step):
            self._negotiate(step)
        if needs_weights:
            self._taken.add(unit)
            if not self._launcher.holds(unit) or self._launcher.needs_refill(unit):
                # Its shards have changed since the prefetch, or the user has resharded it.
                self._fetch(unit)

    def prefetch(self, unit: int) -> None:
        """Start gathering `unit`, without waiting for it."""
        if unit not in self._taken:
            self._fetch(unit)

    def bucket_filled(self, unit: int, bucket: int, may_negotiate: bool) -> None:
        """Reduce a full bucket now.

        If the schedule lacks that step, the bucket may wait for the end of its unit.
        """
        self._trace.append(step := Step(Kind.BUCKET, unit, bucket))
        if not self._replay.advance_to(step) and self._replay.is_finished and may_negotiate:
            self._negotiate(step)

    def close(self, outcome: dict[str, int]) -> dict[str, int]:
        """End the pass together with the other ranks, and update the recorded schedule.

        Return the bit masks of `outcome` and `Launcher.outcome`, ORed over all ranks.
        """
        replay = self._replay
        self._end_backward_of(set(self.with_grads))
        replay.finish()
        late = sorted(self._launcher.unreduced())
        if late and self.is_replaying and self._schedule and self._schedule.covers(self._trace):
            # These gradients came after their bucket's step, or in an earlier backward.
            self._trace = [*self._schedule.steps, *(Step(Kind.REDUCE, unit) for unit in late)]
        outcome = self._negotiation.close(outcome | {_USED_STEPS: replay.used})
        if self._schedule:
            self._record(self._schedule, outcome[_USED_STEPS])
        return outcome

    def fail(self, error: BaseException) -> None:
        """Launch the remaining steps, so that no rank hangs, and then raise `error` on all ranks."""
        self._replay.finish()
        self._meet(self._place, error=error)

    def _fits(self, schedule: Schedule) -> bool:
        return all(map(operator.eq, map(self._launcher.layout, schedule.layouts), schedule.layouts.values()))

    def _end_backward_of(self, units: set[int]) -> None:
        self._trace += [Step(Kind.REDUCE, unit) for unit in sorted(units)]
        self._replay.due |= units
        self.with_grads -= units

    def _fetch(self, unit: int) -> None:
        self._trace.append(step := Step(Kind.PREFETCH, unit, refills=self._launcher.needs_refill(unit)))
        if not self._replay.advance_to(step):
            self._negotiate(step)
        if not self._launcher.holds(unit):
            self._negotiate(step)
        self._taken.add(unit)

    def _negotiate(self, step: Step) -> None:
        self._replay.finish()
        need = self._need._replace(step=step, upcoming=self._upcoming(step))
        self._replay.due -= self._negotiation.ask(need, self._replay.due)

    def _upcoming(self, step: Step) -> list[int]:
        """Return the unit that was gathered after `step` last time, as a list of one or none."""
        steps = self._own.steps if self._own and step.looks_ahead else []
        later = steps[steps.index(step) + 1 :] if step in steps else []
        return [each.unit for each in later if each.kind == Kind.GATHER][:1]

    def _record(self, schedule: Schedule, used: int) -> None:
        if self.is_replaying:
            schedule.age(used)
        while self._negotiation.has_served:
            # One rank's trace at a time, since all must merge in one order.
            own = [] if schedule.covers(self._trace) else [len(self._trace), [list(s) for s in self._trace]]
            if not (longest := self._meet(self._place, own)):
                break
            schedule.cover([Step(*step) for step in longest[1]])
        if schedule.forget_idle() or self._negotiation.has_served:
            schedule.layouts = {step.unit: self._launcher.layout(step.unit) for step in schedule.steps}
        others = [each for each in self._schedules if each is not schedule]
        self._schedules[:] = [schedule, *others][:_KEPT_SCHEDULES]


class Replay:
    """Launches every step of a schedule in order, whatever this rank's model does, so collectives match.

    A rank advances only when it needs a unit, when a bucket fills, or when its pass ends. That keeps HSDP's
    collectives in one order with the model's own, on every rank.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        held: Collection[int],
        unfilled: Collection[int],
        launcher: Launcher,
        taken: Taken,
    ) -> None:
        """Prepare to replay `steps`. The units in `held` skip their first gather, since all ranks have them.

        Those in `unfilled` gather their shards from the replicas early (see `shard_over_replicas`).
        """
        self.position = 0
        self.used = 0
        """A bit for each step that this rank had a use for."""
        self.ahead: int | None = None
        """The unit that was prefetched for a later step. Its weights must stay until then."""
        self.due: set[int] = set()
        """The units whose backward has ended on this rank since they were last reduced."""
        self._steps, self._launcher, self._taken = steps, launcher, taken
        self._unlaunched: list[int] = []
        """The indices in `steps` of the gathers that are still to be launched, last first."""
        self._ahead_at = -1
        self.is_finished = not steps
        first_gather_is_spared = set(held)
        for at, step in enumerate(steps):
            if step.kind in _GATHERS and step.unit in first_gather_is_spared and not step.refills:
                first_gather_is_spared.remove(step.unit)
            elif step.kind in _GATHERS:
                self._unlaunched.append(at)
        gathered = dict.fromkeys(steps[at].unit for at in self._unlaunched) if unfilled else ()
        self._unfilled = (unit for unit in gathered if unit in unfilled)
        self._unlaunched.reverse()

    def advance_to(self, step: Step) -> bool:
        """Launch the steps up to and including the next `step`.

        If there is none, launch nothing and return False.
        """
        try:
            target = self._steps.index(step, self.position)
        except ValueError:
            return False
        if step.kind == Kind.BUCKET and any(
            s.kind < Kind.BUCKET for s in self._steps[self.position : target]
        ):
            # That step belongs to a later run of the unit, and this rank may need the gathers that lie
            # between.
            return False
        while self.position < target:
            self._run(mine=False)
        self._run(mine=True)
        return True

    def finish(self) -> None:
        """Launch the steps that are left."""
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
            self._gather(self._steps[self._unlaunched.pop()].unit, step.refills)
        if step.kind != Kind.PREFETCH:
            launcher.begin_unit()
        upcoming = self._choose_ahead() if step.looks_ahead and self.ahead is None else None
        # Resharding and waiting both free memory, so they come before the prefetch, which can then reuse it.
        if not mine:
            self._taken.pass_by(step.unit, keep=step.unit == self.ahead)
        elif step.kind == Kind.GATHER:
            launcher.wait(step.unit)
        # A unit that runs twice in a row simply keeps its weights.
        if upcoming is not None and (upcoming, Kind.GATHER) != (step.unit, step.kind):
            self._gather(upcoming)

    def _gather(self, unit: int, refill: bool = False) -> None:
        for later in islice(self._unfilled, _FILLS_FOR_EACH_GATHER):
            self._launcher.fill_ahead(later)
        self._launcher.gather(unit, refill)

    def _choose_ahead(self) -> int | None:
        if self._unlaunched and self._steps[self._unlaunched[-1]].kind == Kind.GATHER:
            self._ahead_at = self._unlaunched.pop()
            self.ahead = self._steps[self._ahead_at].unit
        return self.ahead
