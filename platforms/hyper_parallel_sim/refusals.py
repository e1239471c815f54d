"""What NCCL, HCCL and the NPU refuse, though the CPU and gloo would run it."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

import hyper_parallel.platform
import hyper_parallel_ascend
from hyper_parallel_sim.memory import Allocation
from hyper_parallel_sim.race import calling_line
from hyper_parallel_sim.schemas import Kind, dense_tensors, signature

_LIBRARY = os.path.dirname(os.path.dirname(hyper_parallel.platform.__file__)) + os.sep
_BACKEND = os.path.dirname(hyper_parallel_ascend.__file__) + os.sep
_aten = torch.ops.aten
_NO_NPU_KERNEL = {
    _aten._foreach_mul.Tensor,
    _aten._foreach_mul_.Tensor,
    _aten._foreach_div.Tensor,
    _aten._foreach_div_.Tensor,
}
_SORTS = {_aten.sort.default, _aten.sort.stable}
_NOT_ON_HCCL = {dist.ReduceOp.RedOpType.__members__[name].value: name for name in ("AVG", "PREMUL_SUM")}


class Refused(RuntimeError):
    """Raised in simulation for a call that on the real device would fail, be slow or give another result."""


def refuse_as_cuda(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _refuse_buffers("NCCL", operator, args, kwargs, {torch.int16})


def refuse_as_ascend(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    reduces = signature(operator).kind is Kind.COLLECTIVE and "reduce" in operator.__name__
    _refuse_buffers(
        "HCCL", operator, args, kwargs, {torch.float64, torch.bool, torch.uint8} if reduces else set()
    )
    if reduces and (op := next(arg for arg in args if _is_reduce_op(arg)).op()) in _NOT_ON_HCCL:
        raise Refused(f"HCCL has no native {_NOT_ON_HCCL[op]}. Sum, then scale.")
    # Host and device tensors look alike here, so these rules bind only the library, not its caller.
    if operator in _NO_NPU_KERNEL and _called_by_library():
        raise Refused(
            f"torch-npu has no kernel for {operator}. Ask capabilities.foreach_tensor_scalar before you "
            "give a foreach operator a tensor as its scalar."
        )
    if operator.__name__.startswith("_foreach") and _called_by_library():
        _refuse_foreach(operator, args)
    if operator in _SORTS and not args[0].is_floating_point() and _called_by_library():
        raise Refused(f"An NPU sorts integers on its slow AI CPU. Use kernels.argsort, at {calling_line()}")
    dtypes = [kwargs.get("dtype"), *(tensor.dtype for tensor in dense_tensors(args))]
    if torch.float64 in dtypes and _called_by_library():
        raise Refused(f"An NPU would compute {operator} in float32, not float64, at {calling_line()}")


def _refuse_foreach(operator: Any, args: tuple[Any, ...]) -> None:
    if operator.__name__.endswith(".ScalarList"):
        raise Refused(
            f"torch-npu runs {operator} as a loop. A list of scalars costs one launch for each tensor on an "
            f"NPU. Pass one scalar, at {calling_line()}"
        )
    for target, source in zip(*args[:2], strict=True) if operator is _aten._foreach_copy_.default else ():
        is_raw = (target.dtype, target.stride()) == (source.dtype, source.stride())
        if not is_raw and _is_pinned(target) != _is_pinned(source):
            raise Refused(
                "Between host and device, torch-npu's foreach copy ignores dtypes and strides. "
                f"Copy tensor by tensor, at {calling_line()}"
            )


def _is_pinned(tensor: torch.Tensor) -> bool:
    return Allocation.of(tensor.untyped_storage()).pinned


def _refuse_buffers(library: str, operator: Any, args: Any, kwargs: Any, dtypes: set[torch.dtype]) -> None:
    described = signature(operator)
    if described.kind is Kind.COLLECTIVE:
        for tensor, _ in described.tensors(args, kwargs):
            if not tensor.is_contiguous():
                raise Refused(f"{library} takes contiguous tensors only, in {operator}.")
            if tensor.dtype in dtypes:
                raise Refused(f"{library} does not take {tensor.dtype} in {operator}.")


def _is_reduce_op(argument: Any) -> bool:
    return isinstance(argument, torch.ScriptObject) and argument._type().name() == "ReduceOp"  # type: ignore[attr-defined]


def _called_by_library() -> bool:
    return calling_line().file.startswith((_LIBRARY, _BACKEND))
