"""Collectives built from sends and receives, which are several times faster than gloo's own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from hyper_parallel.platform import Collectives, Handle
from hyper_parallel_cpu.routes import Routes
from hyper_parallel_cpu.shared_memory import MAX_BYTES

Parts = Sequence[torch.Tensor]


class GlooCollectives(Collectives):
    def __init__(self, wire_dtypes: frozenset[torch.dtype]) -> None:
        super().__init__(wire_dtypes)
        self._idle_scratch: list[torch.Tensor] = []

    def start_all_gather(self, output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> Handle:
        return _move(_by_rank([output], group), [[input]] * group.size(), group)

    def start_all_gather_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        return _move(_by_rank(outputs, group), [inputs] * group.size(), group)

    def start_all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        group: dist.ProcessGroup,
    ) -> Handle:
        incoming, outgoing = output.split_with_sizes(output_splits), input.split_with_sizes(input_splits)
        return _move([[part] for part in incoming], [[part] for part in outgoing], group)

    def start_reduce_scatter(
        self, output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup
    ) -> Handle:
        return self._reduce([output], [input], group)

    def start_reduce_scatter_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        return self._reduce(outputs, inputs, group)

    def _reduce(self, outputs: list[torch.Tensor], inputs: Parts, group: dist.ProcessGroup) -> Handle:
        routes, outgoing = Routes.of(group, MAX_BYTES), _by_rank(inputs, group)
        # Shared memory is summed from where it lies. Only what comes by gloo needs a place to land.
        remote = [
            (p, at) for p in routes.peers for at, out in enumerate(outputs) if not routes.is_local(p, out)
        ]
        sizes = [outputs[at].nbytes for _, at in remote]
        scratch = self._take_scratch(sum(sizes))
        incoming = [list(outputs) for _ in outgoing]
        for (peer, at), landing in zip(
            remote, scratch[: sum(sizes)].split(sizes) if remote else (), strict=True
        ):
            incoming[peer][at] = landing.view(outputs[at].dtype)
        exchange = routes.start(incoming, outgoing, group)
        # A lone sum needs no copy of this rank's part to start from.
        totals = list(outgoing[group.rank()])
        if len(outputs) > 1 or not routes.peers:
            torch._foreach_copy_(totals := outputs, list(outgoing[group.rank()]))

        def finish() -> None:
            for peer in routes.peers:
                for places, parts in exchange.arrivals(peer):
                    if len(outputs) == 1:
                        totals[0] = torch.add(totals[0], parts[0], out=outputs[0])
                    else:
                        torch._foreach_add_([outputs[at] for at in places], parts)
            exchange.wait_for_sends()
            self._idle_scratch.append(scratch)

        return Handle(finish)

    def _take_scratch(self, nbytes: int) -> torch.Tensor:
        if self._idle_scratch and (scratch := self._idle_scratch.pop()).numel() >= nbytes:
            return scratch
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _by_rank(buffers: Parts, group: dist.ProcessGroup) -> list[Parts]:
    """For each rank, its slice of each buffer."""
    size = group.size()
    return list(zip(*[each.split_with_sizes([each.numel() // size] * size) for each in buffers], strict=True))


def _move(incoming: Sequence[Parts], outgoing: Sequence[Parts], group: dist.ProcessGroup) -> Handle:
    rank, routes = group.rank(), Routes.of(group, MAX_BYTES)
    exchange = routes.start(incoming, outgoing, group)
    for target, own in zip(incoming[rank], outgoing[rank], strict=True):
        if target.data_ptr() != own.data_ptr():
            target.copy_(own)

    def finish() -> None:
        for peer in routes.peers:
            for places, parts in exchange.arrivals(peer):
                if parts[0] is not incoming[peer][places[0]]:
                    torch._foreach_copy_([incoming[peer][at] for at in places], parts)
        exchange.wait_for_sends()

    return Handle(finish)
