"""The hooks that drive a unit from its forward, from autograd, from optimizers and from `state_dict`."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel import _torch_compat as compat
from hyper_parallel._torch_compat import backward_id, storage_address, version
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.context import NOTHING, profiled
from hyper_parallel.hsdp.init import UNIT_ATTRIBUTE, Structure, paths_below
from hyper_parallel.hsdp.inputs import CastInputs, cast, map_tensors
from hyper_parallel.hsdp.param_group import KEPT, SHARDED, UNSHARDED, ParamGroup, finish_gathers
from hyper_parallel.hsdp.registry import Registry
from hyper_parallel.hsdp.runtime import Backward, Forward, ForwardCall, Model, recover
from hyper_parallel.hsdp.state import HSDPState

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
"""A pair of saved-tensor hooks: one packs a tensor in forward, and the other unpacks it in backward."""


class Unit:
    """What `fully_shard` attaches to its modules: an `HSDPState`, with the hooks that drive it."""

    def __init__(self, state: HSDPState) -> None:
        self.state, self.group = state, state.group
        group, paths = state.group, paths_below(state.group.modules)
        found = (vars(module).get(UNIT_ATTRIBUTE) for module in paths)
        self.inner: list[Unit] = list(dict.fromkeys(filter(None, found)))
        for place, unit in enumerate(self.inner, 1):
            unit.group.enclose_in(group.id, place, paths)
        self.model = Model(group, [unit.group for unit in self.inner])
        self.last_model = weakref.ref(self.model)
        """The model whose forward last ran this unit."""
        self.structure = Structure(group.modules)
        # Weak, since the garbage collector cannot see through a tensor's hooks to free the model.
        group.grad_hook = partial(_on_grad, weakref.ref(self))
        owned_by(None, (_OptimizerHooks, group.registry), lambda: _OptimizerHooks(group.registry))
        for module in group.modules:
            vars(module)[UNIT_ATTRIBUTE] = self
            module.register_state_dict_pre_hook(partial(_register_shards, self.model))
            module.register_load_state_dict_pre_hook(partial(_before_load, self.model))
        by_holder: dict[nn.Module, list[int]] = defaultdict(list)
        for index, param in enumerate(group.params):
            by_holder[param.slots[0][0]].append(index)
            for holder, _ in param.slots:
                compat.set_parameter_table(holder, _WatchedParameters)
        # These hooks go on the modules that hold the parameters, since peft's `merge_and_unload` drops the
        # root.
        for holder, indices in by_holder.items():
            holder.register_state_dict_pre_hook(partial(_compare_copies, weakref.ref(group), indices))
            holder.register_state_dict_post_hook(_share_version_counters)


# The forward.


class UnitForward:
    """The context around one call of a unit: FSDP2's pre- and post-forward hooks, and cleanup after an error.

    `torch.compile` skips its methods, and compiles only the module's own forward.
    """

    @compat.never_compiled
    def __init__(self, unit: Unit, module: nn.Module) -> None:
        self._unit, self._module = unit, module
        self._call: ForwardCall | None = None
        self._hooks: _SavedTensorHooks | None = None
        self._inputs: CastInputs | None = None
        self._has_backward = False
        self._is_recomputing = backward_id() != -1
        around = Forward.around(unit.model)
        self._is_outermost = around is None
        model = (self._is_recomputing and unit.last_model()) or unit.model
        self._forward = around or Forward(model, self._is_recomputing)

    @compat.never_compiled
    def __enter__(self) -> UnitForward:
        return self

    @compat.never_compiled
    def pre_forward(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Unshard the unit, start watching what autograd saves, and return the cast inputs."""
        unit, group, forward = self._unit, self._unit.group, self._forward
        with profiled("pre_forward", group.name):
            if not self._is_recomputing and (name := unit.structure.added_parameter()):
                raise RuntimeError(
                    f"The parameter {name} was added to {group} after fully_shard, so nothing would reduce "
                    "its gradient. Add it before, or call fully_shard on its module."
                )
            with _untransformed():
                self._call = call = forward.enter(group, self._is_recomputing)
                unit.last_model, self._first_node = weakref.ref(forward.model), compat.next_node_number()
                if group.settings.forward_prefetch and not self._is_recomputing:
                    forward.prefetch_for(group)
            policy, device = group.settings.mp_policy, group.scope.context.device
            dtype = policy.param_dtype if policy.cast_forward_inputs else None
            moves = group.root_id == group.id and device.type != "cpu"
            if dtype or moves:
                self._inputs = CastInputs(dtype, device if moves else None)
                args, kwargs = self._inputs.cast(args, kwargs)
            if torch.is_grad_enabled() and compat.saved_tensor_hooks_allowed():
                self._hooks = _SavedTensorHooks(call, compat.current_saved_tensor_hooks())
                self._watched_before, _watched.call = _watched.call, call
            elif torch.is_grad_enabled():
                # Saved-tensor hooks are off, as under `torch.func.grad`, so nothing would tell us when this
                # graph reads a weight.
                group.pin()
        return args, kwargs

    @compat.never_compiled
    def post_forward(self, output: Any) -> Any:
        """Cast the outputs and register backward hooks. The outermost call also ends the forward pass."""
        group = self._unit.group
        if dtype := group.settings.mp_policy.output_dtype:
            output = map_tensors(partial(cast, dtype), output)
        output = map_tensors(self._watch_output, output, in_objects=True)
        for kept in self._unit.structure.tensor_attributes() if self._hooks else ():
            self._hook_node_of(kept)
        if self._inputs:
            output = self._inputs.write_back(output, group.label)
        if self._is_outermost and not self._is_recomputing:
            with _untransformed():
                has_any_backward = self._forward.close(self._has_backward)
            if has_any_backward and not self._has_backward:
                # This rank happened to use nothing trainable, and must still join the others' backward.
                output = map_tensors(lambda each: self._watch_output(_tracked(each)), output, in_objects=True)
        return output

    @compat.never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        forward = self._forward
        if self._hooks:
            compat.pop_saved_tensor_hooks()
            _watched.call = self._watched_before
        # If the forward raised, an error from the cleanup must not hide that one.
        with _untransformed(), NOTHING if error is None else suppress(Exception):
            try:
                if self._call:
                    forward.leave(
                        self._module, error is None and torch.is_grad_enabled(), self._is_recomputing
                    )
            finally:
                if self._is_outermost:
                    if error is not None:
                        forward.fail(error)
                    forward.end()

    def _watch_output(self, output: torch.Tensor) -> torch.Tensor:
        group, watched = self._unit.group, _in_graph(output)
        is_weight = storage_address(watched) in group.scope.context.unit_of_storage
        if is_weight and group.all_gather.index_of(watched) is not None:
            # The output is a view of a weight, whose memory resharding would free.
            watched = _in_graph(output := output.clone())
        if watched.requires_grad and (self._hooks or watched is output):
            self._has_backward |= self._hook_node_of(watched)
        return output

    def _hook_node_of(self, made: torch.Tensor) -> bool:
        """Hook the autograd node of `made`, so that backward unshards this unit first.

        Return False, and hook nothing, if this call did not compute `made`.
        """
        is_hooked = False
        # An in-place change of a view takes its node out of the graph, but not its base's.
        for tensor in (made, compat.view_base(made)):
            node = None if tensor is None else tensor.grad_fn
            if self._call and node is not None and compat.node_number(node) >= self._first_node:
                node.register_prehook(partial(_before_node, self._call))
                is_hooked = True
        return is_hooked


def _untransformed() -> AbstractContextManager[Any]:
    """Return a context that suspends `torch.func`'s transforms, which would wrap our own buffers."""
    return compat.outside_transforms() if compat.is_transforming() else NOTHING


def _in_graph(tensor: torch.Tensor) -> torch.Tensor:
    """Return what ordinary autograd sees of a tensor that `torch.func` may have wrapped."""
    return torch.func.debug_unwrap(tensor) if compat.is_transforming() else tensor


def _tracked(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor + torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)


# Autograd.


@compat.never_compiled
def _before_node(call: ForwardCall, _: object) -> None:
    _announce(call, call.group.settings.unshard_in_backward)


def _announce(call: ForwardCall, needs_weights: bool, also: ParamGroup | None = None) -> None:
    """Unshard the unit of `call`, and the unit `also`, before an autograd node that reads them runs."""
    task, model = backward_id(), call.model
    is_ready = call.is_running or (call.served_in == task and call.group.state >= UNSHARDED)
    if task != -1 and (also or not (is_ready or model.needs_no_pass())):
        Backward.of(model).enter(call, needs_weights, also)


@compat.never_compiled
def _on_grad(ref: weakref.ref[Unit], index: int, _: torch.Tensor) -> None:
    if (unit := ref()) is not None and (grad := unit.group.params[index].take_grad()) is not None:
        model = unit.last_model() or unit.model
        (model.backward or Backward.of(model)).add_grad(unit.group, index, grad)


class _SavedTensorHooks:
    """Saved-tensor hooks that unshard a unit whenever backward unpacks a tensor that its forward saved.

    The constructor pushes them on autograd's stack.

    Backward usually enters through an output. It can also enter through a loss kept in an attribute, or a
    feature taken by a hook. But no node can read a weight without unpacking a saved tensor.
    """

    def __init__(self, call: ForwardCall, outer: Hooks | None) -> None:
        self.call, self._unit_of_storage = call, call.group.scope.context.unit_of_storage
        enclosing = getattr(outer[0], "__self__", None) if outer else None
        is_ours = isinstance(enclosing, _SavedTensorHooks) and enclosing.call in call.chain
        self.outer: Hooks | None = enclosing.outer if enclosing and is_ours else outer
        """The enclosing hooks that are not ours, such as a checkpoint's.

        Autograd runs only the innermost pair, so ours call them.
        """
        self._versions: dict[ParamGroup, list[int]] = {}
        """The versions of each unit's shards, when one of its weights was first saved."""
        self._unchanged: tuple[int, ParamGroup] | None = None
        """The autograd call and the unit for which the shards were last found unchanged."""
        hooks = (self._pack_for_outer, self._unpack_for_outer) if self.outer else (self._pack, self._unpack)
        compat.push_saved_tensor_hooks(*hooks)

    # These two run for every saved tensor, so their usual paths are short.

    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int, ParamGroup | None]:
        address = storage_address(tensor)
        owner = self._owner(address) if address in self._unit_of_storage else None
        # Holding an output itself would tie it and its node in a cycle that is never freed.
        return tensor if tensor.is_leaf else tensor.detach(), version(tensor), owner

    def _unpack(self, packed: tuple[torch.Tensor, int, ParamGroup | None]) -> torch.Tensor:
        tensor, saved_version, owner = packed
        call, group = self.call, self.call.group
        if version(tensor) != saved_version:
            raise _modified(f"a tensor of shape {tuple(tensor.shape)} in {group}")
        is_served = call.served_in == backward_id() and group.state >= UNSHARDED
        if is_served and (owner is None or (owner is group and self._unchanged == (call.served_in, group))):
            return tensor
        return self._provide(owner, tensor)

    def _pack_for_outer(self, tensor: torch.Tensor) -> tuple[Any, ParamGroup | None]:
        assert self.outer
        address = storage_address(tensor)
        owner = self._owner(address) if address in self._unit_of_storage else None
        return self.outer[0](tensor), owner

    def _unpack_for_outer(self, packed: tuple[Any, ParamGroup | None]) -> torch.Tensor:
        assert self.outer
        (theirs, owner), call = packed, self.call
        # Their hook may read a weight. It may also recompute other units, and free ours meanwhile.
        _announce(call, True, None if owner is call.group else owner)
        return self._provide(owner, self.outer[1](theirs))

    def _owner(self, address: int) -> ParamGroup | None:
        """Return the unit that owns a saved weight.

        It may be another unit, which left the weight in an attribute.
        """
        group, unit = self.call.group, self._unit_of_storage[address]
        owner = group if unit == group.id else group.registry.units.get(unit)
        if owner is not None and owner not in self._versions:
            self._versions[owner] = owner.gathered_versions or owner.versions()
        return owner

    def _provide(self, owner: ParamGroup | None, tensor: torch.Tensor) -> torch.Tensor:
        """Unshard what backward needs, and return `tensor`.

        Raise if it is a weight whose shard changed since forward.
        """
        call, task = self.call, backward_id()
        if owner is not None or call.group.settings.unshard_in_backward:
            _announce(call, True, None if owner is call.group else owner)
        if owner is not None and self._unchanged != (task, owner):
            then, now = self._versions[owner], owner.versions()
            if then == now:
                self._unchanged = (task, owner)
            elif (index := owner.all_gather.index_of(tensor)) is not None and then[index] != now[index]:
                raise _modified(owner.params[index].name)
        return tensor


class _Watched(threading.local):
    call: ForwardCall | None = None
    """The innermost call in this thread whose saved tensors are watched."""


_watched = _Watched()


class _WatchedParameters(dict[str, Any]):
    """A module's `_parameters` dict, which notices saved-tensor hooks that other code pushes within a unit.

    Those would hide what is saved from ours. So when a weight is read under them, a pair of ours takes their
    place on autograd's stack and calls them, until their own context pops it.
    """

    @partial(compat.never_compiled, may_inline=True)
    def __getitem__(self, name: str) -> Any:
        weight = dict.__getitem__(self, name)
        if weight is not None and not torch.compiler.is_dynamo_compiling() and (call := _watched.call):
            top = compat.current_saved_tensor_hooks()
            if top and type(getattr(top[0], "__self__", None)) is not _SavedTensorHooks:
                compat.pop_saved_tensor_hooks()
                _SavedTensorHooks(call, top)
        return weight


def _modified(what: str) -> RuntimeError:
    # Autograd leaves this check to whoever hooks its saved tensors.
    return RuntimeError(
        f"One of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{what}. Change it after backward, or change a copy."
    )


# Optimizers and state dicts.


class _OptimizerHooks:
    """Global hooks that tell units of an optimizer's step, since some optimizers bump no version counter."""

    def __init__(self, registry: Registry[ParamGroup]) -> None:
        self._registry = registry
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._handles = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @compat.never_compiled
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        recover(self._registry)
        groups = self._registry.alive()
        gathering = _stepped_by(optimizer, list(self._registry.gathering.values()))
        finish_gathers(self._registry, gathering.__contains__)
        if optimizer not in self._checked:
            _refuse_unsharded(optimizer, groups)
            self._checked.add(optimizer)
        for group in _stepped_by(optimizer, [g for g in groups if g.is_missed_by_pipeline]):
            raise RuntimeError(
                f"{group} lacks gradients, since a zero-bubble schedule took its shards for its weights. "
                "Such a pipeline schedule computes gradients for the parameters that it finds on the "
                "stage's module, and those were still sharded. Call fully_shard on the module that you "
                "give to PipelineStage too."
            )
        for group, params in _stepped_by(optimizer, [g for g in groups if g.is_half_differentiated]).items():
            if trainable := [param for param in params if param.requires_grad]:
                group.is_half_differentiated = False
            if trainable and all(param.grad is None for param in trainable):
                warnings.warn(
                    f"{group} has no gradients, since only autograd.grad went through it, which misses "
                    "the shards. Call backward() instead.",
                    stacklevel=2,
                )

    @compat.never_compiled
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        params = (param for each in optimizer.param_groups for param in each["params"])
        # A foreach or fused step bumps no DTensor's version, so an earlier graph would read the new weights.
        increment_version([each for each in params if isinstance(each, DTensor) and each.grad is not None])
        alive = self._registry.alive()
        groups = [g for g in alive if g.state is not SHARDED or g.grads.is_holding or g.has_working_copy]
        for group in _stepped_by(optimizer, groups):
            group.post_optimizer_step()


def _stepped_by(optimizer: Optimizer, groups: list[ParamGroup]) -> dict[ParamGroup, list[nn.Parameter]]:
    """Map each unit in `groups` to its sharded parameters that `optimizer` updates, if it has any."""
    stepped = _ids_in(optimizer) if groups else set()
    found = {group: [p.sharded for p in group.params if id(p.sharded) in stepped] for group in groups}
    return {group: params for group, params in found.items() if params}


def _ids_in(optimizer: Optimizer) -> set[int]:
    return {id(param) for each in optimizer.param_groups for param in each["params"]}


def _refuse_unsharded(optimizer: Optimizer, groups: list[ParamGroup]) -> None:
    stepped = _ids_in(optimizer)
    for group in groups:
        for param in group.params:
            if id(param.unsharded) in stepped and param.sharded.requires_grad:
                raise RuntimeError(
                    f"This optimizer was made while {group} was unsharded, so it holds the whole copy of "
                    f"{param.name}, and would not train it. Call reshard() before you make an optimizer."
                )


def _register_shards(model: Model, *_: Any) -> None:
    model.recover()
    model.root.register_shards_if_idle()
    # A load may write to the tensors of a state dict through `.data`, which bumps no version counter.
    model.root.all_gather.working_copy.is_for_backward_only = True


def _before_load(model: Model, *_: Any) -> None:
    _register_shards(model)
    if model.root.state is KEPT:
        # `module.weight` would go on giving the values from before the load.
        model.root.to_sharded()


def _share_version_counters(holder: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Make a write to the shards in a state dict, as by `dcp.load`, count as a change of the parameters.

    A DTensor's `detach` gives its local tensor a version counter of its own.
    """
    for name, param in compat.own_parameters(holder).items():
        entry = state.get(prefix + name)
        if isinstance(entry, DTensor) and isinstance(param, DTensor) and entry is not param:
            local, detached = compat.local_tensor(param), compat.local_tensor(entry)
            if storage_address(detached) == storage_address(local) != 0 and detached.shape == local.shape:
                compat.set_local_tensor(entry, local.detach())


def _compare_copies(ref: weakref.ref[ParamGroup], indices: list[int], *_: Any) -> None:
    """Warn if an unsharded parameter was written through `.data`, since a state dict would lack that."""
    group = ref()
    if group is None or group.state < KEPT or group.gathered_versions != group.versions():
        return
    for index in indices:
        param = group.params[index]
        if param.unsharded is None or group.specs[index].is_extended:
            continue
        own = group.stored_part(index)
        if not torch.allclose(own, param.local.to(own), rtol=0, atol=0, equal_nan=True):
            warnings.warn(
                f"{param.name} differs from the whole copy that {group} has kept since its last forward. A "
                "state dict holds the shards, and so lacks what was written to that copy. Call reshard() on "
                "each unit before you write to `module.weight`, and after you write to `parameters()`.",
                stacklevel=2,
            )
