"""A pass over real units: a schedule's `Pass`, with what must happen when it ends, well or badly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import nn

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import outside_autograd, profiled
from hyper_parallel.hsdp.launcher import UnitLauncher
from hyper_parallel.hsdp.schedule.passes import Pass
from hyper_parallel.hsdp.state import HSDPState

PATIENCE_AFTER_FAILURE = timedelta(seconds=10)
"""For each wait of a rank that has raised. The others may be stuck in a collective of the model's own."""
_ADVICE = (
    " If only some ranks ran a unit, and the model has collectives of its own, ranks may be waiting in two "
    "places. set_schedule_replay(False) on the root makes them meet at every unit."
)


class UnitPass:
    def __init__(self, root: HSDPState, purpose: str, is_backward: bool, training: bool) -> None:
        """Hold the opening meeting, over all ranks of `root` and of the units within it."""
        self.scope = root._root_scope
        self.launcher = UnitLauncher(root._registry, self.scope, is_backward, training)
        self._scopes = [scope for scope in root._registry.scopes.values() if self.scope.covers(scope)]
        self._failure: str | None = None
        for scope in self._scopes:
            if scope is not self.scope and scope.agreement.has_unchecked:
                scope.agreement.meet("the start of a pass")
        # Ranks may well enter a backward through different roots.
        place = "backward" if is_backward else f"the first all-gather of {root} in forward"
        ending = "the end of backward" if is_backward else f"the end of the forward of {root}"
        meet = _profiled_meeting(self.scope.agreement.meet, root._name)
        self._pass = Pass(place, ending, f"{root._id} {purpose}", root._schedules, self.launcher, meet)
        self.scope.open_pass = self
        for scope in self._scopes:
            scope.agreement.advice = _ADVICE * self._pass.is_replaying

    @property
    def clock(self) -> list[int]:
        """Grows as a pass goes on, alike on ranks that are at the same step."""
        return [self.scope.agreement.meetings, self._pass.position]

    def is_prefetched(self, state: HSDPState) -> bool:
        return self._pass.is_prefetched(state._id)

    def unshard(self, state: HSDPState, urgency: list[int], running: list[int], **how: bool) -> None:
        with self._in_common():
            self._pass.unshard(state._id, urgency, running, **how)

    def prefetch(self, unit: int) -> None:
        with self._in_common():
            self._pass.prefetch(unit)

    def prefetch_listed(self, state: HSDPState) -> bool:
        """For a prefetch list. False if the unit has other ranks, and so is no part of this pass."""
        if is_ours := state._is_within(self.scope):
            self.prefetch(state._id)
        else:
            state.prefetch()
        return is_ours

    def grad_arrived(self, state: HSDPState) -> None:
        self._pass.grad_arrived(state._id)

    def bucket_filled(self, state: HSDPState, bucket: int, may_negotiate: bool) -> None:
        with self._in_common():
            self._pass.bucket_filled(state._id, bucket, may_negotiate)

    def close(self, flag: bool = False) -> tuple[bool, list[nn.Parameter]]:
        """Hold the closing meeting. Returns whether any rank has `flag`, and who has received a gradient."""
        with self._in_common():
            outcome = self._pass.close({"flag": flag})
            received = self.launcher.attach_grads(outcome)
        self._end("it has ended")
        return bool(outcome["flag"]), received

    def fail(self, error: BaseException) -> None:
        """This rank has raised. Leave no other in a collective, and have them all raise too."""
        if self._failure is None:
            with suppress(Exception), self._impatient():
                self._pass.fail(error)
        self._end(f"{type(error).__name__}: {error}")
        with suppress(Exception), outside_autograd():
            self.scope.reducer.abandon()

    def _end(self, reason: str) -> None:
        self._failure = self._failure or reason
        if self.scope.open_pass is self:
            self.scope.open_pass = None
        for scope in self._scopes:
            scope.agreement.advice = ""

    @contextmanager
    def _in_common(self) -> Iterator[None]:
        """What raises in here has raised on all ranks, or else has left them out of step for good."""
        if self._failure is not None:
            raise RuntimeError(f"This pass cannot go on, after {self._failure}")
        try:
            yield
        except Exception as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            with self.scope.agreement.in_step("a pass"):
                raise

    @contextmanager
    def _impatient(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.scope.agreement.waiting_at_most(PATIENCE_AFTER_FAILURE))
            # Elsewhere, a wait for a collective does not block the host.
            states = [
                s for s in self.launcher.units.values() if s and s._registry.context.device.type == "cpu"
            ]
            for group in {group for state in states for group in state._process_groups}:
                before = compat.group_timeout(group)
                group.set_timeout(min(before, PATIENCE_AFTER_FAILURE))
                stack.callback(group.set_timeout, before)
            yield


def _profiled_meeting(meet: Any, root: str) -> Any:
    def profiled_meet(*args: Any, **kwargs: Any) -> Any:
        with profiled("meeting", root):
            return meet(*args, **kwargs)

    return profiled_meet
