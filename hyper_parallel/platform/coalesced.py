"""Collectives for a communication library that takes many buffers in one call."""

from __future__ import annotations

import torch
import torch.distributed as dist

from hyper_parallel._torch_compat import backend_name
from hyper_parallel.platform.collectives import Collectives, Handle


class CoalescingCollectives(Collectives):
    """Launches coalesced collectives by the process group's own methods.

    torch's coalescing manager is avoided: after an exception in it, later collectives silently do nothing.
    """

    def can_coalesce(self, group: dist.ProcessGroup, device: torch.device) -> bool:
        # gloo coalesces only host memory, and its coalesced all-gather corrupts the heap in torch 2.13: two
        # worker threads may free the string that names the group's last collective.
        return backend_name(group, device) != "gloo"

    def start_all_gather_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        if not self.can_coalesce(group, outputs[0].device):
            return super().start_all_gather_coalesced(outputs, inputs, group)
        return _start(
            group, "all_gather_single_coalesced", "allgather_into_tensor_coalesced", outputs, inputs
        )

    def start_reduce_scatter_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        if not self.can_coalesce(group, outputs[0].device):
            return super().start_reduce_scatter_coalesced(outputs, inputs, group)
        names = "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"
        return _start(group, *names, outputs, inputs)


def _start(
    group: dist.ProcessGroup, name: str, before_torch_2_13: str, *buffers: list[torch.Tensor]
) -> Handle:
    return Handle(getattr(group, name if hasattr(group, name) else before_torch_2_13)(*buffers).wait)
