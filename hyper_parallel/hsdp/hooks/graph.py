"""The hooks by which the backward of a call announces itself.

Backward usually enters through an output. It can also enter anywhere else: through a loss kept in an
attribute, or a feature taken by a hook. But no node can read a weight without unpacking a saved tensor, so
those are watched too.
"""

from __future__ import annotations

from typing import Any

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.hooks import held
from hyper_parallel.hsdp.hooks.backward import Backward
from hyper_parallel.hsdp.hooks.call import ForwardCall
from hyper_parallel.hsdp.state import HSDPState


class GraphWatch:
    """A context around one call's forward."""

    def __init__(self, call: ForwardCall) -> None:
        self.call = call
        self._unit_of_storage = call.state._registry.context.unit_of_storage
        self._first_node = compat.next_node_number()
        self._versions: dict[HSDPState, list[int]] = {}
        """Of each unit's shards, when one of its weights was first saved."""
        self._unchanged: tuple[int, HSDPState] | None = None
        self._outer: Any = None
        self._is_watching = False

    def start(self) -> None:
        if torch.is_grad_enabled() and compat.saved_tensor_hooks_allowed():
            # Only the innermost hooks run, so ours must call those of a checkpoint around the unit.
            self._outer = compat.current_saved_tensor_hooks()
            enclosing = getattr(self._outer[0], "__self__", None) if self._outer else None
            if isinstance(enclosing, GraphWatch) and enclosing.call in self.call.chain:
                self._outer = enclosing._outer
            compat.push_saved_tensor_hooks(self._pack, self._unpack)
            self._is_watching = True
        elif torch.is_grad_enabled():
            # As under `torch.func.grad`. Nothing would tell us when this graph reads a weight.
            self.call.state._pin()

    def stop(self) -> None:
        if self._is_watching:
            compat.pop_saved_tensor_hooks()
            self._is_watching = False

    def watch_output(self, output: torch.Tensor) -> torch.Tensor:
        if self._unit_of_storage.get(compat.storage_address(_in_graph(output))) == self.call.state._id:
            # A view of a weight would be freed under its user.
            output = output.clone()
        if (watched := _in_graph(output)).requires_grad and (self._is_watching or watched is output):
            # An in-place change of a view takes its node out of the graph, but not its base's.
            for tensor in (watched, compat.view_base(watched)):
                node = None if tensor is None else tensor.grad_fn
                if node is not None and compat.node_number(node) >= self._first_node:
                    node.register_prehook(self._before_node)
                    self.call.has_backward = True
        return output

    @compat.disable_compiler
    def _before_node(self, _: object) -> None:
        self._enter(self.call.state._settings.unshard_in_backward, None)

    def _enter(self, needs_weights: bool, owner: HSDPState | None) -> None:
        call = self.call
        also = None if owner is call.state else owner
        task = compat.backward_id()
        is_ready = call.is_running or (call.served_in == task and call.state.is_unsharded)
        if task != -1 and (also or not (is_ready or held.needs_no_pass(call.root))):
            Backward.of(call.root).enter(call, needs_weights, also)

    # These two run for every saved tensor, so their usual paths are short.

    def _pack(self, tensor: torch.Tensor) -> tuple[Any, int, HSDPState | None]:
        unit = self._unit_of_storage.get(compat.storage_address(tensor))
        owner = None if unit is None else self._owner(unit)
        if self._outer:
            return self._outer[0](tensor), 0, owner
        # Holding an output itself would tie it and its node in a cycle that is never freed.
        return tensor if tensor.is_leaf else tensor.detach(), compat.version(tensor), owner

    def _unpack(self, packed: tuple[Any, int, HSDPState | None]) -> torch.Tensor:
        tensor, version, owner = packed
        call, task = self.call, compat.backward_id()
        if self._outer:
            self._enter(True, None)
            # This may recompute other units, and free ours meanwhile.
            tensor = self._outer[1](tensor)
        elif compat.version(tensor) != version:
            raise _modified(f"a tensor of shape {tuple(tensor.shape)} in {call.state}")
        state = call.state
        is_ready = call.served_in == task and state.is_unsharded
        if owner is None:
            if not is_ready and state._settings.unshard_in_backward:
                self._enter(True, None)
            return tensor
        if not is_ready or owner is not state:
            self._enter(True, owner)
        if self._unchanged != (task, owner):
            self._check_weight(owner, tensor)
        return tensor

    def _owner(self, unit: int) -> HSDPState | None:
        """A saved weight may be another unit's, which left it in an attribute."""
        state = self.call.state
        owner = state if unit == state._id else state._registry.units.get(unit)
        if owner is not None and owner not in self._versions:
            self._versions[owner] = owner._versions_in_use()
        return owner

    def _check_weight(self, owner: HSDPState, tensor: torch.Tensor) -> None:
        then, now = self._versions[owner], owner._versions()
        if then == now:
            self._unchanged = (compat.backward_id(), owner)
        elif (index := owner._index_of(tensor)) is not None and then[index] != now[index]:
            raise _modified(owner._params[index].name)


def _in_graph(tensor: torch.Tensor) -> torch.Tensor:
    """What ordinary autograd sees of a tensor that `torch.func` has wrapped."""
    return torch.func.debug_unwrap(tensor) if compat.is_transforming() else tensor


def _modified(what: str) -> RuntimeError:
    # Autograd leaves this check to whoever hooks its saved tensors.
    return RuntimeError(
        f"One of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{what}. Change it after backward, or change a copy."
    )
