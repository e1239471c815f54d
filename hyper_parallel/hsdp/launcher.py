"""Carrying out a schedule's steps on this rank's units."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable

import torch
import torch.distributed as dist

from hyper_parallel.hsdp.comm.all_gather import Piece
from hyper_parallel.hsdp.comm.context import outside_autograd
from hyper_parallel.hsdp.comm.reducer import ReduceSettings
from hyper_parallel.hsdp.registry import Registry, Scope
from hyper_parallel.hsdp.schedule.steps import Kind, Step
from hyper_parallel.hsdp.state import HSDPState

_MOST_NEIGHBOURS = 2**24


class UnitLauncher:
    """The `Launcher` of one pass. `schedule/steps.py` says what each method is for."""

    def __init__(
        self, registry: Registry[HSDPState], scope: Scope, is_backward: bool, training: bool
    ) -> None:
        self.units: dict[int, HSDPState | None] = {}
        """Those that the pass has asked about. None stands for one that is not this rank's."""
        self.passed_by: set[HSDPState] = set()
        self._registry, self._scope, self._is_backward = registry, scope, is_backward
        self._training = training
        self._settings: dict[int, ReduceSettings] = {}
        self._is_sound: dict[int, bool] = {}
        self._pieces: dict[int, Piece] = {}
        self._reduced: dict[int, HSDPState] = {}

    def gather(self, unit: int) -> None:
        if state := self._state(unit):
            state._start_gather(self._pieces.pop(unit, None))

    def reduce(self, unit: int, bucket: int | None, also: int = 0) -> None:
        if state := self._state(unit):
            self._reduced[unit] = state
            state._reduce(bucket, also, self.reduce_settings(state), self._scope.reducer)

    def begin_unit(self) -> None:
        if self._is_backward:
            self._scope.reducer.begin_unit()

    def drain(self) -> None:
        if self._is_backward:
            with outside_autograd():
                self._scope.reducer.drain(may_linger=True)

    def compare(self, unit: int) -> None:
        state, agreement = self._state(unit), self._scope.agreement
        with agreement.all_or_none("the check of a unit"):
            if state and not self._is_backward:
                state._refresh()
            elif state:
                self.reduce_settings(state)
        with agreement.all_or_none("the comparison of a unit"):
            if state:
                lines = [f"{param.name} as {param.local.dtype}" for param in state._params]
                lines.append(f"set_custom_all_gather({state._settings.all_gather})")
                state._scope.agreement.require_same(str(state), lines)
            if state and self._is_backward:
                state._require_same_reduction(self.reduce_settings(state))

    def pieces(self) -> list[int]:
        resident = self._resident() if self._is_backward else []
        self._pieces = {state._id: state._piece for state in resident if state._piece}
        return [unit * _MOST_NEIGHBOURS + piece.ranks for unit, piece in self._pieces.items()]

    def agree_on_pieces(self, pieces: list[int]) -> None:
        # Held here, a piece lasts until its step, whatever becomes of its unit.
        self._pieces = {unit: self._pieces[unit] for unit in (each // _MOST_NEIGHBOURS for each in pieces)}

    def wait(self, unit: int) -> None:
        if state := self._state(unit):
            state._finish_gather()

    def pass_by(self, unit: int, keep: bool) -> None:
        state = self._state(unit)
        if state is None or state._is_in_use:
            return
        self.passed_by.add(state)
        with self._scope.agreement.in_step(f"the resharding of {state}"):
            if self._is_backward:
                state._post_backward(keep)
            else:
                state._reshard_after_forward(self._training, keep)

    def holds(self, unit: int) -> bool:
        state = self._state(unit)
        return state is not None and self._holds(state)

    def times_freed(self, unit: int) -> int:
        state = self._state(unit)
        return state._times_freed if state else 0

    def held(self) -> list[int]:
        return [state._id for state in self._resident() if self._holds(state)]

    def unreduced(self) -> dict[int, int]:
        holding = list(self._registry.holding_grads.items()) if self._is_backward else []
        return {unit: state._held_grads for unit, state in holding if self.has_unreduced(unit)}

    def has_unreduced(self, unit: int) -> bool:
        state = self._state(unit)
        return state is not None and state._can_reduce(self.reduce_settings(state))

    def layout(self, unit: int) -> Hashable:
        state = self._state(unit)
        if state is None:
            return None
        if not self.can_launch(state):
            return object()
        settings = state._settings
        if self._is_backward:
            prefetched = tuple(each._id for each in settings.backward_prefetch)
            trainable = self.reduce_settings(state).trainable
            return trainable, settings.unshard_in_backward, prefetched
        prefetched = tuple(each._id for each in settings.forward_prefetch)
        return settings.reshard_after_forward, state._modules[0].training, prefetched

    def signatures(self, units: Collection[int]) -> dict[str, str]:
        facts = defaultdict(list)
        for state in filter(None, map(self._state, units)):
            if not self.can_launch(state):
                # Unlike any other rank's, so that all look into it.
                line = f"broken on rank {dist.get_rank()}"
            else:
                reduction = state._reduce_facts(self.reduce_settings(state)) if self._is_backward else ""
                line = f"{state._id} {state._group.dtypes} {state._settings.all_gather} {reduction}"
            for mesh in state._group.by_ranks:
                facts[mesh].append(line)
        return {mesh: hex(zlib.crc32("\n".join(lines).encode())) for mesh, lines in facts.items()}

    def allows_replay(self, unit: int) -> bool:
        state = self._state(unit)
        return state is None or state._settings.schedule_replay

    def outcome(self) -> dict[str, int]:
        """For each mesh, which parameters this rank used, of one reduced unit after the other."""
        used: dict[str, int] = defaultdict(int)
        for _, state in sorted(self._reduced.items(), reverse=True):
            for mesh, mask in state._group.by_ranks.items():
                used[mesh] = used[mesh] << len(state._params) | state._gradients.used & mask
        return used

    def attach_grads(self, outcome: dict[str, int]) -> list[torch.nn.Parameter]:
        """Given all ranks' `outcome`. Returns the parameters that have received a gradient."""
        received = []
        for _, state in sorted(self._reduced.items()):
            used = 0
            for mesh in state._group.by_ranks:
                outcome[mesh], bits = divmod(outcome[mesh], 1 << len(state._params))
                used |= bits
            received += state._attach_grads(used)
        return received

    def describe(self, step: Step | None) -> str:
        where = "backward" if self._is_backward else "forward"
        if step is None:
            return f"the end of {where}"
        collective = "reduce-scatter" if step.kind == Kind.BUCKET else "all-gather"
        return f"the {collective} of {self._state(step.unit)} in {where}"

    def reduce_settings(self, state: HSDPState) -> ReduceSettings:
        if state._id not in self._settings:
            self._settings[state._id] = state._reduce_settings()
        return self._settings[state._id]

    def _state(self, unit: int) -> HSDPState | None:
        if unit not in self.units:
            state = self._registry.units.get(unit)
            self.units[unit] = state if state is not None and self._scope.covers(state._scope) else None
        return self.units[unit]

    def _resident(self) -> list[HSDPState]:
        return [
            each for each in self._registry.alive(self._registry.resident) if self._scope.covers(each._scope)
        ]

    def _holds(self, state: HSDPState) -> bool:
        return state._has_bytes if self._is_backward else bool(state._running) or state._is_fresh()

    def can_launch(self, state: HSDPState) -> bool:
        """Whether the unit can be launched. If not, its error comes when some rank needs it."""
        if state._id not in self._is_sound:
            try:
                self.reduce_settings(state) if self._is_backward else state._refresh_buffers()
                self._is_sound[state._id] = True
            except RuntimeError:
                self._is_sound[state._id] = False
        return self._is_sound[state._id]
