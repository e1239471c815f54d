"""What happens around a unit's forward: gather, cast, watch the graph, and afterwards reshard."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.context import profiled
from hyper_parallel.hsdp.hooks.backward import Backward, recover
from hyper_parallel.hsdp.hooks.call import ForwardCall
from hyper_parallel.hsdp.hooks.graph import GraphWatch
from hyper_parallel.hsdp.hooks.inputs import CastInputs, cast
from hyper_parallel.hsdp.hooks.nested import map_tensors
from hyper_parallel.hsdp.hooks.outermost import Forward
from hyper_parallel.hsdp.state import HSDPState

_NOTHING = nullcontext()


@partial(compat.disable_compiler, recursive=False)
def run_forward(
    state: HSDPState, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `forward` with the unit's weights in place. `torch.compile` sees `forward` alone."""
    run = _Run(state, module)
    try:
        args, kwargs = run.pre_forward(args, kwargs)
        output = run.watch(forward(*args, **kwargs))
    except BaseException as error:
        run.post_forward(error)
        raise
    run.post_forward(None)
    return output


class _Run:
    @compat.disable_compiler
    def __init__(self, state: HSDPState, module: nn.Module) -> None:
        self._state, self._module = state, module
        self._graph: GraphWatch | None = None
        self._inputs: CastInputs | None = None
        self._is_recomputing = compat.backward_id() != -1
        around = Forward.around(state)
        self._is_outermost = around is None
        if around is None:
            root = (state._last_root() or state) if self._is_recomputing else state
            recover(root)
            around = Forward(root)
        self._forward = around

    @compat.disable_compiler
    def pre_forward(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        state = self._state
        with profiled("pre_forward", state._name):
            with _untransformed():
                graph = self._unshard()
            policy, device = state._mp_policy, state._registry.context.device
            dtype = policy.param_dtype if policy.cast_forward_inputs else None
            moves = state._is_root and device.type != "cpu"
            if dtype or moves:
                self._inputs = CastInputs(dtype, device if moves else None)
                args, kwargs = self._inputs.cast(args, kwargs)
            graph.start()
        return args, kwargs

    def _unshard(self) -> GraphWatch:
        state, forward = self._state, self._forward
        parent = forward.stack[-1] if forward.stack else None
        if self._is_recomputing:
            backward = Backward.of(forward.root)
            call = ForwardCall(state, forward.root, parent or backward.current_call())
            backward.provide(call)
        else:
            state._check_before_forward()
            forward.unshard(state)
            call = ForwardCall(state, forward.root, parent)
        state._pre_forward(forward.root)
        forward.stack.append(call)
        self._graph = GraphWatch(call)
        if not self._is_recomputing:
            forward.prefetch_for(state)
        return self._graph

    @compat.disable_compiler
    def watch(self, output: Any) -> Any:
        state, graph = self._state, self._graph
        assert graph is not None
        if state._mp_policy.output_dtype:
            output = map_tensors(partial(cast, state._mp_policy.output_dtype), output)
        output = map_tensors(graph.watch_output, output, in_objects=True)
        if self._inputs:
            output = self._inputs.write_back(output, str(state))
        if self._is_outermost and not self._is_recomputing:
            has_backward = graph.call.has_backward
            with _untransformed():
                has_any_backward = self._forward.close(has_backward)
            if has_any_backward and not has_backward:
                # This rank happened to use nothing trainable, and must still join the others' backward.
                output = map_tensors(lambda each: graph.watch_output(_tracked(each)), output, in_objects=True)
        return output

    @compat.disable_compiler
    def post_forward(self, error: BaseException | None) -> None:
        with _untransformed():
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        forward = self._forward
        if error is None:
            try:
                return self._reshard(torch.is_grad_enabled())
            finally:
                if self._is_outermost:
                    forward.end()
        # The error that is on its way says more than one from the cleaning up would.
        with suppress(Exception):
            self._reshard(training=False)
        if self._is_outermost:
            if not self._is_recomputing:
                forward.fail(error)
            with suppress(Exception):
                forward.end()

    def _reshard(self, training: bool) -> None:
        if self._graph is None:
            return
        state, forward, call = self._state, self._forward, self._graph.call
        self._graph.stop()
        forward.stack.pop()
        call.is_running = False
        if self._is_recomputing:
            return state._post_recompute()
        with profiled("post_forward", state._name):
            call.time = [*forward.clock, -len(call.chain)]
            state._post_forward(
                self._module, call, bool(forward.stack), training, forward.is_prefetched(state)
            )


def _untransformed() -> AbstractContextManager[Any]:
    """Under `torch.func`, our own buffers must stay ordinary tensors."""
    return compat.outside_transforms() if compat.is_transforming() else _NOTHING


def _tracked(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor + torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)
