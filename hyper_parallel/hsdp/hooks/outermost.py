"""The outermost forward that is under way in a scope, and its pass."""

from __future__ import annotations

from contextlib import suppress

import torch

from hyper_parallel.hsdp.hooks import held
from hyper_parallel.hsdp.hooks.call import ForwardCall
from hyper_parallel.hsdp.state import HSDPState, finish_gathers
from hyper_parallel.hsdp.unit_pass import PATIENCE_AFTER_FAILURE, UnitPass


class Forward:
    """Its pass opens when it first needs other ranks, which an evaluation on kept weights never does."""

    def __init__(self, root: HSDPState) -> None:
        self.root, self.scope = root, root._root_scope
        self.stack: list[ForwardCall] = []
        self.current_pass: UnitPass | None = None
        self._training = torch.is_grad_enabled()
        self._passes = 0
        self._is_expected = not self._may_run_alone
        """The other ranks are on their way to an opening meeting."""
        self._ran: set[HSDPState] = set()
        self._prefetched: set[HSDPState] = set()
        """To be freed at the end, unless they run before."""
        held.begin_forward(root, self._training)
        root._registry.forwards.append(self)

    @staticmethod
    def around(state: HSDPState) -> Forward | None:
        """The forward that `state` runs within. A unit on other ranks is the root of one of its own."""
        return next(
            (each for each in reversed(state._registry.forwards) if each.scope.covers(state._scope)), None
        )

    @property
    def clock(self) -> list[int]:
        return self.current_pass.clock if self.current_pass else [self.scope.agreement.meetings, 0]

    def is_prefetched(self, state: HSDPState) -> bool:
        return self.current_pass is not None and self.current_pass.is_prefetched(state)

    def unshard(self, state: HSDPState) -> None:
        state._is_held &= self.root._holds_inner
        if not self._passes and self._can_run_alone(state):
            return
        current, explicit = self._open_pass(), state._settings.forward_prefetch
        self._ran.add(state)
        current.unshard(state, [-1, -state._place], [], looks_ahead=not explicit)

    def prefetch_for(self, state: HSDPState) -> None:
        """What the running `state` has in its list."""
        for other in state._settings.forward_prefetch if self.current_pass else ():
            other._refresh()
            if self._open_pass().prefetch_listed(other) and (len(self.stack) > 1 or other in state._inner):
                self._prefetched.add(other)

    def close(self, has_backward: bool) -> bool:
        """Returns whether the forward has a backward on any rank."""
        if not self._passes:
            return has_backward
        current = self._open_pass()
        for state in self.root._inner if self._may_run_alone else ():
            # The next forward may run alone, and need any of these.
            is_kept = state._settings.reshard_after_forward is False and state._is_within(current.scope)
            if is_kept and state not in self._ran and current.launcher.can_launch(state):
                current.prefetch(state._id)
                self._ran.add(state)
        return self._close_pass(has_backward)

    def interrupt(self) -> None:
        """For a backward that is a pass of its own."""
        if self.current_pass is not None:
            self._close_pass(False)
            self._is_expected = True

    def fail(self, error: BaseException) -> None:
        if self._is_expected:
            with suppress(Exception), self.scope.agreement.waiting_at_most(PATIENCE_AFTER_FAILURE):
                self._open_pass()
        if self.current_pass is not None:
            self.current_pass.fail(error)
            self._ran |= self.current_pass.launcher.passed_by
        self._training = False

    def end(self) -> None:
        self.root._registry.forwards.remove(self)
        for state in self._ran:
            state._end_forward_pass(self._training)
        for state in self._prefetched - self._ran:
            state._free()
        if self._passes:
            finish_gathers(self.root._registry)

    @property
    def _may_run_alone(self) -> bool:
        return not self._training and self.root._settings.reshard_after_forward is False

    def _can_run_alone(self, state: HSDPState) -> bool:
        if self._training or not state._can_run_alone():
            return False
        # Ranks may run different units, so all must know beforehand whether any will need the others.
        return state is not self.root or all(unit._can_run_alone() for unit in _evaluated_within(state) or ())

    def _open_pass(self) -> UnitPass:
        if self.current_pass is None:
            purpose = _purpose(self._training, self._passes)
            self._passes, self._is_expected = self._passes + 1, False
            self.current_pass = UnitPass(self.root, purpose, is_backward=False, training=self._training)
        return self.current_pass

    def _close_pass(self, flag: bool) -> bool:
        assert self.current_pass is not None
        flag, _ = self.current_pass.close(flag)
        self._ran |= self.current_pass.launcher.passed_by
        self.current_pass = None
        return flag


class NeedsOtherRanks:
    """True unless each of `roots` could evaluate right now without them, on weights that are kept."""

    def __init__(self, roots: list[HSDPState]) -> None:
        self._roots = [root for root in roots if max(map(len, root._root_scope.ranks)) > 1]

    def __bool__(self) -> bool:
        units = (unit for root in self._roots for unit in (root, *(_evaluated_within(root) or root._inner)))
        return not all(unit._can_run_alone() for unit in units)


def _purpose(training: bool, passes: int) -> str:
    return f"forward {training} {passes}"


def _evaluated_within(root: HSDPState) -> list[HSDPState] | None:
    """The units that any rank has lately run in an evaluation of `root`. None before the first."""
    latest = next((each for each in root._schedules if each.purpose.endswith(_purpose(False, 0))), None)
    return root._registry.alive(latest.layouts) if latest else None
