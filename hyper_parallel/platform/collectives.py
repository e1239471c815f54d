"""Collectives on flat, contiguous buffers that the caller owns. NCCL, HCCL and gloo can all run them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.distributed as dist

Reduction = Literal["sum", "max"]

_REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
_REDUCIBLE = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64})


class Handle:
    """A collective in flight. Do not touch its buffers before `wait`, and call that exactly once."""

    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish: Callable[[], object] | None = finish

    def wait(self) -> None:
        """Make the current stream wait for the collective. The host need not block."""
        finish, self._finish = self._finish, None
        if finish is None:
            raise RuntimeError("This collective was already waited for. Call wait() exactly once.")
        finish()


class Collectives:
    """A platform's collectives. Each checks its arguments and calls a `start_*`, which backends override.

    Each collective starts after the work already on the current stream. Ranks are numbered within `group`.
    """

    def __init__(self, wire_dtypes: frozenset[torch.dtype]) -> None:
        self._wire_dtypes = wire_dtypes

    def __init_subclass__(cls) -> None:
        # If a subclass overrides a collective, an inherited coalesced form must not bypass the override.
        for name in ("start_all_gather", "start_reduce_scatter"):
            if name in vars(cls) and f"{name}_coalesced" not in vars(cls):
                setattr(cls, f"{name}_coalesced", getattr(Collectives, f"{name}_coalesced"))

    @property
    def coalesces(self) -> bool:
        """Whether a coalesced call is one launch, rather than one for each buffer.

        `hyper-parallel plan` uses this to count launches.
        """
        return type(self).start_all_gather_coalesced is not Collectives.start_all_gather_coalesced

    def all_gather(self, output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> Handle:
        """Fill `output` with every rank's `input`. `input` may be this rank's own slice of `output`."""
        _check_buffers("all_gather", output, input)
        _check_size("all_gather", "output", output, input.numel() * group.size())
        return self.start_all_gather(self._on_wire(output), self._on_wire(input), group)

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> Handle:
        """Fill `output` with the sum over ranks of this rank's slice of `input`."""
        _check_buffers("reduce_scatter", output, input)
        _check_reducible("reduce_scatter", input)
        _check_size("reduce_scatter", "input", input, output.numel() * group.size())
        return self.start_reduce_scatter(output, input, group)

    def all_gather_coalesced(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        """Run `all_gather` for each output and its input, in one launch where the backend can."""
        _check_pairs("all_gather_coalesced", outputs, inputs)
        if len(outputs) == 1:
            return self.all_gather(outputs[0], inputs[0], group)
        size = group.size()
        for output, input in zip(outputs, inputs, strict=True):
            _check_size("all_gather_coalesced", "output", output, input.numel() * size)
        dtype, *others = {input.dtype for input in inputs}
        if others or dtype not in self._wire_dtypes:
            # A coalesced call takes one dtype.
            outputs, inputs = ([buffer.view(torch.uint8) for buffer in each] for each in (outputs, inputs))
        return self.start_all_gather_coalesced(list(outputs), list(inputs), group)

    def reduce_scatter_coalesced(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        """Run `reduce_scatter` for each pair, in one launch where the backend can. All have one dtype."""
        _check_pairs("reduce_scatter_coalesced", outputs, inputs)
        if len(outputs) == 1:
            return self.reduce_scatter(outputs[0], inputs[0], group)
        _check_buffers("reduce_scatter_coalesced", *inputs)
        _check_reducible("reduce_scatter_coalesced", inputs[0])
        size = group.size()
        for output, input in zip(outputs, inputs, strict=True):
            _check_size("reduce_scatter_coalesced", "input", input, output.numel() * size)
        return self.start_reduce_scatter_coalesced(list(outputs), list(inputs), group)

    def all_reduce(self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Reduction = "sum") -> Handle:
        """Replace `tensor` with its sum or maximum over ranks."""
        _check_buffers("all_reduce", tensor)
        _check_reducible("all_reduce", tensor)
        if op not in _REDUCE_OPS:
            raise ValueError(f"all_reduce takes op 'sum' or 'max', not {op!r}. To average, sum and scale.")
        return self.start_all_reduce(tensor, group, op)

    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        group: dist.ProcessGroup,
    ) -> Handle:
        """Send `input_splits[r]` elements to rank r, and receive `output_splits[r]` from it."""
        _check_buffers("all_to_all", output, input)
        if not len(output_splits) == len(input_splits) == group.size():
            raise ValueError(
                f"all_to_all needs a split for each of {group.size()} ranks, "
                f"but got {len(output_splits)} output and {len(input_splits)} input splits."
            )
        if min(*output_splits, *input_splits) < 0:
            raise ValueError(f"all_to_all got a negative split in {output_splits} or {input_splits}.")
        _check_size("all_to_all", "output", output, sum(output_splits))
        _check_size("all_to_all", "input", input, sum(input_splits))
        scale = 1 if input.dtype in self._wire_dtypes else input.element_size()
        return self.start_all_to_all(
            self._on_wire(output),
            self._on_wire(input),
            [split * scale for split in output_splits],
            [split * scale for split in input_splits],
            group,
        )

    def broadcast(self, tensor: torch.Tensor, source: int, group: dist.ProcessGroup) -> Handle:
        """Replace `tensor` with that of rank `source`."""
        _check_buffers("broadcast", tensor)
        if not 0 <= source < group.size():
            raise ValueError(f"broadcast's source is a rank in the group of {group.size()}, not {source}.")
        return self.start_broadcast(self._on_wire(tensor), source, group)

    def start_all_gather(self, output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> Handle:
        return _handle(_renamed("all_gather_single", "all_gather_into_tensor")(output, input, group, True))

    def start_reduce_scatter(
        self, output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup
    ) -> Handle:
        reduce_scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
        return _handle(reduce_scatter(output, input, dist.ReduceOp.SUM, group, True))

    def start_all_gather_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        """Launch several all-gathers. By default this calls `start_all_gather` for each pair."""
        return _all_of([self.start_all_gather(*pair, group) for pair in zip(outputs, inputs, strict=True)])

    def start_reduce_scatter_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup
    ) -> Handle:
        """Launch several reduce-scatters. By default this calls `start_reduce_scatter` for each pair."""
        return _all_of(
            [self.start_reduce_scatter(*pair, group) for pair in zip(outputs, inputs, strict=True)]
        )

    def start_all_reduce(self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Reduction) -> Handle:
        return _handle(dist.all_reduce(tensor, _REDUCE_OPS[op], group, async_op=True))

    def start_all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        group: dist.ProcessGroup,
    ) -> Handle:
        return _handle(dist.all_to_all_single(output, input, output_splits, input_splits, group, True))

    def start_broadcast(self, tensor: torch.Tensor, source: int, group: dist.ProcessGroup) -> Handle:
        return _handle(dist.broadcast(tensor, group=group, async_op=True, group_src=source))

    def _on_wire(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype in self._wire_dtypes else tensor.view(torch.uint8)


def _renamed(name: str, before_torch_2_13: str) -> Callable[..., dist.Work]:
    # The function is looked up at each call, since importing torch-npu replaces some of torch.distributed's.
    return getattr(dist, name if hasattr(dist, name) else before_torch_2_13)


def _handle(work: dist.Work) -> Handle:
    return Handle(work.wait)


def _all_of(handles: list[Handle]) -> Handle:
    return Handle(lambda: [handle.wait() for handle in handles])  # type: ignore[func-returns-value]


def _check_pairs(collective: str, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    if not outputs or len(outputs) != len(inputs):
        raise ValueError(
            f"{collective} needs an input for each of one or more outputs, "
            f"but got {len(outputs)} outputs and {len(inputs)} inputs."
        )
    for output, input in zip(outputs, inputs, strict=True) if len(outputs) > 1 else ():
        _check_buffers(collective, output, input)


def _check_buffers(collective: str, *buffers: torch.Tensor) -> None:
    for buffer in buffers:
        if buffer.dim() != 1 or not buffer.is_contiguous():
            raise ValueError(
                f"{collective} takes flat, contiguous buffers, but got shape {tuple(buffer.shape)} "
                f"with strides {buffer.stride()}. Pass tensor.contiguous().view(-1)."
            )
        if buffer.dtype != buffers[0].dtype:
            raise ValueError(f"{collective} takes one dtype, but got {buffers[0].dtype} and {buffer.dtype}.")


def _check_size(collective: str, role: str, buffer: torch.Tensor, expected: int) -> None:
    if buffer.numel() != expected:
        raise ValueError(f"{collective} needs an {role} of {expected} elements, but got {buffer.numel()}.")


def _check_reducible(collective: str, buffer: torch.Tensor) -> None:
    if buffer.dtype not in _REDUCIBLE:
        raise ValueError(
            f"{collective} cannot reduce {buffer.dtype} on every platform. "
            "Use float32, bfloat16, float16, int32 or int64."
        )
