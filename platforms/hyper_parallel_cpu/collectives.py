"""Collectives built from sends and receives, which are several times faster than gloo's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from hyper_parallel.platform import Collectives, Handle
from hyper_parallel_cpu.routes import Message, Parts, Routes
from hyper_parallel_cpu.shared_memory import MAX_BYTES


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
        routes, outgoing = Routes.of(group), _by_rank(inputs, group)
        incoming = _messages(routes, [outputs] * routes.size)
        # Messages in shared memory are summed where they lie. Only those that come by gloo need a buffer.
        by_gloo = [message for message in incoming if not message.is_shared]
        scratch = self._give_landings(by_gloo) if by_gloo else None
        totals = list(outgoing[routes.rank])

        def add(message: Message, parts: list[torch.Tensor]) -> None:
            if len(outputs) == 1:
                totals[0] = torch.add(totals[0], parts[0], out=outputs[0])
            else:
                torch._foreach_add_([outputs[at] for at in message.places], parts)

        exchange = _exchange(routes, incoming, _messages(routes, outgoing), add)
        # With one output, the first addition reads this rank's part directly, and needs no copy.
        if len(outputs) > 1 or not routes.peers:
            torch._foreach_copy_(outputs, totals)

        def finish() -> None:
            exchange()
            if scratch is not None:
                self._idle_scratch.append(scratch)

        return Handle(finish)

    def _give_landings(self, messages: list[Message]) -> torch.Tensor:
        sizes = [message.nbytes for message in messages]
        scratch = self._idle_scratch.pop() if self._idle_scratch else None
        if scratch is None or scratch.numel() < sum(sizes):
            with torch.inference_mode(False):
                scratch = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        for message, landing in zip(messages, scratch[: sum(sizes)].split_with_sizes(sizes), strict=True):
            message.parts = [landing.view(message.parts[0].dtype)]
        return scratch


def _by_rank(buffers: Parts, group: dist.ProcessGroup) -> list[Parts]:
    """Return, for each rank, its slice of each buffer."""
    size = group.size()
    return list(zip(*[each.split_with_sizes([each.numel() // size] * size) for each in buffers], strict=True))


def _messages(routes: Routes, by_rank: Sequence[Parts]) -> list[Message]:
    return [message for peer in routes.peers for message in routes.messages(peer, by_rank[peer], MAX_BYTES)]


def _exchange(
    routes: Routes,
    incoming: list[Message],
    outgoing: list[Message],
    use: Callable[[Message, list[torch.Tensor]], None],
) -> Callable[[], None]:
    """Start all sends and receives, and return the function that finishes them."""
    for message in incoming:
        routes.expect(message)
    for message in outgoing:
        routes.send(message)

    def finish() -> None:
        for message in incoming:
            routes.receive(message, use)
        for message in outgoing:
            routes.wait(message)

    return finish


def _move(incoming: Sequence[Parts], outgoing: Sequence[Parts], group: dist.ProcessGroup) -> Handle:
    routes = Routes.of(group)
    finish = _exchange(routes, _messages(routes, incoming), _messages(routes, outgoing), _copy_out)
    for target, own in zip(incoming[routes.rank], outgoing[routes.rank], strict=True):
        if target.data_ptr() != own.data_ptr():
            target.copy_(own)
    return Handle(finish)


def _copy_out(message: Message, parts: list[torch.Tensor]) -> None:
    if message.is_shared:
        torch._foreach_copy_(message.parts, parts)
