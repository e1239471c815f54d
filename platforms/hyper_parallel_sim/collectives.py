"""torch.distributed's collectives, as work that is in flight until it is waited for."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from hyper_parallel_sim.backward import position
from hyper_parallel_sim.clocks import host
from hyper_parallel_sim.memory import Access, Allocation, Operation
from hyper_parallel_sim.regions import Region
from hyper_parallel_sim.schemas import Signature, dense_tensors

# C++ does not keep the Python half of a Work alive.
_unwaited: set[SimWork] = set()


class Flight:
    """Marks a collective's buffers as in use until `land`, so that a conflicting access is a race.

    The collective starts after the current stream's work so far.
    """

    def __init__(self, operation: Operation, buffers: list[tuple[torch.Tensor, bool]]) -> None:
        self._operation = operation
        self._claims = [
            (Allocation.of(tensor.untyped_storage()), Access(Region.of(tensor), writes))
            for tensor, writes in buffers
            if tensor.numel()
        ]
        for allocation, access in self._claims:
            allocation.check(access, operation.on(host) if allocation.pinned else operation)
        self._started = dict(operation.queue.clock)
        for allocation, access in self._claims:
            allocation.in_flight.append((access, operation))

    def land(self) -> None:
        """Record that the current stream has waited for the collective, and release its buffers.

        Another stream may use them only after it has waited for the current one.
        """
        queue = position.queue()
        queue.wait(self._started)
        landed = self._operation.on(queue)
        claims, self._claims = self._claims, []
        for allocation, access in claims:
            allocation.in_flight.remove((access, self._operation))
            # A collective on the host's memory is over when its wait returns.
            if not allocation.pinned:
                allocation.record(access, landed)


class SimWork(dist.Work):
    """The handle of a simulated collective, whose results appear at `wait` and no sooner.

    gloo runs on copies of the caller's tensors, and `wait` copies the results back.
    """

    def __init__(
        self, work: dist.Work, flight: Flight, copies: list[tuple[torch.Tensor, torch.Tensor, bool]]
    ):
        super().__init__()
        self._work, self._flight, self._copies = work, flight, copies
        self._waited = False
        _unwaited.add(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._waited:
            return True
        self._waited = True
        _unwaited.discard(self)
        self._flight.land()
        copies, self._copies = self._copies, []
        with torch._C._DisableTorchDispatch():
            self._work.wait(timeout)
            with torch.inference_mode():
                for buffer, copy, written in copies:
                    if written and buffer.untyped_storage().nbytes():
                        buffer.data.copy_(copy)
        return True

    def is_completed(self) -> bool:
        return self._waited or self._work.is_completed()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        results = [buffer for buffer, _, written in self._copies if written]
        self.wait()
        future.set_result(results)
        return future

    def _source_rank(self) -> int:
        return self._work._source_rank()


def start_collective(operator: Any, signature: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
    buffers = signature.tensors(args, kwargs)
    flight = Flight(Operation.issue(operator), buffers)
    try:
        if operator is torch.ops.c10d.allgather_into_tensor_coalesced_.default:
            return _gather_joined(flight, *args[:3])
        return _run_on_copies(flight, buffers, operator, args, kwargs)
    except BaseException:
        flight.land()
        raise


def _gather_joined(
    flight: Flight, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any
) -> Any:
    """Run a coalesced all-gather as a plain one, since gloo's coalesced form is unsafe."""
    joined = torch.cat([each.detach().flatten() for each in inputs])
    rows = joined.new_empty(dist.ProcessGroup.unbox(group).size(), joined.numel())
    _, boxed = torch.ops.c10d._allgather_base_(rows.view(-1), joined, group)
    parts = rows.split([each.numel() for each in inputs], dim=1)
    copies = [(output.view(part.shape), part, True) for output, part in zip(outputs, parts, strict=True)]
    return SimWork(dist.Work.unbox(boxed), flight, copies).boxed()


def _run_on_copies(
    flight: Flight, buffers: list[tuple[torch.Tensor, bool]], operator: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    copies = {id(tensor): tensor.detach().clone() for tensor, _ in buffers}
    originals = {id(copies[id(tensor)]): tensor for tensor, _ in buffers}
    result = operator(*tree_map_only(torch.Tensor, lambda t: copies.get(id(t), t), args), **kwargs)
    *tensors, boxed = result if isinstance(result, tuple) else (result,)
    work = SimWork(dist.Work.unbox(boxed), flight, [(t, copies[id(t)], writes) for t, writes in buffers])
    tensors = tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), tensors)
    return (*tensors, work.boxed()) if tensors else work.boxed()


def release_abandoned() -> None:
    """Let go of collectives whose handles were dropped, and so of their buffers."""
    _unwaited.clear()


class FunctionalFlights:
    """Tracks functional collectives, as DTensor uses them, until `wait_tensor` is called on their result."""

    def __init__(self) -> None:
        self._by_result: dict[Allocation, Flight] = {}

    def start(self, operation: Operation, buffers: list[tuple[torch.Tensor, bool]], result: Any) -> None:
        results = list(dense_tensors(result))
        flight = Flight(operation, [*buffers, *((tensor, True) for tensor in results)])
        self._by_result.update({Allocation.of(tensor.untyped_storage()): flight for tensor in results})

    def wait(self, tensor: torch.Tensor) -> None:
        if flight := self._by_result.pop(Allocation.of(tensor.untyped_storage()), None):
            flight.land()


functional_flights = FunctionalFlights()
