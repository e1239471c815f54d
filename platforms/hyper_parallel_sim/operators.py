"""The torch modes that see each operator, and record what it reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hyper_parallel_sim.clocks import host
from hyper_parallel_sim.collectives import functional_flights, start_collective
from hyper_parallel_sim.memory import Access, Allocation, Operation, findings
from hyper_parallel_sim.regions import Region
from hyper_parallel_sim.schemas import Kind, Signature, dense_tensors, signature

Refusal = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]
"""Raises if the simulated device could not run an operator on these arguments."""

_Touch = tuple[Allocation, Access, Operation]


class OperatorWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.refusals: list[Refusal] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs)
        if any(type_.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for type_ in types):
            # A subclass such as DTensor unwraps its tensors, and its operators then come here again.
            return NotImplemented
        if func.namespace == "hyper_parallel":
            # The library's own operators launch collectives and kernels, which must be checked one by one.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        described = signature(func)
        kind = described.kind
        if kind is Kind.METADATA:
            return func(*args, **kwargs)
        findings.raise_deferred()
        for refuse in self.refusals:
            refuse(func, args, kwargs)
        if kind is Kind.COLLECTIVE:
            return start_collective(func, described, args, kwargs)
        if kind is Kind.RECORD_STREAM:
            return _allocation(args[0]).recorded_streams.add(args[1].stream_id)
        if kind is Kind.IS_PINNED:
            return _allocation(args[0]).pinned
        if kind is Kind.WAIT_TENSOR:
            functional_flights.wait(args[0])
            return func(*args, **kwargs)
        if kind is Kind.RESIZE:
            return _resize(func, args, kwargs)
        if kind is Kind.MAYBE_VIEW:
            result = func(*args, **kwargs)
            if all(view.untyped_storage() is args[0].untyped_storage() for view in dense_tensors(result)):
                return result
            return _run(func, described, args, kwargs, lambda: result)
        if kind is Kind.PIN:
            return _run(func, described, args, kwargs, args[0].clone, pinned=True)
        if kwargs.get("pin_memory"):
            unpinned = {**kwargs, "pin_memory": False}
            return _run(func, described, args, kwargs, lambda: func(*args, **unpinned), pinned=True)
        return _run(func, described, args, kwargs, lambda: func(*args, **kwargs))


class HostReadWatch(TorchFunctionMode):
    """Checks the host's reads that bypass the dispatcher, such as `tolist` and `numpy`, for races."""

    _READS = frozenset({torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.cpu})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._READS and type(args[0]) in (torch.Tensor, torch.nn.Parameter):
            findings.raise_deferred()
            operation = Operation.issue(f"Tensor.{func.__name__}")
            touches = _touches([(tensor, False) for tensor in dense_tensors(args[0])], operation, True)
            _record(touches)
            _wait_for_device(touches, operation)
        return func(*args, **(kwargs or {}))


def _run(
    func: Any, described: Signature, args: Any, kwargs: Any, compute: Callable[[], Any], pinned: bool = False
) -> Any:
    operation = Operation.issue(func)
    tensors = described.tensors(args, kwargs)
    # An empty out= argument is resized by the operator.
    unsized = [tensor for tensor, writes in tensors if writes and not tensor.untyped_storage().nbytes()]
    transfer = described.kind is Kind.COPY and _is_transfer(tensors, pinned)
    touches = _touches(tensors, operation, not transfer)
    result = compute()
    _record(touches)

    on_device = any(allocation.on_device for allocation, _, _ in touches)
    for allocation, access, _ in touches:
        allocation.on_device |= on_device and access.writes
    new_tensors = described.new_tensors(result)
    for tensor in new_tensors + unsized:
        storage = tensor.untyped_storage()
        allocation = Allocation.of(storage)
        if not allocation.history:
            allocation.pinned = pinned
            if touches:
                allocation.on_device = on_device
            allocation.allocate(storage, operation)
            if pinned and transfer and tensor.numel():
                allocation.record(Access(Region.of(tensor), True), operation)

    if described.kind is Kind.FUNCTIONAL_COLLECTIVE:
        functional_flights.start(operation, tensors, result)
    elif described.kind is Kind.HOST_READ or (transfer and not _is_non_blocking(args, kwargs)):
        _wait_for_device(touches, operation)
    return result


def _touches(tensors: list[tuple[torch.Tensor, bool]], operation: Operation, on_host: bool) -> list[_Touch]:
    """Check an operator's reads and writes for races, and return them to be recorded.

    With `on_host`, an access to pinned memory counts as the host's, and not the stream's.
    """
    touches = []
    for tensor, writes in tensors:
        if tensor.numel():
            allocation, access = _allocation(tensor), Access(Region.of(tensor), writes)
            by = operation.on(host) if allocation.pinned and on_host else operation
            allocation.check(access, by)
            touches.append((allocation, access, by))
    return touches


def _record(touches: list[_Touch]) -> None:
    for allocation, access, operation in touches:
        allocation.record(access, operation)


def _wait_for_device(touches: list[_Touch], operation: Operation) -> None:
    if any(allocation.on_device and not allocation.pinned for allocation, _, _ in touches):
        host.wait(operation.queue.clock)


def _resize(func: Any, args: Any, kwargs: Any) -> Any:
    storage = args[0].untyped_storage()
    before = storage.nbytes()
    result = func(*args, **kwargs)
    if storage.nbytes() != before:
        operation, allocation = Operation.issue(func), Allocation.of(storage)
        allocation.check_free(operation)
        allocation.allocate(storage, operation)
    return result


def _is_transfer(tensors: list[tuple[torch.Tensor, bool]], to_pinned: bool) -> bool:
    """Whether a copy has pinned memory on one side and device memory on the other."""
    sides = {_allocation(tensor).pinned for tensor, _ in tensors}
    return len(sides if len(tensors) > 1 else sides | {to_pinned}) == 2


def _is_non_blocking(args: Any, kwargs: Any) -> bool:
    return bool(args[2] if len(args) > 2 else kwargs.get("non_blocking"))


def _allocation(tensor: torch.Tensor) -> Allocation:
    return Allocation.of(tensor.untyped_storage())
