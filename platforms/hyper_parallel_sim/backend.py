"""The platform called `sim`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.platform import Capabilities, Collectives, Event, Kernels, Stream
from hyper_parallel.platform.coalesced import CoalescingCollectives
from hyper_parallel_cpu import CpuPlatform
from hyper_parallel_cpu.kernels import CompiledKernels, chosen_kernels
from hyper_parallel_cpu.products import Operands
from hyper_parallel_sim import streams
from hyper_parallel_sim.checking import checked, is_checking


class SimCollectives(CoalescingCollectives):
    """Coalesces as an accelerator does while checking is on, when the simulator stands in front of gloo."""

    def can_coalesce(self, group: dist.ProcessGroup, device: torch.device) -> bool:
        return is_checking()


class _WatchedKernels(CompiledKernels):
    """The CPU's compiled kernels, made visible to the race checker.

    The checker sees only torch's operators, so each product is followed by some that read and write the same
    memory.
    """

    def multiply(self, batches: Operands, beta: float, alpha: float, is_symmetric: bool) -> None:
        out, *factors, addend = batches
        super().multiply(batches, beta, alpha, is_symmetric)
        for read in (*factors, addend) if beta else factors:
            read.sum()
        out.mul_(1)


class SimPlatform(CpuPlatform):
    name = "sim"
    auto_priority = None

    @property
    def capabilities(self) -> Capabilities:
        # Pinning is simulated along with the operators.
        return self._capabilities[is_checking()]

    @cached_property
    def _capabilities(self) -> list[Capabilities]:
        cpu = CpuPlatform().capabilities
        return [replace(cpu, pinned_memory=pinned) for pinned in (False, True)]

    @cached_property
    def collectives(self) -> Collectives:
        # The simulator makes the calls that an accelerator would, and not the CPU's sends and receives.
        return SimCollectives(self.capabilities.wire_dtypes)

    @cached_property
    def kernels(self) -> Kernels:
        return chosen_kernels(_WatchedKernels)

    def new_stream(self) -> Stream:
        return streams.SimStream()

    def current_stream(self) -> Stream:
        return streams.current_stream()

    def stream(self, stream: Stream) -> AbstractContextManager[Any]:
        return streams.switched_to(stream)

    def new_event(self) -> Event:
        return streams.SimEvent()

    def synchronize(self) -> None:
        streams.synchronize()

    def describe(self) -> dict[str, str]:
        return {"device": f"simulated on the {super().describe()['device']}"}

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Raise `StreamRace` where two streams, or a stream and a collective, may collide."""
        with super().checking(), checked():
            yield
