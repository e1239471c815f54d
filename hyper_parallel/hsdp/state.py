"""The one owner of a unit's state.

    SHARDED --start gather--> GATHERING --finish--> GATHERED --register--> UNSHARDED
       ^                                               ^                       |
       |                                               +---- KEPT <------------+
       +---- free, from any state; or keep a piece: SHARDED_POST_FORWARD

Only a gather and a reduction involve other ranks, and the schedule says when. A rank takes any other move
alone. As in FSDP2, the methods with a leading underscore are for the rest of this package.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from functools import partial

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import same_or_none
from hyper_parallel.distributed.host import either_mask
from hyper_parallel.hsdp.comm.all_gather import Piece
from hyper_parallel.hsdp.comm.context import outside_autograd, profiled
from hyper_parallel.hsdp.comm.gradients import Gradients
from hyper_parallel.hsdp.comm.reducer import Reducer, ReduceSettings
from hyper_parallel.hsdp.param_group import ParamGroup
from hyper_parallel.hsdp.placement import data_mesh
from hyper_parallel.hsdp.policies import DataParallelMeshDims, MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.hsdp.registry import Registry, Scope
from hyper_parallel.hsdp.schedule.record import Schedule
from hyper_parallel.hsdp.settings import Settings
from hyper_parallel.hsdp.shard_params import PlacementFn, checked_options, shard_params
from hyper_parallel.hsdp.structure import STATE_ATTRIBUTE, Structure, paths_below
from hyper_parallel.platform.lookup import platform_for


class ShardedState(Enum):
    SHARDED = auto()
    SHARDED_POST_FORWARD = auto()
    """This rank also has a piece of the unsharded parameters, which its neighbours complete."""
    GATHERING = auto()
    GATHERED = auto()
    """The unsharded parameters have their bytes, but the modules hold the sharded ones."""
    KEPT = auto()
    """Likewise, except that `module.weight` is the unsharded one, as a fused loss needs."""
    UNSHARDED = auto()


_WITHOUT_BYTES = (ShardedState.SHARDED, ShardedState.SHARDED_POST_FORWARD)
_IN_MODULES = (ShardedState.KEPT, ShardedState.UNSHARDED)


class UnshardHandle(fsdp.UnshardHandle):
    """An unshard in flight."""

    def __init__(self, state: HSDPState) -> None:
        self._state: HSDPState | None = state

    def wait(self) -> None:
        """Register the unsharded parameters, and let the current stream use them."""
        state, self._state = self._state, None
        if state is not None:
            state.wait_for_unsharded()


class HSDPState:
    """Shards the parameters of `modules`, and moves them and their gradients when told to.

    `fully_shard` makes one and drives it from hooks; its arguments mean the same here. Every rank makes
    the same calls in the same order. Any method may be called twice.
    """

    def __init__(
        self,
        modules: nn.Module | Sequence[nn.Module],
        *,
        mesh: DeviceMesh,
        shard_placement_fn: PlacementFn | None = None,
        mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
        offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
        ignored_params: Collection[nn.Parameter] | None = None,
        dp_mesh_dims: DataParallelMeshDims | None = None,
        replicate_params: Collection[nn.Parameter] | None = None,
        bucket_bytes: int | None = None,
    ) -> None:
        data = data_mesh(mesh, dp_mesh_dims)
        platform = platform_for(mesh.device_type)
        self._registry: Registry[HSDPState] = Registry.of(platform)
        own = self._registry.scope_of(data.mesh)
        agreement = own.agreement
        with agreement.all_or_none("fully_shard", ValueError):
            options = checked_options(
                data,
                mp_policy,
                offload_policy,
                shard_placement_fn,
                ignored_params,
                replicate_params,
                bucket_bytes,
            )
        self._id: int = agreement.meet("fully_shard", self._registry.next_id)
        self._modules = [modules] if isinstance(modules, nn.Module) else list(modules)
        self._name = "+".join(type(module).__name__ for module in self._modules)
        self._params = shard_params(self._modules, self._id, self._name, options, platform, agreement)
        meshes = dict.fromkeys([data.mesh, *(param.sharding.data_mesh for param in self._params)])
        self._scope = self._root_scope = self._registry.scope_with(own, meshes)
        """Of its own meshes; and of all the meshes within it, for when it is the outermost unit."""
        agreement = self._scope.agreement
        if self._scope is not own:
            self._id = agreement.meet("fully_shard", self._id)
        self._mp_policy, self._settings = options.mp_policy, Settings[HSDPState]()
        self._process_groups = {group for each in meshes for group in each.get_all_groups()}
        self._registry.next_id, self._registry.units[self._id] = self._id + 1, self

        self._state = ShardedState.SHARDED
        self._group = ParamGroup(self._id, self._params, options.mp_policy, self._registry.context)
        self._gradients = Gradients(self._params, self._registry.context, bucket_bytes)
        self._piece: Piece | None = None
        self._is_checked = False
        """The buffers fit the sharded parameters, and those are on their device."""
        self._gathered_versions: list[int] | None = None
        """Of the shards. None if they may have changed, unseen, since they were gathered."""
        self._is_for_backward_only = False
        """A new forward cannot trust the bytes, since a write through `.data` leaves no trace."""
        self._is_pinned = False
        """A graph that we cannot watch holds the unsharded parameters, so their bytes must stay."""
        self._is_held = False
        """It was unsharded by hand. `hooks/held.py` says when it then stays so."""
        self._holds_inner = False
        """So were all units within it."""
        self._times_freed = 0
        """Counts those too that only a prefetch held off."""
        self._running = 0
        """How many of its forwards are under way."""
        self._members_run: dict[nn.Module, object] = {}
        """Of a list of modules, those that have run so far, with their calls."""
        self._awaiting_backward: weakref.WeakSet[object] = weakref.WeakSet()
        """The calls that left the bytes in place, and whose backward is still to come."""

        self._structure = Structure(self._modules)
        self._inner: list[HSDPState] = []
        self._is_root, self._place = True, 0
        self._last_root = weakref.ref(self)
        self._schedules: list[Schedule] = []
        """Of the passes that it was the root of."""

        # Values may still be set after sharding, so the first gather makes the replicas equal again.
        self._was_equalised, self._equalises_at_gather = False, True
        if not agreement.meet("fully_shard", any(param.local.is_meta for param in self._params)):
            self._equalise_replicas()

    def __str__(self) -> str:
        return f"unit {self._id} ({self._name})"

    @property
    def is_unsharded(self) -> bool:
        """Whether the modules hold the unsharded parameters."""
        return self._state is ShardedState.UNSHARDED

    def shard(self) -> None:
        """Register the sharded parameters, and free the unsharded ones."""
        self._is_pinned = False
        self._free()

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather and register the unsharded parameters. With `async_op`, return at once, with a handle."""
        if async_op:
            self.prefetch()
            return UnshardHandle(self)
        self._refresh()
        place = f"the all-gather of {self}"
        by_hand = not self._gather_within_pass()
        if by_hand and not self._scope.agreement.meet(place, self._is_fresh(), min):
            self._start_gather()
        self._to_unsharded()
        self._is_held |= by_hand and not self._running
        return None

    def prefetch(self) -> None:
        """Start gathering, without waiting for the device or for any other rank."""
        self._refresh()
        if not self._gather_within_pass() and not self._is_fresh():
            self._scope.agreement.check_later(f"the all-gather of {self}")
            self._start_gather(has_met=False)

    def wait_for_unsharded(self) -> None:
        """Finish a gather that was started, and register its parameters. Without one, do nothing."""
        if self._has_bytes:
            self.unshard()

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        """While False, gradients accumulate on each rank, whole, and nothing is reduced."""
        self._settings.change_reduce(sync=bool(requires_grad_sync), all_reduce=bool(requires_grad_sync))

    def set_grad_ready(self, param: torch.Tensor) -> None:
        """Take the gradient of `param`, given as its sharded or its unsharded form, for `reduce_grads`."""
        for index, own in enumerate(self._params):
            if param is own.sharded or param is own.unsharded:
                self._collect_grad(index)
                return
        raise ValueError(f"This parameter, of shape {tuple(param.shape)}, does not belong to {self}.")

    def reduce_grads(self) -> None:
        """Reduce the gradients that are ready on any rank, and add them to the sharded parameters'."""
        settings, gradients, scope = self._reduce_settings(), self._gradients, self._scope
        own = [self._reduce_facts(settings), gradients.can_reduce(settings), hex(gradients.contributed)]
        facts, is_due, used = scope.agreement.meet(f"the reduce-scatter of {self}", own, _combine_reductions)
        if facts is None:
            self._require_same_reduction(settings)
        if is_due:
            self._reduce(None, int(used, 16), settings, scope.reducer)
            with outside_autograd():
                scope.reducer.drain()
            self._attach_grads(int(used, 16))

    def zero_grads(self) -> None:
        """Drop all gradients: the sharded parameters', and those that are not reduced yet."""
        self._discard_grads()
        for param in self._params:
            param.sharded.grad = None

    # Its place in the model.

    def _take_over_modules(self, on_grad: Callable[[HSDPState, int], None]) -> None:
        """Become what `fully_shard` made of the modules, and enclose the units within them."""
        # Weak, since the garbage collector cannot see through a tensor's hooks to free the model.
        self._group.on_grad, paths = partial(_tell, on_grad, weakref.ref(self)), paths_below(self._modules)
        self._inner = list(dict.fromkeys(filter(None, (vars(each).get(STATE_ATTRIBUTE) for each in paths))))
        for place, unit in enumerate(self._inner, 1):
            unit._is_root, unit._place = False, place
            unit._name = "+".join(paths.get(module, type(module).__name__) for module in unit._modules)
            for param in unit._params:
                holder, name = param.slots[0]
                param.name = f"{paths[holder]}.{name}" if holder in paths else param.name
        scopes = [unit._scope for unit in (self, *self._inner) if unit._registry is self._registry]
        self._root_scope = self._registry.scope_over(scopes)
        for module in self._modules:
            vars(module)[STATE_ATTRIBUTE] = self

    def _is_within(self, scope: Scope) -> bool:
        return scope.reducer.context is self._registry.context and scope.covers(self._scope)

    # Forward.

    def _check_before_forward(self) -> None:
        if name := self._structure.added_parameter():
            raise RuntimeError(
                f"The parameter {name} was added to {self} after fully_shard, so nothing would reduce its "
                "gradient. Add it before, or call fully_shard on its module."
            )
        self._refresh()

    def _can_run_alone(self) -> bool:
        """Evaluation on weights that are kept gathered needs no other rank, so ranks may differ in it."""
        is_kept = self._settings.reshard_after_forward is False
        return is_kept and self._is_fresh() and not self._scope.agreement.has_unchecked

    def _pre_forward(self, root: HSDPState) -> None:
        self._to_unsharded()
        self._running += 1
        self._last_root = weakref.ref(root)

    def _post_forward(
        self, module: nn.Module, call: object, is_inner: bool, training: bool, keep: bool
    ) -> None:
        """`keep`: a later step of the schedule counts on the bytes."""
        self._running -= 1
        if self._running:
            return
        if self._is_held:
            return self._awaiting_backward.add(call)
        self._members_run[module] = call
        if is_inner and len(self._members_run) < len(self._modules):
            return self._to_sharded(keep_attribute=True)
        self._members_run.clear()
        self._reshard_after_forward(training, keep, call)

    def _post_recompute(self) -> None:
        """The backward that asked for it reshards."""
        self._running -= 1

    def _reshard_after_forward(self, training: bool, keep: bool, call: object = None) -> None:
        setting = self._settings.reshard_after_forward
        if setting is False or (setting is None and self._is_root and training):
            self._to_sharded(keep_attribute=True)
            if training and call is not None:
                self._awaiting_backward.add(call)
        elif self._awaiting_backward:
            self._to_sharded()
        else:
            self._free(keep, piece_for=setting if type(setting) is int and training else 0)

    def _end_forward_pass(self, training: bool) -> None:
        calls, self._members_run = list(self._members_run.values()), {}
        if calls and training:
            # The weights of a member that was not called may have been used all the same.
            self._awaiting_backward.update(calls)
        elif calls:
            self._reshard_after_forward(training, keep=False)
        if self._has_bytes and not self._is_held:
            # Trust kept bytes only if asked to keep them, and no step is due.
            is_kept = self._settings.reshard_after_forward is False
            self._is_for_backward_only = not is_kept or any(p.sharded.grad is not None for p in self._params)

    @property
    def _is_in_use(self) -> bool:
        return bool(self._running or self._members_run) or self._state is ShardedState.UNSHARDED

    # Backward.

    def _pre_backward(self, needs_weights: bool) -> None:
        if needs_weights:
            self._to_unsharded()

    def _backward_has_come(self, call: object) -> None:
        self._awaiting_backward.discard(call)

    def _pin(self) -> None:
        self._is_pinned = True

    @property
    def _stays_held(self) -> bool:
        return self._is_held and not (self._settings.reshard_after_backward or self._settings.reduce.sync)

    def _post_backward(self, keep: bool = False) -> None:
        self._gradients.end_backward()
        if self._running or self._members_run or self._stays_held:
            return
        reshards = self._settings.reshard_after_backward
        if not keep:
            self._is_for_backward_only = reshards
        if self._awaiting_backward or not reshards:
            self._to_sharded()
        else:
            self._free(keep)

    def _post_optimizer_step(self) -> None:
        """Some optimizers change the shards without leaving a trace."""
        if self._running:
            return
        self._gathered_versions, self._is_pinned = None, False
        self._awaiting_backward.clear()
        self._free()
        if self._gradients.is_holding:
            warnings.warn(
                f"The optimizer stepped without the gradients that {self} is holding back. Call "
                "set_requires_gradient_sync(True) before the last backward of a step.",
                stacklevel=2,
            )

    # The weights.

    @property
    def _has_bytes(self) -> bool:
        return self._state not in _WITHOUT_BYTES

    @property
    def _is_in_modules(self) -> bool:
        return self._state in _IN_MODULES

    def _is_fresh(self) -> bool:
        """Whether a forward may use the bytes that are here."""
        trusts = not self._is_for_backward_only or (self._settings.is_pipelined and self._awaiting_backward)
        return bool(self._has_bytes and trusts) and self._gathered_versions == self._versions()

    def _versions(self) -> list[int]:
        return self._group.versions()

    def _versions_in_use(self) -> list[int]:
        """Those of the shards that the unsharded parameters came from."""
        return self._gathered_versions or self._versions()

    def _index_of(self, tensor: torch.Tensor) -> int | None:
        """The unsharded parameter that `tensor` is a view of, if any."""
        return self._group.all_gather.index_of(tensor)

    def _refresh(self) -> None:
        """Catch up with what the user has done to the sharded parameters."""
        self._refresh_buffers()
        self._group.follow_requires_grad()

    def _refresh_buffers(self) -> None:
        if (event := self._settings.post_optim_event) is not None:
            self._registry.context.platform.current_stream().wait_event(event)
            self._settings.post_optim_event = None
        if self._group.follow_modules() or not self._is_checked:
            self._is_checked, self._gathered_versions = False, None
            if (specs := self._group.current_specs()) != self._group.specs:
                self.shard()
                self._group.make_buffers(specs)
                self._gradients.specs = specs
            self._is_checked = True

    def _gather_within_pass(self) -> bool:
        """During a pass, a gather is a step of its schedule like any other."""
        for scope in self._registry.scopes.values():
            if scope.open_pass is not None and self._is_within(scope):
                scope.open_pass.prefetch(self._id)
                return True
        return False

    def _start_gather(self, piece: Piece | None = None, has_met: bool = True) -> None:
        """`has_met`: all ranks are known to be here. With a `piece`, all of them have one."""
        if not self._is_checked:
            self._refresh()
        self._finish_gather()
        if self._equalises_at_gather and (has_met or not self._was_equalised):
            self._equalise_replicas()
        self._equalises_at_gather = False
        with (
            self._scope.agreement.in_step(f"the all-gather of {self}"),
            profiled("all_gather", self._name),
            outside_autograd(),
        ):
            self._group.all_gather.start(piece, self._settings.all_gather)
        if piece is None:
            versions = self._versions()
            self._is_pinned &= self._gathered_versions == versions
            self._gathered_versions = versions
        self._piece, self._is_for_backward_only = None, False
        self._registry.resident.add(self._id)
        self._registry.gathering[self._id] = self
        if self._state in _IN_MODULES or self._is_pinned:
            # Another rank needed it. Here the bytes may be read at any moment.
            self._finish_gather()
        else:
            self._state = ShardedState.GATHERING

    def _finish_gather(self, unpack: bool = True) -> None:
        """Order the caller's stream after the gather, if one is in flight."""
        if self._registry.gathering.pop(self._id, None):
            with (
                self._scope.agreement.in_step(f"the all-gather of {self}"),
                profiled("wait_for_all_gather", self._name),
                outside_autograd(),
            ):
                self._group.all_gather.wait()
                if unpack:
                    self._group.unpack()
            if self._state not in _IN_MODULES:
                self._state = ShardedState.GATHERED

    def _to_unsharded(self) -> None:
        self._finish_gather()
        if self._state is not ShardedState.UNSHARDED:
            assert self._has_bytes
            for param in self._params:
                param.to_unsharded()
            self._state = ShardedState.UNSHARDED

    def _to_sharded(self, keep_attribute: bool = False) -> None:
        """Register the sharded parameters. The bytes stay."""
        target = ShardedState.KEPT if keep_attribute else ShardedState.GATHERED
        if self._state is not target and self._state in _IN_MODULES:
            for param in self._params:
                param.to_sharded(keep_attribute)
            self._state, self._is_held, self._holds_inner = target, False, False

    def _register_shards_if_idle(self) -> None:
        if self.is_unsharded and not self._running and compat.backward_id() == -1:
            self._to_sharded(keep_attribute=True)

    def _free(self, keep: bool = False, piece_for: int = 0) -> None:
        """`piece_for`: leave the bytes spread over that many neighbours. `keep`: as in `_post_forward`."""
        self._to_sharded()
        self._times_freed += not self._is_pinned
        if keep or self._is_pinned or self._state is ShardedState.SHARDED:
            return
        keeps_piece = piece_for and self._has_bytes
        self._finish_gather(unpack=bool(keeps_piece))
        self._group.warn_of_lost_writes()
        with profiled("reshard", self._name):
            self._piece = self._group.all_gather.cut_piece(piece_for) if keeps_piece else None
            self._group.all_gather.free()
        self._state = ShardedState.SHARDED_POST_FORWARD if keeps_piece else ShardedState.SHARDED
        if not keeps_piece:
            self._registry.resident.discard(self._id)

    def _equalise_replicas(self) -> None:
        if any(param.tied for param in self._params):
            # Another unit's gather may be reading the shard.
            finish_gathers(self._registry)
        with self._scope.agreement.in_step(f"the broadcast of {self}"), outside_autograd():
            for param in self._params:
                param.equalise_replicas(self._registry.context.platform)
        self._was_equalised = True

    # The gradients.

    def _reduce_settings(self) -> ReduceSettings:
        self._group.follow_requires_grad() if self._is_checked else self._refresh()
        if self._settings.reduce.trainable != self._group.trainable:
            self._settings.change_reduce(trainable=self._group.trainable)
        return self._settings.reduce

    def _reduce_facts(self, settings: ReduceSettings) -> str:
        return f"{settings}, unfinished sums of {self._gradients.unfinished_layouts()}"

    def _require_same_reduction(self, settings: ReduceSettings) -> None:
        flags = [f"{p.name} {'trainable' if p.requires_grad else 'frozen'}" for p in self._params]
        lines = [*flags, *settings.as_setters(), self._reduce_facts(settings)]
        self._scope.agreement.require_same(f"how to reduce the gradients of {self}", lines, RuntimeError)

    @property
    def _held_grads(self) -> int:
        return self._gradients.held

    def _can_reduce(self, settings: ReduceSettings) -> bool:
        return self._gradients.can_reduce(settings)

    def _bucket_filled_by(self, index: int) -> int | None:
        return self._gradients.bucket_filled_by(index, self._settings.reduce.trainable)

    def _collect_grad(self, index: int) -> bool:
        if has_arrived := self._gradients.collect(index):
            self._registry.holding_grads[self._id] = self
        return has_arrived

    def _collect_grads(self) -> None:
        for index in range(len(self._group.specs)):
            self._collect_grad(index)

    def _count_all_as_used(self) -> None:
        self._gradients.held |= self._group.trainable
        self._registry.holding_grads[self._id] = self

    def _reduce(self, bucket: int | None, also: int, settings: ReduceSettings, reducer: Reducer) -> None:
        """One bucket, or else the rest."""
        name, gradients = str(self), self._gradients
        with (
            self._scope.agreement.in_step(f"the reduce-scatter of {name}"),
            profiled("reduce_scatter", self._name),
            outside_autograd(),
        ):
            if bucket is None:
                gradients.reduce(also, settings, self._settings.all_reduce_hook, reducer, name)
            else:
                gradients.reduce_bucket(bucket, settings, reducer, name)
        if gradients.is_holding:
            self._registry.holding_grads[self._id] = self
        else:
            self._registry.holding_grads.pop(self._id, None)

    def _attach_grads(self, used: int) -> list[nn.Parameter]:
        with outside_autograd():
            return self._gradients.attach(used)

    def _discard_grads(self) -> None:
        """Drop the gradients that have not reached the sharded parameters."""
        self._registry.holding_grads.pop(self._id, None)
        with outside_autograd():
            self._gradients.discard()


def finish_gathers(registry: Registry[HSDPState]) -> None:
    """The all-gather stream may be reading shards until this returns. Then the user may change them."""
    for state in list(registry.gathering.values()):
        state._finish_gather()
    registry.context.finish_reading_host_memory()


def _combine_reductions(ours: list, theirs: list) -> list:
    return [same_or_none(ours[0], theirs[0]), ours[1] or theirs[1], either_mask(ours[2], theirs[2])]


def _tell(
    on_grad: Callable[[HSDPState, int], None], state: weakref.ref[HSDPState], index: int, _: torch.Tensor
) -> None:
    if (alive := state()) is not None:
        on_grad(alive, index)
