"""The schedule without tensors or processes. Whatever ranks need, all launch alike, and each is served."""

import functools
import json
import random
import threading
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hyper_parallel.hsdp.schedule.record import FORGET_AFTER, Schedule
from hyper_parallel.hsdp.schedule.replay import Pass
from hyper_parallel.hsdp.schedule.steps import Kind, Step

UNITS = 6
_PATIENCE = 20


class Failed(Exception):
    pass


class Job:
    """Threads as ranks. A meeting blocks until all are there, and a wait until all have launched."""

    def __init__(self, size, kept=()):
        self.ranks = [Rank(self, kept) for _ in range(size)]
        self.barrier, self.told = threading.Barrier(size, timeout=_PATIENCE), {}
        self.progress = threading.Condition()

    def run(self, programs):
        errors = []

        def run_one(rank, program):
            try:
                rank.run(program)
            except BaseException as error:
                errors.append(error)
                self.barrier.abort()

        threads = [
            threading.Thread(target=run_one, args=pair) for pair in zip(self.ranks, programs, strict=True)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        first = self.ranks[0]
        for rank in self.ranks:
            assert rank.launches == first.launches
            assert rank.has_failed == any("raise" in program for program in programs)
            assert [each.steps for each in rank.schedules] == [each.steps for each in first.schedules]
        return first


class Rank:
    """A `Launcher` whose weights are a set and whose gradients are the buckets that hold any."""

    def __init__(self, job, kept):
        self.job, self.kept, self.schedules, self.freed = job, set(kept), [], Counter()
        self.gathered, self.running, self.grads, self.sent_early = {}, [], {}, {}
        self.launches, self.meetings, self.has_failed, self.most_gathered = [], 0, False, 0
        self.changed, self.to_fill, self.stale = set(range(UNITS)), set(), set()

    def run(self, program):
        """Each item is (unit, its inner units, the buckets that get a gradient, units to prefetch).

        A number is a unit whose parameters this rank changes, which outdates its working copy.
        """
        self.job.barrier.wait()
        self.launches, self.meetings, self.has_failed, self.most_gathered = [], 0, False, 0
        self.gathered = dict.fromkeys(self.gathered, 0)
        self.current = Pass("opening", "closing", "test", self.schedules, self, self.meet)
        try:
            for at, item in enumerate(program):
                if item == "raise":
                    self.current.fail(Failed())
                if isinstance(item, int):
                    self.changed.add(item)
                    self.stale.add(item)
                    continue
                self._run_unit(*item, urgency=[-at])
            self.current.close({})
            assert not self.grads, "a gradient was never reduced"
        except Failed:
            self.has_failed, self.running, self.grads, self.sent_early = True, [], {}, {}
        self.gathered = {unit: 0 for unit in self.gathered if unit in self.kept}

    def _run_unit(self, unit, inner, buckets, prefetched, urgency):
        self.current.unshard(unit, urgency, [*self.running, unit], looks_ahead=not prefetched)
        self.wait(unit)
        assert unit not in self.stale or unit in self.running, "a unit runs on outdated weights"
        self.running.append(unit)
        for other in prefetched:
            self.current.prefetch(other)
        for other in inner:
            self._run_unit(other, (), buckets, (), urgency)
        assert all(each in self.gathered for each in self.running), "weights were freed while in use"
        for bucket in buckets:
            self.grads.setdefault(unit, set()).add(bucket)
            self.current.with_grads.add(unit)
            if bucket:
                self.current.bucket_filled(unit, bucket, may_negotiate=True)
        self.running.pop()
        self.pass_by(unit, self.current.is_prefetched(unit))

    def meet(self, place, facts=None, combine=max, *, error=None, doing=""):
        job = self.job
        self.meetings += 1
        job.told[self] = json.dumps([place, facts, error is not None, len(self.launches)])
        job.barrier.wait()
        places, all_facts, failures, launched = zip(*map(json.loads, job.told.values()), strict=True)
        job.barrier.wait()
        assert len(set(places)) == len(set(launched)) == 1
        if any(failures):
            raise Failed
        # Ranks fold in different orders, and see some facts twice.
        order = random.Random(id(self)).sample(all_facts, len(all_facts))
        return json.loads(json.dumps(functools.reduce(combine, [*order, order[0]])))

    def _launch(self, *what):
        with self.job.progress:
            self.launches.append(what)
            self.job.progress.notify_all()

    def fill_ahead(self, unit):
        if unit in self.to_fill:
            self._launch("fill", unit)
            self.to_fill.discard(unit)
            self.changed.discard(unit)

    def unfilled(self):
        return sorted(self.changed)

    def agree_on_unfilled(self, units):
        self.to_fill = set(units)

    def needs_refill(self, unit):
        return unit in self.changed and unit not in self.to_fill and unit not in self.running

    def gather(self, unit, refill=False):
        self.to_fill |= {unit} if refill else set()
        self.fill_ahead(unit)
        self.stale = self.stale - {unit} | self.changed & {unit}
        self._launch("gather", unit)
        self.gathered[unit] = len(self.launches)
        self.most_gathered = max(self.most_gathered, len(self.gathered))

    def reduce(self, unit, bucket, also=0):
        self._launch("reduce", unit, bucket)
        if bucket is None:
            left = self.grads.pop(unit, set()) & self.sent_early.pop(unit, set())
        else:
            self.sent_early.setdefault(unit, set()).add(bucket)
            left = self.grads.pop(unit, set()) - {bucket}
        # A unit whose buckets have all gone early still has its all-reduce to come.
        if left or bucket is not None:
            self.grads[unit] = left

    def wait(self, unit):
        with self.job.progress:
            has_arrived = lambda: all(len(r.launches) >= self.gathered[unit] for r in self.job.ranks)  # noqa: E731
            assert self.job.progress.wait_for(has_arrived, _PATIENCE), "a hang"

    def pass_by(self, unit, keep):
        if unit in self.kept or unit in self.running:
            return
        self.freed[unit] += 1
        if unit in self.gathered and not keep:
            self.wait(unit)
            del self.gathered[unit]

    def begin_unit(self):
        self._launch("stage")

    def drain(self):
        self._launch("drain")

    def compare(self, unit):
        self.meet(f"comparison of {unit}", 0)

    def holds(self, unit):
        return unit in self.gathered and (unit not in self.stale or unit in self.running)

    def times_freed(self, unit):
        return self.freed[unit]

    def held(self):
        return list(filter(self.holds, self.gathered))

    def unreduced(self):
        return dict.fromkeys(self.grads, 1)

    def has_unreduced(self, unit):
        return unit in self.grads

    def signatures(self, units):
        return {"mesh": str(sorted(units))}

    def pieces(self):
        return []

    def outcome(self):
        return {}

    agree_on_pieces = layout = describe = lambda self, _: None
    allows_replay = lambda self, unit: True  # noqa: E731


units = st.integers(0, UNITS - 1)
few_units = st.lists(units, max_size=2)
items = st.tuples(units, few_units, st.lists(st.integers(0, 2), max_size=3), st.just([]) | few_units)
programs = st.lists(items, max_size=6)
seeded = settings(max_examples=60, deadline=None, derandomize=True, phases=[Phase.generate])


def passes_of(program):
    return st.integers(1, 4).flatmap(
        lambda size: st.lists(st.lists(program, min_size=size, max_size=size), min_size=1, max_size=4)
    )


@seeded
@given(passes_of(st.lists(items | items | items | st.just("raise"), max_size=6)), st.sets(units))
def test_all_ranks_launch_the_same_and_each_gets_what_it_needs(passes, kept):
    job = Job(len(passes[0]), kept)
    for each in [*passes, *passes]:
        job.run(each)


@seeded
@given(passes_of(st.lists(items | units, max_size=6)), st.sets(units))
def test_working_copies_are_filled_alike_and_again_when_any_rank_changes_a_unit(passes, kept):
    job = Job(len(passes[0]), kept)
    for each in [*passes, *passes, *passes]:
        job.run(each)


@seeded
@given(passes_of(programs), st.sets(units))
def test_whatever_came_before_a_pass_that_repeats_soon_needs_two_meetings(passes, kept):
    job = Job(len(passes[0]), kept)
    meetings = [job.run(each).meetings for each in [*passes, *[passes[-1]] * (FORGET_AFTER + 4)]]
    assert meetings[-1] == 2


@seeded
@given(passes_of(st.lists(st.tuples(units, few_units, st.just([]), st.just([])), max_size=6)), st.sets(units))
def test_forwards_that_take_turns_need_two_meetings_each_from_their_second_turn_on(passes, kept):
    job = Job(len(passes[0]), kept)
    meetings = [[job.run(each).meetings for each in passes] for _ in range(5)]
    assert meetings[1:] == [[2] * len(passes)] * 4


def plain(*order):
    return [(unit, (), [0], ()) for unit in order]


def gathers(rank):
    return [what[1] for what in rank.launches if what[0] == "gather"]


def test_a_rank_that_skips_units_frees_them_and_no_unit_is_gathered_twice():
    job = Job(3)
    for _ in range(2):
        job.run([plain(0, 1, 2, 3, 4, 5), plain(0, 5), plain(1, 3)])
    assert gathers(job.ranks[0]) == [0, 1, 2, 3, 4, 5]
    assert [rank.most_gathered for rank in job.ranks] == [2, 2, 2]


def test_what_one_rank_newly_runs_is_put_in_its_place_and_later_forgotten():
    job = Job(2)
    job.run([plain(0, 1, 4, 5)] * 2)
    job.run([plain(0, 1, 4, 5), plain(0, 1, 2, 4, 5)])
    job.run([plain(0, 1, 3, 4, 5), plain(0, 1, 4, 5)])
    seen = [gathers(job.run([plain(0, 1, 4, 5)] * 2)) for _ in range(FORGET_AFTER + 1)]
    assert seen[0] == [0, 1, 2, 3, 4, 5] and seen[-1] == [0, 1, 4, 5]


@pytest.mark.parametrize(("kept", "expected"), [((), [0, 1, 0]), ((0, 1), [])])
def test_weights_that_are_still_here_are_not_gathered_again(kept, expected):
    job = Job(2, kept)
    assert [gathers(job.run([plain(0, 0, 0, 1, 0)] * 2)) for _ in range(2)][1] == expected


@given(st.lists(st.lists(units, max_size=12), max_size=5))
@seeded
def test_a_schedule_goes_on_covering_each_trace_that_it_was_given(traces):
    schedule, traces = Schedule("test", 0), [[Step(Kind.GATHER, unit) for unit in trace] for trace in traces]
    for trace in traces:
        schedule.cover(trace)
    assert all(map(schedule.covers, traces)) and len(schedule.steps) <= sum(map(len, traces))
