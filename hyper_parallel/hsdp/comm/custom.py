"""A user's own all-gather or reduce-scatter, with FSDP2's interface, in place of the platform's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.platform import Handle, Platform


class CustomComm:
    """Has the two coalesced methods of `Collectives`, and makes each one call on buffers of `comm`'s own.

    Those are filled, sent and emptied on the current stream alone, so `allocate` may reuse their memory.
    """

    def __init__(self, comm: Any, platform: Platform) -> None:
        if not callable(comm) or not callable(getattr(comm, "allocate", None)):
            raise TypeError(f"A custom collective needs the methods allocate and __call__, unlike {comm!r}.")
        self._comm, self._platform = comm, platform

    def __repr__(self) -> str:
        """The same on every rank."""
        return type(self._comm).__name__

    def all_gather_coalesced(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        if len({each.dtype for each in inputs}) > 1:
            outputs, inputs = ([buffer.view(torch.uint8) for buffer in each] for each in (outputs, inputs))
        widths = [each.numel() for each in inputs]
        rows = self._allocate(group.size() * sum(widths), inputs[0]).view(group.size(), -1)
        torch.cat(list(inputs), out=rows[group.rank()])
        self._call(output_tensor=rows.view(-1), input_tensor=rows[group.rank()], group=group)
        for output, columns in zip(outputs, rows.split(widths, dim=1), strict=True):
            output.view(group.size(), -1).copy_(columns)
        return self._handle()

    def reduce_scatter_coalesced(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        widths = [each.numel() for each in outputs]
        rows = self._allocate(group.size() * sum(widths), inputs[0])
        torch.cat([each.view(group.size(), -1) for each in inputs], dim=1, out=rows.view(group.size(), -1))
        total = self._allocate(sum(widths), inputs[0])
        self._call(output_tensor=total, input_tensor=rows, group=group, op=dist.ReduceOp.SUM)
        for output, part in zip(outputs, total.split(widths), strict=True):
            output.copy_(part)
        return self._handle()

    def _allocate(self, numel: int, like: torch.Tensor) -> torch.Tensor:
        return self._comm.allocate((numel,), dtype=like.dtype, device=like.device)

    def _call(self, **arguments: Any) -> None:
        if (work := self._comm(**arguments, async_op=False)) is not None:
            work.wait()

    def _handle(self) -> Handle:
        return Handle(self._platform.current_stream().record_event().wait)
