"""What an operator does to its arguments, read once from its schema."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import torch


class Kind(Enum):
    KERNEL = auto()
    METADATA = auto()
    MAYBE_VIEW = auto()
    """An operator like `reshape`, which returns a view where it can and else a copy."""
    RESIZE = auto()
    COPY = auto()
    HOST_READ = auto()
    """An operator whose result, or the result's shape, has to reach the host."""
    COLLECTIVE = auto()
    FUNCTIONAL_COLLECTIVE = auto()
    WAIT_TENSOR = auto()
    RECORD_STREAM = auto()
    PIN = auto()
    IS_PINNED = auto()


_KINDS = {
    "aten::_foreach_copy_": Kind.COPY,
    "aten::_pin_memory": Kind.PIN,
    "aten::_to_copy": Kind.COPY,
    "aten::_unsafe_view": Kind.METADATA,
    "aten::copy_": Kind.COPY,
    # torch tags this as if it always had a mask among its indices.
    "aten::index": Kind.KERNEL,
    "aten::is_pinned": Kind.IS_PINNED,
    "aten::is_same_size": Kind.METADATA,
    "aten::is_set_to": Kind.METADATA,
    "aten::lift_fresh": Kind.KERNEL,
    "aten::pin_memory": Kind.PIN,
    "aten::record_stream": Kind.RECORD_STREAM,
    "aten::resize_": Kind.RESIZE,
    "aten::resize_as_": Kind.RESIZE,
    "aten::set_": Kind.METADATA,
    "aten::unsafe_split": Kind.METADATA,
    "aten::unsafe_split_with_sizes": Kind.METADATA,
    "aten::_has_compatible_shallow_copy_type": Kind.METADATA,
    "c10d::barrier": Kind.METADATA,
    "c10d::monitored_barrier_": Kind.METADATA,
    "_c10d_functional::_wrap_tensor_autograd": Kind.METADATA,
    "_c10d_functional::wait_tensor": Kind.WAIT_TENSOR,
}
_NAMESPACES = {
    "c10d": Kind.COLLECTIVE,
    "_c10d_functional": Kind.FUNCTIONAL_COLLECTIVE,
    "prim": Kind.METADATA,
    "profiler": Kind.METADATA,
}


@dataclass(frozen=True)
class Signature:
    kind: Kind
    arguments: tuple[tuple[int, str, bool], ...]
    """The position and name of each tensor argument whose elements are used, and whether they are written."""
    fresh_results: tuple[bool, ...]

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[torch.Tensor, bool]]:
        """Return each tensor that a call uses, and whether it is written."""
        return [
            (tensor, writes)
            for index, name, writes in self.arguments
            for tensor in dense_tensors(args[index] if index < len(args) else kwargs.get(name))
        ]

    def new_tensors(self, result: Any) -> list[torch.Tensor]:
        results = (result,) if len(self.fresh_results) == 1 else result or ()
        fresh = [value for value, is_fresh in zip(results, self.fresh_results, strict=True) if is_fresh]
        return list(dense_tensors(fresh))


def dense_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in `value` that have plain, strided memory."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout is torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from dense_tensors(item)


@cache
def signature(operator: Any) -> Signature:
    if not isinstance(operator, torch._ops.OpOverload):
        # A higher-order operator has no schema. It reads its operands and returns new tensors.
        return Signature(Kind.KERNEL, tuple((index, "", False) for index in range(8)), (True,))
    schema = operator._schema
    name = schema.name.partition("::")[2]
    takes_shape_only = name.endswith("_like") or name.startswith("new_") or name == "lift_fresh"
    arguments = tuple(
        (index, argument.name, _is_written(operator, index, argument))
        for index, argument in enumerate(schema.arguments)
        if "Tensor" in str(argument.type) and (argument.is_out or not takes_shape_only)
    )
    kind = _kind(operator)
    always_fresh = kind in (Kind.MAYBE_VIEW, Kind.PIN) or name == "lift_fresh"
    return Signature(
        kind, arguments, tuple(always_fresh or not result.alias_info for result in schema.returns)
    )


def _kind(operator: torch._ops.OpOverload) -> Kind:
    if kind := _KINDS.get(operator._schema.name) or _NAMESPACES.get(operator.namespace):
        return kind
    if torch.Tag.inplace_view in operator.tags:
        return Kind.METADATA
    if operator.is_view:
        composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        return Kind.MAYBE_VIEW if composite else Kind.METADATA
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
        return Kind.HOST_READ
    return Kind.KERNEL


def _is_written(operator: torch._ops.OpOverload, index: int, argument: torch.Argument) -> bool:
    if operator.namespace == "c10d":
        # These schemas declare no writes. All but a send fill their first argument.
        return index == 0 and operator._schema.name != "c10d::send"
    return argument.alias_info is not None and argument.alias_info.is_write
