"""Carrying out one pass of a schedule on this rank's units, and winding it down after an exception."""

from __future__ import annotations

import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.all_gather import Piece
from hyper_parallel.hsdp.comm.context import outside_autograd, profiled
from hyper_parallel.hsdp.comm.reduce import ReduceSettings
from hyper_parallel.hsdp.param_group import GATHERING, ParamGroup, finish_gathers
from hyper_parallel.hsdp.registry import Scope
from hyper_parallel.hsdp.schedule.negotiate import either_masks
from hyper_parallel.hsdp.schedule.record import Schedule
from hyper_parallel.hsdp.schedule.replay import Pass
from hyper_parallel.hsdp.schedule.steps import Kind, Step

PATIENCE_AFTER_FAILURE = timedelta(seconds=10)
"""The timeout of each wait on a rank that has raised. Others may be stuck in the model's own collective."""
_ADVICE = (
    " If only some ranks ran a unit, and the model has collectives of its own, ranks may be waiting in two "
    "places. set_schedule_replay(False) on the root makes them meet at every unit."
)
_MOST_NEIGHBOURS = 2**24


class UnitPass:
    """One forward or backward over a model's units, between two host barriers (`Agreement.meet`).

    Steps that involve other ranks run within `with unit_pass as steps`. An error there has been raised on all
    ranks, or else has left their collectives mismatched for good.
    """

    def __init__(self, launcher: UnitLauncher, purpose: str, schedules: list[Schedule]) -> None:
        """Start the pass. This waits until all its ranks have started it too."""
        self.launcher, self.scope, root = launcher, launcher.scope, launcher.root
        self._open, self._failure = _open_passes(), ""
        self._threads = (launcher.thread, threading.get_ident())
        if any(other.scope is self.scope for other in self._open):
            raise RuntimeError(
                f"{root} was run while another thread's model was in a forward or backward on the same "
                "process group. Give each thread's model a mesh with process groups of its own."
            )
        self._scopes = list(dict.fromkeys([self.scope, *(group.scope for group in launcher.groups)]))
        for scope in self._scopes[1:]:
            if scope.agreement.has_unchecked and self.scope.covers(scope):
                scope.agreement.meet("the start of a pass")
        # Ranks may well enter a backward through different roots.
        place = "backward" if launcher.is_backward else f"the first all-gather of {root} in forward"
        ending = "the end of backward" if launcher.is_backward else f"the end of the forward of {root}"
        self.steps = Pass(place, ending, f"{root.id} {purpose}", schedules, launcher, launcher.meet)
        self._open.append(self)
        for scope in self._scopes:
            scope.agreement.advice = _ADVICE * self.steps.is_replaying

    def __enter__(self) -> Pass:
        if self._failure:
            raise RuntimeError(f"This forward or backward cannot go on, after {self._failure}")
        return self.steps

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._failure = f"{type(error).__name__}: {error}"
            if not isinstance(error, Exception):
                self.scope.agreement.fall_out_of_step(error, "a pass")

    def orders(self, group: ParamGroup) -> bool:
        """Whether a gather of `group` that the caller asks for now must become a step of this pass."""
        is_within = group.root_id == self.launcher.root.root_id or threading.get_ident() in self._threads
        return self.scope.covers(group.scope) and (is_within or group.scope is self.scope)

    def prefetch_listed(self, group: ParamGroup) -> bool:
        """Prefetch a unit that the user listed.

        Return False if it lies on other ranks, and so was no step of this pass.
        """
        if not self.scope.covers(group.scope):
            prefetch(group)
            return False
        with self as steps:
            steps.prefetch(group.id)
        return True

    def close(self, flag: bool = False) -> tuple[bool, list[nn.Parameter]]:
        """End the pass together with the other ranks.

        Return whether any rank set `flag`, and the parameters that got a gradient.
        """
        with self as steps:
            outcome = steps.close({"flag": flag})
            received = self.launcher.attach_grads(outcome)
        self._end("it has ended")
        return bool(outcome["flag"]), received

    def fail(self, error: BaseException, spoiled: Collection[int] = ()) -> Collection[int]:
        """Launch the rest of the schedule after `error`, so that no rank hangs, and make all raise.

        `spoiled` are the ids of the root units whose gradients are incomplete on this rank. Return their
        union over all ranks. Other models still get the gradients that were reduced.
        """
        launcher = self.launcher
        if not self._failure:
            with suppress(Exception), self._impatient():
                self.steps.fail(error)
        self._end(f"{type(error).__name__}: {error}")
        if launcher.is_backward:
            with suppress(Exception), self._impatient(), outside_autograd():
                own = [list(spoiled), {mesh: hex(bits) for mesh, bits in launcher.outcome().items()}]
                spoiled, used = launcher.meet("the end of a failed backward", own, _combine_failures)
                self.scope.reducer.drain()
                launcher.attach_grads({mesh: int(bits, 16) for mesh, bits in used.items()}, spoiled)
        with suppress(Exception), outside_autograd():
            self.scope.reducer.abandon()
        return spoiled

    def _end(self, reason: str) -> None:
        self._failure = self._failure or reason
        if self in self._open:
            self._open.remove(self)
        for scope in self._scopes:
            scope.agreement.advice = ""

    @contextmanager
    def _impatient(self) -> Iterator[None]:
        """Shorten the timeouts of meetings and collectives to `PATIENCE_AFTER_FAILURE` in this context."""
        with ExitStack() as stack:
            stack.enter_context(self.scope.agreement.waiting_at_most(PATIENCE_AFTER_FAILURE))
            # Only on the CPU does a wait for a collective block the host.
            units = (
                filter(None, self.launcher.units.values()) if self.scope.context.device.type == "cpu" else ()
            )
            for group in {group for unit in units for group in unit.process_groups}:
                before = compat.group_timeout(group)
                group.set_timeout(min(before, PATIENCE_AFTER_FAILURE))
                stack.callback(group.set_timeout, before)
            yield


class UnitLauncher:
    """Carries out one pass's steps on this rank's units. `schedule.steps.Launcher` documents the methods."""

    def __init__(
        self, groups: Sequence[ParamGroup], scope: Scope, thread: int, is_backward: bool, training: bool
    ) -> None:
        """Prepare a pass over `groups`, which are the units of a model with the root first."""
        self.groups, self.root = groups, groups[0]
        self.scope, self.thread, self.is_backward = scope, thread, is_backward
        self.units: dict[int, ParamGroup | None] = {}
        """The units that the pass has asked about. None stands for one that is not this rank's."""
        self.passed_by: set[ParamGroup] = set()
        self._registry, self._training = self.root.registry, training
        self._settings: dict[int, ReduceSettings] = {}
        self._is_sound: dict[int, bool] = {}
        self._pieces: dict[int, Piece] = {}
        self._unfilled: set[int] = set()
        self._reduced: dict[int, ParamGroup] = {}

    def meet(self, *args: Any, **kwargs: Any) -> Any:
        with profiled("meeting", self.root.name):
            return self.scope.agreement.meet(*args, **kwargs)

    def gather(self, unit: int, refill: bool = False) -> None:
        if group := self._find(unit):
            if refill or unit in self._unfilled:
                self._unfilled.discard(unit)
                group.start_fill()
            group.start_gather(self._pieces.pop(unit, None))

    def fill_ahead(self, unit: int) -> None:
        group = self._find(unit)
        if group and unit in self._unfilled and not group.all_gather.working_copy.is_offloaded:
            self._unfilled.discard(unit)
            group.start_fill()

    def reduce(self, unit: int, bucket: int | None, also: int = 0) -> None:
        if group := self._find(unit):
            self._reduced[unit] = group
            group.reduce_grads(bucket, also, self.reduce_settings(group), self.scope.reducer)

    def begin_unit(self) -> None:
        if self.is_backward:
            self.scope.reducer.begin_unit()

    def drain(self) -> None:
        if self.is_backward:
            with outside_autograd():
                self.scope.reducer.drain(may_linger=not self.root.settings.is_last_backward)

    def compare(self, unit: int) -> None:
        group, agreement = self._find(unit), self.scope.agreement
        if self.is_backward:
            # The garbage collector frees a deleted model at another moment on each rank.
            name = None if unit in self._registry.units else self._registry.scope_names.get(unit)
            deleted = agreement.meet("the search for a unit", {name: 1} if name else {}, dict.__or__)
            if group and group.scope.name in deleted:
                group.discard_grads()
                group = self.units[unit] = None
        with agreement.all_or_none("the check of a unit"):
            if group:
                self.reduce_settings(group) if self.is_backward else group.refresh()
        with agreement.all_or_none("the comparison of a unit"):
            if group:
                lines = [f"{param.name} as {param.local.dtype}" for param in group.params]
                lines.append(f"set_custom_all_gather({group.settings.all_gather})")
                group.scope.agreement.require_same(group.label, lines)
            if group and self.is_backward:
                group.require_same_reduction(self.reduce_settings(group))

    def unfilled(self) -> list[int]:
        groups = [g for g in self._registry.alive() if g.has_working_copy and self.scope.covers(g.scope)]
        if self.is_backward or not groups:
            return [group.id for group in groups if not group.is_copy_current()]
        # A write through `.data` leaves no trace, so a forward reuses a copy only where none is expected.
        is_amid_step = self.root.settings.are_weights_fixed or any(g.grads.is_holding for g in self.groups)
        reusable = {
            group
            for group in self.groups
            if not group.all_gather.working_copy.is_for_backward_only
            and (is_amid_step or group.is_fresh())
            and group.is_copy_current()
        }
        return [group.id for group in groups if group not in reusable]

    def agree_on_unfilled(self, units: list[int]) -> None:
        self._unfilled = set(units)
        for group in self.groups if units else ():
            if group.id in self._unfilled:
                # If this pass does not fill the copy, a later pass must still see that it is stale.
                group.expire_working_copy()

    def needs_refill(self, unit: int) -> bool:
        group = self._find(unit)
        if group is None or not group.has_working_copy or group.running or unit in self._unfilled:
            return False
        return not group.is_copy_current()

    def pieces(self) -> list[int]:
        groups = self._registry.alive() if self.is_backward else []
        self._pieces = {group.id: group.piece for group in groups if group.piece and self._may_touch(group)}
        return [unit * _MOST_NEIGHBOURS + piece.ranks for unit, piece in self._pieces.items()]

    def agree_on_pieces(self, pieces: list[int]) -> None:
        # This reference keeps a piece alive until its step, even if its unit is freed before.
        self._pieces = {unit: self._pieces[unit] for unit in (each // _MOST_NEIGHBOURS for each in pieces)}

    def wait(self, unit: int) -> None:
        if group := self._find(unit):
            group.finish_gather()

    def pass_by(self, unit: int, keep: bool) -> None:
        group = self._find(unit)
        if group is None or group.is_in_use:
            return
        self.passed_by.add(group)
        with self.scope.agreement.in_step(f"the resharding of {group}"):
            if self.is_backward:
                group.post_backward(keep)
            else:
                group.reshard_after_forward(self._training, keep)

    def holds(self, unit: int) -> bool:
        group = self._find(unit)
        if group is None or group.state < GATHERING:
            return False
        return self.is_backward or group.running > 0 or group.is_fresh()

    def times_freed(self, unit: int) -> int:
        group = self._find(unit)
        return group.times_freed if group else 0

    def held(self) -> list[int]:
        resident = [group for group in self._registry.alive() if group.state >= GATHERING]
        return [group.id for group in resident if self._may_touch(group) and self.holds(group.id)]

    def unreduced(self) -> dict[int, int]:
        holding = self.holding() if self.is_backward else []
        return {group.id: group.grads.held for group in holding if self.has_unreduced(group.id)}

    def has_unreduced(self, unit: int) -> bool:
        group = self._find(unit)
        return group is not None and group.grads.can_reduce(self.reduce_settings(group))

    def layout(self, unit: int) -> Hashable:
        group = self._find(unit)
        if group is None:
            return None
        if not self.can_launch(group):
            return object()
        settings = group.settings
        if self.is_backward:
            prefetched = [each.id for each in settings.backward_prefetch]
            return self.reduce_settings(group).trainable, settings.unshard_in_backward, *prefetched
        prefetched = [each.id for each in settings.forward_prefetch]
        return settings.reshard_after_forward, group.modules[0].training, *prefetched

    def signatures(self, units: Collection[int]) -> dict[str, str]:
        facts = defaultdict(list)
        for group in filter(None, map(self._find, units)):
            if not self.can_launch(group):
                # This line differs from every other rank's, so all ranks compare the unit in full and raise.
                line = f"broken on rank {dist.get_rank()}"
            else:
                reduction = group.reduce_facts(self.reduce_settings(group)) if self.is_backward else ""
                line = f"{group.id} {group.dtypes} {group.settings.all_gather} {reduction}"
            for mesh in group.by_ranks:
                facts[mesh].append(line)
        return {mesh: hex(zlib.crc32("\n".join(lines).encode())) for mesh, lines in facts.items()}

    def allows_replay(self, unit: int) -> bool:
        group = self._find(unit)
        return group is None or group.settings.schedule_replay

    def outcome(self) -> dict[str, int]:
        """Return for each mesh one bit mask of the reduced units' parameters that got a gradient."""
        used: dict[str, int] = defaultdict(int)
        for _, group in sorted(self._reduced.items(), reverse=True):
            for mesh, mask in group.by_ranks.items():
                used[mesh] = used[mesh] << len(group.params) | group.grads.used & mask
        return used

    def describe(self, step: Step | None) -> str:
        where = "backward" if self.is_backward else "forward"
        if step is None:
            return f"the end of {where}"
        collective = "reduce-scatter" if step.kind == Kind.BUCKET else "all-gather"
        return f"the {collective} of {self._find(step.unit)} in {where}"

    # The methods below are no part of `Launcher`. `UnitPass` and runtime.py call them.

    def attach_grads(self, outcome: dict[str, int], spoiled: Collection[int] = ()) -> list[nn.Parameter]:
        """Set `.grad` on the parameters that some rank used, and return them.

        Models whose root unit's id is in `spoiled` get none, since their backward failed.
        """
        received = []
        with outside_autograd():
            for _, group in sorted(self._reduced.items()):
                used = 0
                for mesh in group.by_ranks:
                    outcome[mesh], bits = divmod(outcome[mesh], 1 << len(group.params))
                    used |= bits
                received += group.grads.attach(0 if group.root_id in spoiled else used)
        return received

    def reduce_settings(self, group: ParamGroup) -> ReduceSettings:
        """Return the unit's reduction settings. They are read once, and stay fixed for this pass."""
        if group.id not in self._settings:
            self._settings[group.id] = group.reduce_settings()
        return self._settings[group.id]

    def can_launch(self, group: ParamGroup) -> bool:
        """Whether the unit's collectives can be launched. If not, its error comes when some rank needs it."""
        if group.id not in self._is_sound:
            try:
                self.reduce_settings(group) if self.is_backward else group.refresh_buffers()
                self._is_sound[group.id] = True
            except RuntimeError:
                self._is_sound[group.id] = False
        return self._is_sound[group.id]

    def holding(self) -> list[ParamGroup]:
        """List the units of this pass's thread and ranks whose gradients have not reached their shards."""
        return [
            group for group in self._registry.alive() if group.grads.is_holding and self._may_touch(group)
        ]

    def finish_gathers(self) -> None:
        finish_gathers(self._registry, lambda group: group.thread == self.thread or group.id in self.units)

    def _find(self, unit: int) -> ParamGroup | None:
        if unit not in self.units:
            group = self._registry.units.get(unit)
            self.units[unit] = group if group is not None and self.scope.covers(group.scope) else None
        return self.units[unit]

    def _may_touch(self, group: ParamGroup) -> bool:
        """Whether no other thread can be at work on `group`, and all its ranks are in this pass."""
        is_ours = group.thread == self.thread or group.scope is self.scope or group.id in self.units
        return is_ours and self.scope.covers(group.scope)


def prefetch(group: ParamGroup) -> None:
    """Start gathering `group`, without waiting for any rank."""
    if not gather_within_pass(group) and not group.is_fresh():
        group.scope.agreement.check_later(f"the all-gather of {group}")
        group.start_fill()
        group.start_gather(has_met=False)


def gather_within_pass(group: ParamGroup) -> bool:
    """If a pass is open, gather `group` as a step of it. Return False if the caller must gather it."""
    group.refresh()
    for current in list(_open_passes()):
        if current.orders(group):
            return current.prefetch_listed(group)
    group.thread = threading.get_ident()
    return False


def _open_passes() -> list[UnitPass]:
    return owned_by(None, _open_passes, list)


def _combine_failures(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return [sorted({*ours[0], *theirs[0]}), either_masks(ours[1], theirs[1])]
