"""Backward, for any autograd graph.

Nothing here assumes an order. A unit opens when some node needs its weights, and closes when a node of
another one runs; the schedule does the rest.
"""

from __future__ import annotations

import threading
from contextlib import suppress

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import before_any_meeting
from hyper_parallel.hsdp.comm.context import profiled
from hyper_parallel.hsdp.hooks.call import ForwardCall
from hyper_parallel.hsdp.state import HSDPState, finish_gathers
from hyper_parallel.hsdp.unit_pass import UnitPass


class Backward:
    """One call of autograd, with those that it makes itself, as the units of one scope see it."""

    def __init__(self, root: HSDPState, purpose: str) -> None:
        self._scope, self._registry = root._root_scope, root._registry
        self._open: dict[int, HSDPState] = {}
        self._prefetched: set[HSDPState] = set()
        self._current: dict[int, ForwardCall] = {}
        self._served: ForwardCall | None = None
        self._stream = self._registry.context.platform.current_stream()
        self._lock, self._is_ending = threading.RLock(), False
        forward = next((each for each in self._registry.forwards if each.scope is self._scope), None)
        self._is_within_forward = self._scope.open_pass is not None and not compat.backward_fills_grads()
        if forward is not None and self._is_within_forward:
            self._pass: UnitPass = forward.current_pass
        else:
            try:
                if forward is not None:
                    # The forward may go on to read the gradients, so they cannot wait for its end.
                    forward.interrupt()
                self._pass = UnitPass(root, purpose, is_backward=True, training=False)
            except BaseException:
                self._discard_grads()
                raise
        self._scope.backward, self._owed = self, before_any_meeting()
        self._owed.append(self.recover)

    @staticmethod
    def of(root: HSDPState) -> Backward:
        if (backward := root._root_scope.backward) is None:
            backward = Backward(root, f"backward {compat.backward_fills_grads()} {torch.is_grad_enabled()}")
            compat.call_when_backward_ends(_Ending(backward))
        return backward

    def current_call(self) -> ForwardCall | None:
        """The call whose backward is running."""
        return self._current.get(compat.backward_id())

    def enter(self, call: ForwardCall, needs_weights: bool = True, also: HSDPState | None = None) -> None:
        """A node of `call` is about to run. It may `also` read the weights of another unit."""
        task = compat.backward_id()
        self._current[task] = call
        states = self.provide(call, needs_weights, also)
        if torch.is_grad_enabled():
            # With create_graph, backward itself saves the weights, where no hook of ours sees it.
            for state in states:
                state._pin()
        if needs_weights:
            self._served, call.served_in = call, task

    def provide(
        self, call: ForwardCall, needs_weights: bool = True, also: HSDPState | None = None
    ) -> list[HSDPState]:
        """Open the units of `call` and of the calls around it, and return them."""
        self._forget_served()
        calls = (*call.chain, call)
        times = {each.state: each.time for each in calls}
        if also and also._is_within(self._scope):
            times.setdefault(also, call.time)
        wants = {state: needs_weights or state._settings.unshard_in_backward for state in times}
        missing = [s for s in times if s._id not in self._open or (wants[s] and not s.is_unsharded)]
        if missing:
            for state in [state for state in self._open.values() if state not in times]:
                self._close(state)
            for state in missing:
                self._open_unit(state, times[state], [each._id for each in times], wants[state])
        if not compat.backward_retains_graph():
            for each in calls:
                each.state._backward_has_come(each)
        return list(times)

    def grad_arrived(self, state: HSDPState, index: int) -> None:
        if self._is_within_forward:
            return
        self._pass.grad_arrived(state)
        if (bucket := state._bucket_filled_by(index)) is not None and state._id in self._open:
            # Ranks may fill a bucket at different points, and must not then wait in two scopes.
            is_alone = sum(scope.backward is not None for scope in self._registry.scopes.values()) == 1
            self._pass.bucket_filled(state, bucket, may_negotiate=is_alone)

    def reduce_later(self, state: HSDPState) -> None:
        self._pass.grad_arrived(state)

    def recover(self) -> None:
        """Outside autograd, a backward that is still under way has raised."""
        if compat.backward_id() == -1:
            self.fail()

    @compat.disable_compiler
    def end(self) -> None:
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
        self._leave()
        for param in {id(param): param for param in received}.values():
            for hook in compat.post_accumulate_grad_hooks(param):
                hook(param)

    def fail(self, error: BaseException | None = None) -> None:
        """Have the other ranks raise too, and drop what is half done. Autograd's thread may come here."""
        with self._lock:
            if self._is_ending:
                return
            self._is_ending = True
            with self._registry.context.platform.stream(self._stream), suppress(Exception):
                try:
                    self._close_all()
                finally:
                    if not self._is_within_forward:
                        self._pass.fail(error or RuntimeError("its backward raised an exception."))
                        self._discard_grads()
            with suppress(Exception):
                self._leave()

    def _forget_served(self) -> None:
        if self._served is not None:
            self._served.served_in, self._served = None, None

    def _open_unit(self, state: HSDPState, time: list[int], running: list[int], needs_weights: bool) -> None:
        explicit = state._settings.backward_prefetch
        with profiled("pre_backward", state._name):
            self._pass.unshard(state, time, running, looks_ahead=not explicit, needs_weights=needs_weights)
            self._open[state._id] = state
            if not compat.backward_fills_grads() and compat.backward_retains_graph():
                self._registry.half_differentiated.add(state._id)
            # This also gives the unsharded parameters their present flags, once in a pass.
            settings = self._pass.launcher.reduce_settings(state)
            state._pre_backward(needs_weights)
            for other in explicit:
                if self._pass.prefetch_listed(other):
                    self._prefetched.add(other)
            if settings.zeros_for_unused and not self._is_within_forward:
                state._count_all_as_used()
                self._pass.grad_arrived(state)

    def _close(self, state: HSDPState) -> None:
        self._open.pop(state._id, None)
        state._post_backward(keep=self._pass.is_prefetched(state))

    def _close_all(self) -> None:
        for state in [*self._open.values(), *self._prefetched]:
            self._close(state)

    def _discard_grads(self) -> None:
        for state in self._registry.alive(self._registry.units):
            if state._is_within(self._scope):
                with suppress(Exception):
                    state._discard_grads()

    def _leave(self) -> None:
        self._scope.backward = None
        self._forget_served()
        self._owed.remove(self.recover)
        self._current.clear()
        if not self._is_within_forward:
            finish_gathers(self._registry)


class _Ending:
    """Autograd calls this when a backward ends, and drops it uncalled when one raises."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    def __call__(self) -> None:
        self._backward.end()

    def __del__(self) -> None:
        self._backward.fail()


@compat.disable_compiler
def grad_arrived(state: HSDPState, index: int) -> None:
    if state._collect_grad(index):
        Backward.of(state._last_root() or state).grad_arrived(state, index)


def finish_backward(root: HSDPState) -> None:
    """Reshard and reduce as the end of a backward does, outside autograd. A pipeline's step ends so."""
    recover(root)
    if root._root_scope.open_pass is not None:
        raise RuntimeError(f"post_backward was called on {root} within a forward or backward. Call it after.")
    units = (root, *root._inner)
    for state in units:
        state._settings.is_pipelined = True
        state._collect_grads()
        state._post_backward()
    holding = [state for state in units if state._gradients.is_holding]
    # A pipeline calls this twice, and after an evaluation too. Those must not replay the reductions.
    backward = Backward(root, f"finish {bool(holding)}")
    for state in holding:
        backward.reduce_later(state)
    backward.end()


def recover(root: HSDPState) -> None:
    """After a backward that raised, in case autograd has not yet let go of it."""
    if (backward := root._root_scope.backward) is not None:
        backward.recover()
