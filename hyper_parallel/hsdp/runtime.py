"""A model's passes: its outermost forward, and a backward through any autograd graph.

A model owns its schedules, its forward and its gradients. A backward is shared by the models on the same
ranks that one call of autograd goes through, since their collectives need one order.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch.autograd.graph import Node

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import before_any_meeting
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp import launcher
from hyper_parallel.hsdp.comm.context import profiled
from hyper_parallel.hsdp.launcher import UnitLauncher, UnitPass
from hyper_parallel.hsdp.param_group import HELD, HELD_AS_ROOT, UNSHARDED, ParamGroup
from hyper_parallel.hsdp.registry import Registry, Scope
from hyper_parallel.hsdp.schedule.record import Schedule


class Model:
    """A unit with its nested units, and their schedules. Every unit has one, for when it is the root."""

    def __init__(self, root: ParamGroup, inner: Sequence[ParamGroup]) -> None:
        self.root, self.inner, self.groups = root, inner, [root, *inner]
        self.scope = root.registry.scope_over(g.scope for g in self.groups if g.registry is root.registry)
        self.schedules: list[Schedule] = []
        self.backward: Backward | None = None
        """The backward that is going through the model."""
        self.running = _running_on(root.registry)
        self.thread, self._trained = threading.get_ident(), self.running.this_thread.trained

    def claim(self, training: bool) -> None:
        """Assign the model's units to the calling thread, at the start of an outermost forward."""
        self.thread = threading.get_ident()
        for group in self.groups:
            group.thread = self.thread
        if training:
            self._trained = self.running.this_thread.trained
            self._trained[self.scope.name] = self.scope

    @property
    def backward_scope(self) -> Scope:
        """The `Scope` that orders a backward's collectives: that of these ranks' latest training forward.

        Ranks may enter a backward through different models, but they all ran the same forwards.
        """
        return self._trained.get(self.scope.name, self.scope)

    def recover(self) -> None:
        """Clean up after a backward that has raised, in case autograd's own thread has not yet done so."""
        for backward in list(self.running.backwards):
            backward.recover(in_any_thread=backward is self.backward)

    def finish_backward(self) -> None:
        """Reshard and reduce as the end of a backward does, but outside autograd.

        Pipelines end a step with this.
        """
        self.recover()
        if self.backward or self.running.forward_on(self):
            raise RuntimeError(
                f"post_backward was called on {self.root} within a forward or backward. Call it after."
            )
        for group in self.groups:
            group.settings.is_pipelined = True
            group.collect_grads()
            group.post_backward()
        holding = [group for group in self.groups if group.grads.is_holding]
        # A pipeline also calls this with no gradients held. That needs a schedule without the reductions.
        backward = Backward(self, f"finish {bool(holding)}")
        for group in holding:
            backward.reduce_later(group)
        backward.end()

    def needs_no_pass(self) -> bool:
        """Whether the running `autograd.grad` has nothing to gather, free or reduce, as in a pipeline."""
        if self.root.state < HELD or compat.backward_fills_grads() or torch.is_grad_enabled():
            return False
        return all(group.stays_held for group in self.groups)

    def evaluated_units(self) -> Sequence[ParamGroup]:
        """List the units that any rank has lately run in an evaluation, or all before the first."""
        latest = next((each for each in self.schedules if each.purpose.endswith(_purpose(False, 0))), None)
        units = list(filter(None, map(self.root.registry.units.get, latest.layouts))) if latest else []
        return units or self.inner


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.trained: weakref.WeakValueDictionary[str, Scope] = weakref.WeakValueDictionary()
        """The scope of the thread's latest forward with gradients, for each set of ranks by `Scope.name`."""


class _Running:
    """The passes that are under way on one platform, so that those on the same ranks find each other."""

    def __init__(self) -> None:
        self.forwards: list[Forward] = []
        self.backwards: list[Backward] = []
        self.this_thread = _ThisThread()

    def forward_on(self, model: Model) -> Forward | None:
        """Find the forward that the thread of `model` is running on its ranks."""
        own = (model.thread, model.scope.name)
        return next((f for f in list(self.forwards) if (f.thread, f.model.scope.name) == own), None)


class ForwardCall:
    """The record of one call of a unit's forward, which its backward hooks refer to."""

    def __init__(self, group: ParamGroup, model: Model, parent: ForwardCall | None) -> None:
        self.group, self.model = group, model
        self.chain: tuple[ForwardCall, ...] = (*parent.chain, parent) if parent else ()
        """The calls that enclose this one, outermost first."""
        self.time = [model.scope.agreement.meetings, 2**62, -len(self.chain)]
        """When the call returned: the meetings so far, its position in the schedule, and minus its depth.

        All ranks share this clock. Backward goes from later calls to earlier ones.
        """
        self.is_running = True
        self.served_in: int | None = None
        """The id of the autograd call that has unsharded the unit. None once it enters another call."""


class Forward:
    """One call of a root unit's forward. It synchronises with other ranks only once it needs a gather."""

    def __init__(self, model: Model, is_recomputing: bool) -> None:
        self.model, self.thread = model, threading.get_ident()
        self.current: UnitPass | None = None
        self._stack: list[ForwardCall] = []
        self._training, self._passes = torch.is_grad_enabled(), 0
        self._may_run_alone = not self._training and model.root.settings.reshard_after_forward is False
        self._is_expected = not self._may_run_alone and not is_recomputing
        """Whether the other ranks will wait for this one to start a pass."""
        self._launcher: UnitLauncher | None = None
        self._ran: set[ParamGroup] = set()
        self._prefetched: set[ParamGroup] = set()
        """The units that the user's lists prefetched. They are freed at the end unless they have run."""
        model.recover()
        if not is_recomputing:
            model.claim(self._training)
        if model.root.state >= HELD:
            # A pipeline unshards its stage by hand, and needs `parameters()` to stay the unsharded ones.
            is_whole = model.root.state is HELD_AS_ROOT or all(group.state >= HELD for group in model.inner)
            model.root.hold(as_root=self._training and is_whole)
        model.running.forwards.append(self)

    @staticmethod
    def around(model: Model) -> Forward | None:
        """Return the running forward that this call of `model` is nested in, or None.

        A forward that does not span the ranks of `model` does not count.
        """
        root, thread = model.root, threading.get_ident()
        for each in model.running.forwards[::-1]:
            is_caller = each.thread == thread or each.model.root.root_id == root.root_id
            if is_caller and each.model.scope.covers(root.scope):
                return each
        return None

    def enter(self, group: ParamGroup, is_recomputing: bool) -> ForwardCall:
        """Begin a call of a unit, and unshard it."""
        model, parent = self.model, self._stack[-1] if self._stack else None
        if is_recomputing:
            backward = Backward.of(model)
            call = ForwardCall(group, model, parent or backward.current_call())
            backward.enter(call, is_node=False)
        else:
            group.refresh()
            group.thread = self.thread
            if group.state >= HELD and model.root.state is not HELD_AS_ROOT:
                group.release()
            if self._passes or not self._can_run_alone(group):
                with self.current or self._open_pass() as steps:
                    self._ran.add(group)
                    steps.unshard(
                        group.id, [-1, -group.place], [], looks_ahead=not group.settings.forward_prefetch
                    )
            call = ForwardCall(group, model, parent)
        group.pre_forward()
        self._stack.append(call)
        return call

    def prefetch_for(self, group: ParamGroup) -> None:
        """Prefetch the units that `set_modules_to_forward_prefetch` listed for the running unit `group`."""
        for other in group.settings.forward_prefetch if self.current else ():
            other.refresh()
            is_inner = len(self._stack) > 1 or other in self.model.inner
            if self._open_pass().prefetch_listed(other) and is_inner:
                self._prefetched.add(other)

    def leave(self, module: torch.nn.Module, training: bool, is_recomputing: bool) -> None:
        """End the innermost call, and reshard its unit."""
        call, current = self._stack.pop(), self.current
        call.is_running, group = False, call.group
        if is_recomputing:
            return group.post_recompute()
        position = current.steps.position if current else 0
        call.time = [self.model.scope.agreement.meetings, position, -len(call.chain)]
        keep = current is not None and current.steps.is_prefetched(group.id)
        with profiled("post_forward", group.name):
            group.post_forward(module, call, bool(self._stack), training, keep)

    def close(self, has_backward: bool) -> bool:
        """End the forward together with the other ranks. Return whether it has a backward on any rank."""
        if not self._passes:
            return has_backward
        current = self._open_pass()
        for group in self.model.inner if self._may_run_alone else ():
            # The next forward may run alone, and need any of these.
            is_kept = group.settings.reshard_after_forward is False and current.scope.covers(group.scope)
            if is_kept and group not in self._ran and current.launcher.can_launch(group):
                current.prefetch_listed(group)
                self._ran.add(group)
        return self._close_pass(current, has_backward)

    def interrupt(self) -> None:
        """Close the pass, so that a backward within this forward can be a pass of its own."""
        if self.current is not None:
            self._close_pass(self.current, False)
            self._is_expected = True

    def fail(self, error: BaseException) -> None:
        """Make the other ranks raise too, even those that still wait for this rank to start the forward."""
        if self._is_expected:
            with (
                suppress(Exception),
                self.model.scope.agreement.waiting_at_most(launcher.PATIENCE_AFTER_FAILURE),
            ):
                self._open_pass()
        if self.current is not None:
            self.current.fail(error)
            self._ran |= self.current.launcher.passed_by
        self._training = False

    def end(self) -> None:
        """Reshard or free what the forward has left behind. This runs whether or not it raised."""
        self.model.running.forwards.remove(self)
        for group in self._ran:
            group.end_forward_pass(self._training)
        for group in self._prefetched - self._ran:
            group.free()
        if self._launcher:
            self._launcher.finish_gathers()

    def _can_run_alone(self, group: ParamGroup) -> bool:
        if self._training or not group.can_run_alone():
            return False
        # Ranks may run different units, so all must know beforehand whether any will need the others.
        units = self.model.evaluated_units() if group is self.model.root else ()
        return all(unit.can_run_alone() for unit in units)

    def _open_pass(self) -> UnitPass:
        if self.current is None:
            model, purpose = self.model, _purpose(self._training, self._passes)
            self._passes, self._is_expected = self._passes + 1, False
            self._launcher = UnitLauncher(model.groups, model.scope, self.thread, False, self._training)
            self.current = UnitPass(self._launcher, purpose, model.schedules)
        return self.current

    def _close_pass(self, current: UnitPass, flag: bool) -> bool:
        flag, _ = current.close(flag)
        self._ran |= current.launcher.passed_by
        self.current = None
        return flag


class Backward:
    """One call of autograd, with any nested calls, as the units on one set of ranks see it.

    Nothing here assumes an order of units. A unit is opened (unsharded) when some node needs its weights, and
    closed (resharded, and due for reduction) when a node of another unit runs. The schedule does the rest.
    """

    def __init__(self, model: Model, purpose: str) -> None:
        self.thread, self._running = model.thread, model.running
        self._models = [model]
        self._open: dict[int, ParamGroup] = {}
        self._prefetched: set[ParamGroup] = set()
        self._current: dict[int, ForwardCall] = {}
        """The forward call that each running autograd call is in, by its id, with the innermost last."""
        self._served: ForwardCall | None = None
        self._reached: set[int] = set()
        """The ids of the roots of the models that this backward has begun to give gradients to."""
        self._first_node: Node | None = compat.current_node()
        self._fills_grads = compat.backward_fills_grads()
        self._stream = model.scope.context.platform.current_stream()
        self._lock, self._is_ending = threading.RLock(), False
        forward = model.running.forward_on(model)
        self._is_within_forward = False
        if forward and forward.current and not self._fills_grads:
            self._pass, self._is_within_forward = forward.current, True
        else:
            if forward:
                # The forward may go on to read the gradients, so they cannot wait for its end.
                forward.interrupt()
            own = UnitLauncher(model.groups, model.backward_scope, model.thread, True, False)
            self._pass = UnitPass(own, purpose, model.schedules)
        self.scope, model.backward = self._pass.scope, self
        self._running.backwards.append(self)
        self._owed = before_any_meeting()
        self._owed.append(self.recover)

    @staticmethod
    def of(model: Model) -> Backward:
        """Find the backward that is going through the ranks of `model`, or else open one."""
        if model.backward is not None:
            return model.backward
        for each in list(model.running.backwards):
            if each.scope is model.scope or (each.thread, each.scope.name) == (
                model.thread,
                model.scope.name,
            ):
                return each.join(model)
        backward = Backward(model, f"backward {compat.backward_fills_grads()} {torch.is_grad_enabled()}")
        compat.call_when_backward_ends(_Ending(backward))
        return backward

    def join(self, model: Model) -> Backward:
        self._models.append(model)
        model.backward = self
        return self

    def current_call(self) -> ForwardCall | None:
        """Return the forward call whose backward is running now.

        A nested autograd call that has met no hook of ours yet is still within that of the call around it.
        """
        return self._current.get(compat.backward_id()) or next(reversed(self._current.values()), None)

    def enter(
        self,
        call: ForwardCall,
        needs_weights: bool = True,
        also: ParamGroup | None = None,
        is_node: bool = True,
    ) -> None:
        """Unshard the unit of `call` and those around it, and reshard the others.

        This runs before one of its autograd nodes, or its recomputation. `also` is one more unit that the
        node reads.
        """
        self._forget_served()
        task, calls = compat.backward_id(), (*call.chain, call)
        if is_node:
            if task not in self._current:
                compat.call_when_backward_ends(partial(self._current.pop, task, None))
            self._current[task] = call
        times = {each.group: each.time for each in calls}
        if also and self.scope.covers(also.scope):
            times.setdefault(also, call.time)
        wants = {group: needs_weights or group.settings.unshard_in_backward for group in times}
        if missing := [g for g in times if g.id not in self._open or (wants[g] and g.state < UNSHARDED)]:
            for group in [group for group in self._open.values() if group not in times]:
                self._close(group)
            for group in missing:
                self._open_unit(group, times[group], [each.id for each in times], wants[group])
        if not compat.backward_retains_graph():
            for each in calls:
                each.group.backward_has_come(each)
        # With create_graph, backward itself saves the weights, where no hook of ours sees it.
        for group in times if is_node and torch.is_grad_enabled() else ():
            group.pin()
        if is_node and needs_weights:
            self._served, call.served_in = call, task

    def add_grad(self, group: ParamGroup, index: int, grad: torch.Tensor) -> None:
        """Accumulate a gradient that autograd has computed, and reduce its bucket if that is now full."""
        if self._is_within_forward:
            return group.grads.add(index, grad)
        self.reduce_later(group)
        group.grads.add(index, grad)
        if group.grads.bucket_bytes is not None:
            bucket = group.grads.bucket_filled_by(index, group.settings.reduce.trainable)
            if bucket is not None and group.id in self._open:
                # With two backwards in this thread, ranks that negotiate could wait in different ones.
                is_alone = sum(each.thread == self.thread for each in list(self._running.backwards)) == 1
                with self._pass as steps:
                    steps.bucket_filled(group.id, bucket, may_negotiate=is_alone)

    def reduce_later(self, group: ParamGroup) -> None:
        """Note that `group` has new gradients, so that it is reduced when its backward ends."""
        self._reached.add(group.root_id)
        self._pass.steps.with_grads.add(group.id)

    @compat.never_compiled
    def end(self) -> None:
        """Reduce what is left, wait for the other ranks, and run the shards' post-accumulate-grad hooks."""
        self._is_ending = True
        received: list[torch.nn.Parameter] = []
        try:
            self._close_all()
            if not self._is_within_forward:
                _, received = self._pass.close()
        except BaseException as error:
            self._is_ending = False
            self.fail(error)
            raise
        token = object()
        for group in self._pass.launcher.holding() if self._reached else ():
            if group.root_id in self._reached:
                group.held_in = token
        self._leave()
        for param in {
            id(param): param for param in filter(compat.post_accumulate_grad_hooks, received)
        }.values():
            for hook in list(compat.post_accumulate_grad_hooks(param).values()):
                hook(param)

    def recover(self, in_any_thread: bool = False) -> None:
        """Clean up if this backward has raised, which shows in its thread having left autograd."""
        if compat.backward_id() == -1 and (in_any_thread or threading.get_ident() == self.thread):
            self.fail()

    def fail(self, error: BaseException | None = None) -> None:
        """Make the other ranks raise too, and drop half-finished gradients.

        Autograd's own thread may call this.
        """
        with self._lock:
            if self._is_ending:
                return
            self._is_ending = True
            try:
                with self.scope.context.platform.stream(self._stream):
                    with suppress(Exception):
                        self._close_all()
                    if not self._is_within_forward:
                        self._drop_spoiled_grads(error or RuntimeError("its backward raised an exception."))
            finally:
                with suppress(Exception):
                    self._leave()

    def _drop_spoiled_grads(self, error: BaseException) -> None:
        """Fail the pass, and drop the unreduced gradients of only the models that it had reached."""
        groups, holding = self._models[0].root.registry.alive(), self._pass.launcher.holding()
        spoiled = {group.root_id for group in groups if group.trainable} & self._reached
        # Blocks that have no unit around them are models of their own, but accumulate together.
        tokens = {group.held_in for group in groups if group.root_id in spoiled} - {None}
        linked = [group for group in holding if group.held_in in tokens and group.root_id not in spoiled]
        upstream = {id(leaf) for leaf in _leaves_behind(self._first_node if linked else None)}
        spoiled |= {g.root_id for g in linked if any(id(param.unsharded) in upstream for param in g.params)}
        dropped = self._pass.fail(error, spoiled)
        for group in groups:
            if group.root_id in dropped:
                with suppress(Exception):
                    group.discard_grads()
        if kept := [group for group in linked if group.grads.is_holding]:
            warnings.warn(
                f"A backward failed, and dropped gradients that were held back. {kept[0]} was not in it, and "
                "keeps those that it accumulated with them. To start the step again, call its zero_grad().",
                stacklevel=2,
            )

    def _forget_served(self) -> None:
        if self._served is not None:
            self._served.served_in, self._served = None, None

    def _open_unit(self, group: ParamGroup, time: list[int], running: list[int], needs_weights: bool) -> None:
        explicit = group.settings.backward_prefetch
        if self._fills_grads:
            self._reached.add(group.root_id)
        with profiled("pre_backward", group.name):
            with self._pass as steps:
                steps.unshard(group.id, time, running, looks_ahead=not explicit, needs_weights=needs_weights)
            self._open[group.id] = group
            if not compat.backward_fills_grads() and compat.backward_retains_graph():
                group.is_half_differentiated = True
                if group.trainable and group.state < UNSHARDED and compat.is_splitting_backward(self.thread):
                    group.is_missed_by_pipeline = True
            # This also gives the unsharded parameters their present flags, once in a pass.
            settings = self._pass.launcher.reduce_settings(group)
            if needs_weights:
                group.to_unsharded()
            self._prefetched.update(filter(self._pass.prefetch_listed, explicit))
            if settings.zeros_for_unused and not self._is_within_forward:
                group.grads.held |= group.trainable
                self.reduce_later(group)

    def _close(self, group: ParamGroup) -> None:
        self._open.pop(group.id, None)
        group.post_backward(keep=self._pass.steps.is_prefetched(group.id))

    def _close_all(self) -> None:
        for group in [*self._open.values(), *self._prefetched]:
            self._close(group)

    def _leave(self) -> None:
        self._forget_served()
        self._current.clear()
        self._first_node = None
        try:
            if not self._is_within_forward:
                self._pass.launcher.finish_gathers()
        finally:
            for model in self._models:
                model.backward = None
            self._running.backwards.remove(self)
            self._owed.remove(self.recover)


class _Ending:
    """The callback for the end of a backward.

    If backward raises, autograd drops it uncalled, and `__del__` cleans up.
    """

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    def __call__(self) -> None:
        self._backward.end()

    def __del__(self) -> None:
        self._backward.fail()


def recover(registry: Registry[ParamGroup]) -> None:
    """Do what `Model.recover` does, for every model that the calling thread has run."""
    for backward in list(_running_on(registry).backwards):
        backward.recover()


def _running_on(registry: Registry[ParamGroup]) -> _Running:
    return owned_by(None, (_Running, registry), _Running)


def _purpose(training: bool, passes: int) -> str:
    return f"forward {training} {passes}"


def _leaves_behind(node: Node | None) -> Iterator[torch.Tensor]:
    """Yield the tensors that a backward from `node` would give gradients to."""
    seen, pending = set(), [node]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
