"""The reductions that are in flight among some ranks, and the moments at which they move on."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.context import CommContext, profiled
from hyper_parallel.hsdp.comm.custom import CustomComm
from hyper_parallel.hsdp.comm.plan import SUMMED_ON_THE_WIRE
from hyper_parallel.platform import Event, Handle

Stages = Generator[None, None, None]
"""Starts something, yields while it runs, and waits for it in a `finally`."""

SLACK_BYTES = 256 * 2**20
"""How much memory reductions may hold on to, before the caller's stream waits early to get it back."""


@dataclass(frozen=True)
class ReduceSettings:
    """Ranks must agree on these. A backward keeps to those that it began with."""

    divisor: float | None = None
    """None: the number of ranks in each parameter's mesh."""
    sync: bool = True
    all_reduce: bool = True
    zeros_for_unused: bool = False
    depth: int = 1
    """For how many stages a reduce-scatter may be in flight."""
    custom: CustomComm | None = None
    separate_group: bool = False
    trainable: int = 0
    """A bit for each parameter, as in every mask here."""

    def as_setters(self) -> list[str]:
        return [
            f"set_requires_gradient_sync({self.sync})",
            f"set_requires_all_reduce({self.all_reduce})",
            f"set_gradient_divide_factor({self.divisor})",
            f"set_reduce_scatter_unused_params({self.zeros_for_unused})",
            f"set_reduce_scatter_max_input_buffers({self.depth})",
            f"set_custom_reduce_scatter({self.custom})",
            f"set_separate_reduce_scatter_group({self.separate_group})",
        ]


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
        self.latest_copy: Event | None = None
        """Follows all that is queued on the all-reduce stream, so one wait of the host serves every unit."""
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
        self,
        outputs: list[torch.Tensor],
        inputs: list[torch.Tensor],
        group: dist.ProcessGroup,
        settings: ReduceSettings,
    ) -> Handle:
        context, collectives = self.context, self.context.platform.collectives
        group = separate_group(group) if settings.separate_group else group
        if settings.custom or outputs[0].dtype in SUMMED_ON_THE_WIRE:
            # The buffers are that stream's until the caller's waits for the handle.
            with context.lend_to(context.reduce_scatter_stream):
                return (settings.custom or collectives).reduce_scatter_coalesced(outputs, inputs, group)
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


def separate_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A second group of the same ranks, whose collectives do not queue behind those of `group`."""

    def make() -> dist.ProcessGroup:
        ranks, timeout = dist.get_process_group_ranks(group), compat.group_timeout(group)
        if ranks != sorted(ranks):
            raise ValueError(
                f"A separate reduce-scatter group needs shards in the order of ranks, not {ranks}."
            )
        return dist.new_group(ranks, timeout, dist.get_backend(group), use_local_synchronization=True)

    return owned_by(group, separate_group, make)


def _summing(handle: Handle, parts: torch.Tensor, output: torch.Tensor) -> Handle:
    def finish() -> None:
        handle.wait()
        torch.sum(parts.view(-1, output.numel()), dim=0, out=output)

    return Handle(finish)
