"""The reductions that are in flight among some ranks, and the moments at which they move on."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.hsdp.comm.context import CommContext, profiled
from hyper_parallel.hsdp.comm.plan import SUMMED_ON_THE_WIRE
from hyper_parallel.platform import Event, Handle

Stages = Generator[None, None, None]
"""Starts something, yields while it runs, and waits for it in a `finally`."""

SLACK_BYTES = 256 * 2**20
"""How much memory reductions may hold on to, before the caller's stream waits early to get it back."""


@dataclass(eq=False)
class PendingScatter:
    unit: str
    nbytes: int
    stages_left: int
    finish: Callable[[], None] | None

    def complete(self) -> None:
        """Order the caller's stream after it, and free its input. May be called again."""
        finish, self.finish = self.finish, None
        if finish is not None:
            finish()


class Reducer:
    """Reductions advance by one stage for each unit's backward, so all ranks launch theirs in one order."""

    def __init__(self, context: CommContext, agreement: Agreement) -> None:
        self.context = context
        self.is_last_backward = True
        self.is_draining = False
        self._lent_bytes = 0
        """Of the sums that other streams are working on, and that will be freed."""
        self._agreement = agreement
        self._scatters: list[PendingScatter] = []
        self._sums: list[tuple[str, Stages]] = []
        self._unit_has_begun = False

    def begin_unit(self) -> None:
        self._unit_has_begun = True

    def end_unit(self) -> None:
        """A backward has been queued since the last stage, so waiting for that stage now stalls nothing."""
        if self._unit_has_begun:
            self._unit_has_begun = False
            self._advance()

    def add_scatter(self, scatter: PendingScatter) -> None:
        # A large unit with many buckets must not hold all of its whole gradients.
        earlier = [each for each in self._scatters if each.unit == scatter.unit and each.finish]
        self._scatters.append(scatter)
        if sum(each.nbytes for each in earlier[:-1]) > SLACK_BYTES:
            self._wait(earlier[0])

    def add_sum(self, unit: str, stages: Stages) -> None:
        self._sums.append((unit, stages))
        self._step(unit, stages)

    def drain(self, may_linger: bool = False) -> None:
        """`may_linger`: leave reduce-scatters running if no `.grad` depends on them."""
        if may_linger and not self.is_last_backward and not self._sums:
            return
        self.is_draining = True
        try:
            while self._scatters or self._sums:
                self._advance()
        finally:
            self.is_draining = False

    def abandon(self) -> None:
        """Wait for what is in flight, and start nothing more."""
        scatters, sums, self._scatters, self._sums = self._scatters, self._sums, [], []
        for scatter in scatters:
            self._wait(scatter)
        for unit, stages in sums:
            with self._agreement.in_step(f"the all-reduce of {unit}"):
                stages.close()

    def until_ended(self, event: Event, nbytes: int) -> Generator[None, None, bool]:
        """Stages until `event` is seen to have happened. False if its `nbytes` are wanted back sooner."""
        self._lent_bytes += nbytes
        try:
            while not event.query():
                if self.is_draining or (nbytes and self._lent_bytes - nbytes > SLACK_BYTES):
                    return False
                yield
            return True
        finally:
            self._lent_bytes -= nbytes

    def reduce_scatter(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        context, collectives = self.context, self.context.platform.collectives
        if outputs[0].dtype in SUMMED_ON_THE_WIRE:
            # The buffers are that stream's until the caller's waits for the handle.
            with context.lend_to(context.reduce_scatter_stream):
                return collectives.reduce_scatter_coalesced(outputs, inputs, group)
        (output,), (rows,) = outputs, inputs
        parts, splits = torch.empty_like(rows), [output.numel()] * group.size()
        with context.lend_to(context.reduce_scatter_stream):
            return _summing(collectives.all_to_all(parts, rows, splits, splits, group), parts, output)

    def all_reduce(self, flat: torch.Tensor, group: dist.ProcessGroup, scratch: list[torch.Tensor]) -> Handle:
        """What is added to `scratch` must be kept for as long as `flat` is lent."""
        context, collectives = self.context, self.context.platform.collectives
        if flat.dtype in SUMMED_ON_THE_WIRE:
            with context.lend_to(context.all_reduce_stream):
                return collectives.all_reduce(flat, group)
        scratch.append(parts := flat.new_empty(group.size() * flat.numel()))
        with context.lend_to(context.all_reduce_stream):
            return _summing(collectives.all_gather(parts, flat, group), parts, flat)

    def _advance(self) -> None:
        for scatter in self._scatters:
            scatter.stages_left -= 1
            if scatter.stages_left <= 0:
                self._wait(scatter)
        self._scatters = [scatter for scatter in self._scatters if scatter.finish]
        for unit, stages in list(self._sums):
            self._step(unit, stages)

    def _wait(self, scatter: PendingScatter) -> None:
        with (
            self._agreement.in_step(f"the reduce-scatter of {scatter.unit}"),
            profiled("wait_for_reduce_scatter", scatter.unit),
        ):
            scatter.complete()

    def _step(self, unit: str, stages: Stages) -> None:
        with self._agreement.in_step(f"the all-reduce of {unit}"), profiled("all_reduce", unit):
            if next(stages, "done") == "done":
                self._sums.remove((unit, stages))


def _summing(handle: Handle, parts: torch.Tensor, output: torch.Tensor) -> Handle:
    def finish() -> None:
        handle.wait()
        torch.sum(parts.view(-1, output.numel()), dim=0, out=output)

    return Handle(finish)
