"""One forward or backward on one rank: an opening meeting, a replay, and a closing meeting.

The closing meeting begins for a rank as soon as it needs what the rest of the schedule lacks, and lasts until
no rank needs anything. So without a schedule, all of a pass is negotiated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hyper_parallel.hsdp.schedule.negotiate import Need, Negotiation
from hyper_parallel.hsdp.schedule.record import Schedule
from hyper_parallel.hsdp.schedule.replay import Replay
from hyper_parallel.hsdp.schedule.steps import Kind, Launcher, Meeting, Step
from hyper_parallel.hsdp.schedule.taken import Taken

_KEPT_SCHEDULES = 8
_USED_STEPS = "steps"


class _Opening(NamedTuple):
    purpose: str | None
    number: int | None
    """Of the schedule that fits this rank's settings."""
    signatures: dict[str, str] | None
    """None forbids a replay."""
    held: list[int]
    pieces: list[int]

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
        )


class Pass:
    def __init__(
        self,
        place: str,
        ending: str,
        purpose: str,
        schedules: list[Schedule],
        launcher: Launcher,
        meet: Meeting,
    ) -> None:
        """Hold the opening meeting. All raise unless they name one `place`. Later meetings are at `ending`.

        `schedules` are the root's, the latest first. Ranks whose `purpose` differs negotiate.
        """
        self._place, self._schedules, self._launcher, self._meet = ending, schedules, launcher, meet
        self._own = next((each for each in schedules if each.purpose == purpose and self._fits(each)), None)
        units = self._own.layouts if self._own else {}
        signatures = launcher.signatures(units) if all(map(launcher.allows_replay, units)) else None
        number = self._own.number if self._own else None
        own = _Opening(purpose, number, signatures, launcher.held(), launcher.pieces())
        agreed = _Opening(*meet(place, own, _Opening.combine))
        launcher.agree_on_pieces(agreed.pieces)

        self._schedule = self._own if agreed.purpose and agreed.number is not None else None
        self.is_replaying = self._schedule is not None and agreed.signatures is not None
        if agreed.purpose and not self._schedule:
            self._schedule = Schedule(purpose, 1 + max((each.number for each in schedules), default=0))
        steps = self._schedule.steps if self._schedule and self.is_replaying else []
        self._taken = Taken(launcher)
        self._replay = Replay(steps, agreed.held, launcher, self._taken)
        self._negotiation = Negotiation(
            self._place, units if self.is_replaying else (), launcher, self._taken, meet
        )
        self._trace: list[Step] = []
        """This rank's own steps, as they would be if it were alone."""
        self._with_grads: set[int] = set()
        self._need = Need([-1], (), [], [])

    @property
    def position(self) -> int:
        return self._replay.position

    def is_prefetched(self, unit: int) -> bool:
        """Whether a later step counts on the unit's weights being here."""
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
        """`unit` begins. The backward of any unit but those `running` is over."""
        self._end_backward_of(self._with_grads.difference(running))
        self._need = Need(urgency, (), running, [])
        kind = Kind.GATHER if needs_weights and unit not in self._taken else Kind.ENTER
        self._take(Step(kind, unit, 0, looks_ahead))
        if needs_weights:
            self._taken.add(unit)
            if not self._launcher.holds(unit):
                # Its shards have changed since the prefetch, or the user has resharded it.
                self._fetch(unit)

    def prefetch(self, unit: int) -> None:
        """Have `unit` gathered, without waiting for it."""
        if unit not in self._taken:
            self._fetch(unit)

    def grad_arrived(self, unit: int) -> None:
        self._with_grads.add(unit)

    def bucket_filled(self, unit: int, bucket: int, may_negotiate: bool) -> None:
        """A bucket that the schedule lacks goes with the rest of its unit."""
        self._trace.append(step := Step(Kind.BUCKET, unit, bucket))
        if not self._replay.advance_to(step) and self._replay.is_finished and may_negotiate:
            self._negotiate(step)

    def close(self, outcome: dict[str, int]) -> dict[str, int]:
        """Hold the closing meeting, and record. Returns the OR of all ranks' and launchers' outcomes."""
        replay = self._replay
        self._end_backward_of(set(self._with_grads))
        replay.finish()
        late = sorted(self._launcher.unreduced())
        if late and self.is_replaying and self._schedule and self._schedule.covers(self._trace):
            # They came after their bucket's step, or in an earlier backward.
            self._trace = [*self._schedule.steps, *(Step(Kind.REDUCE, unit) for unit in late)]
        outcome = self._negotiation.close(outcome | {_USED_STEPS: replay.used})
        if self._schedule:
            self._record(self._schedule, outcome[_USED_STEPS])
        return outcome

    def fail(self, error: BaseException) -> None:
        """Launch the rest, so that nobody is left in a collective. The others then raise at the meeting."""
        self._replay.finish()
        self._meet(self._place, error=error)

    def _fits(self, schedule: Schedule) -> bool:
        return all(self._launcher.layout(unit) == layout for unit, layout in schedule.layouts.items())

    def _end_backward_of(self, units: set[int]) -> None:
        self._trace += [Step(Kind.REDUCE, unit) for unit in sorted(units)]
        self._replay.due |= units
        self._with_grads -= units

    def _fetch(self, unit: int) -> None:
        self._take(step := Step(Kind.PREFETCH, unit))
        if not self._launcher.holds(unit):
            self._negotiate(step)
        self._taken.add(unit)

    def _take(self, step: Step) -> None:
        self._trace.append(step)
        if not self._replay.advance_to(step):
            self._negotiate(step)

    def _negotiate(self, step: Step) -> None:
        self._replay.finish()
        need = self._need._replace(step=step, upcoming=self._upcoming(step))
        self._replay.due -= self._negotiation.ask(need, self._replay.due)

    def _upcoming(self, step: Step) -> list[int]:
        """The unit that was gathered after `step` last time."""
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
