"""A unit's weights and gradients, and the moves between the states that its weights can be in.

    SHARDED --start_gather--> GATHERING --finish_gather--> GATHERED --to_unsharded--> UNSHARDED --hold--> HELD
       ^                                                      ^                           |
       |                                                      +--- KEPT <---to_sharded----+
       +---- free, from any state; or keep a piece: SHARDED_POST_FORWARD

Only a gather, the fill of a working copy before it, and a reduction involve other ranks, and the schedule
says when. A rank takes any other move alone.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import nn

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import digest
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.all_gather import AllGather, Piece
from hyper_parallel.hsdp.comm.context import outside_autograd, profiled
from hyper_parallel.hsdp.comm.extensions import CustomComm, has_extension
from hyper_parallel.hsdp.comm.plan import ParamSpec
from hyper_parallel.hsdp.comm.reduce import AllReduceHook, Gradients, Reducer, ReduceSettings
from hyper_parallel.hsdp.pack_plan import shard_of
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy, policy_for
from hyper_parallel.hsdp.registry import Registry, Scope, ranks_of
from hyper_parallel.platform import Event, Platform


class ShardedState(IntEnum):
    """The state of a unit's weights. States are ordered from sharded to fully unsharded, so they compare."""

    SHARDED = 0
    SHARDED_POST_FORWARD = 1
    """This rank also keeps a piece of the whole weights, since `reshard_after_forward` is a number."""
    GATHERING = 2
    GATHERED = 3
    """The unsharded parameters have their bytes, but the modules hold the sharded ones."""
    KEPT = 4
    """The modules hold the shards, but `module.weight` is the whole weight, as a fused loss needs."""
    UNSHARDED = 5
    HELD = 6
    """The user called `unshard()`."""
    HELD_AS_ROOT = 7
    """The user called `unshard()` on every nested unit too.

    They all stay unsharded through training forwards.
    """


SHARDED, SHARDED_POST_FORWARD, GATHERING, GATHERED, KEPT, UNSHARDED, HELD, HELD_AS_ROOT = ShardedState


@dataclass
class Settings:
    """A unit's settings, from `fully_shard` and from the `set_*` methods of `FSDPModule`."""

    mp_policy: MixedPrecisionPolicy
    bucket_bytes: int | None
    reduce: ReduceSettings = ReduceSettings()
    reshard_after_forward: int | None = None
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    forward_prefetch: list[ParamGroup] = field(default_factory=list)
    backward_prefetch: list[ParamGroup] = field(default_factory=list)
    schedule_replay: bool = True
    is_last_backward: bool = True
    all_gather: CustomComm | None = None
    all_reduce_hook: AllReduceHook | None = None
    post_optim_event: Event | None = None
    are_weights_fixed: bool = False
    """Whether the caller has promised to change no weight, so that forwards may share a working copy."""
    is_pipelined: bool = False
    """Whether a pipeline runs the unit. It changes no weight while a micro-batch awaits its backward."""

    def change_reduce(self, **changes: Any) -> None:
        self.reduce = replace(self.reduce, **changes)


class ParamGroup:
    """A unit's parameters, which are gathered, freed and reduced together, like FSDP2's `FSDPParamGroup`."""

    def __init__(
        self,
        unit: int,
        name: str,
        modules: Sequence[nn.Module],
        params: list[ShardedParam],
        settings: Settings,
        scope: Scope,
    ) -> None:
        self.id, self.modules, self.params, self.settings, self.scope = unit, modules, params, settings, scope
        self.name, self.label = name, f"unit {unit} ({name})"
        self.root_id = unit
        """The id of the outermost unit around this one, which stands for its model."""
        self.place = 0
        """The unit's position within its model."""
        self.thread = threading.get_ident()
        """The thread that last ran or gathered the unit. Passes of other threads leave the unit alone."""
        self.registry = registry_of(scope.context.platform)
        self.registry.units[unit], self.registry.scope_names[unit] = self, scope.name
        self.meshes = list(dict.fromkeys(param.sharding.data_mesh for param in params))
        self.process_groups = {
            *scope.groups,
            *(each for mesh in self.meshes for each in mesh.get_all_groups()),
        }
        self.by_ranks = _by_ranks(params)
        """For each set of ranks, by its digest, the mask of the parameters that lie on those ranks."""
        self.has_working_copy = any(param.sharding.replica_pack for param in params)

        self.state = SHARDED
        self.specs: tuple[ParamSpec, ...] = ()
        self.dtypes = ""
        """The dtypes of the shards, for ranks to compare, since `to` can change them on one rank alone."""
        self.all_gather = AllGather(unit, (), (), settings.mp_policy, scope.context)
        self.piece: Piece | None = None
        self.gathered_versions: list[int] | None = None
        """The shards' version counters at the last gather.

        None if they may have changed without a bump since.
        """
        self.times_freed = 0
        """How often the weights were freed, or would have been but for a prefetch."""
        self.running = 0
        """How many forwards of the unit are under way."""
        self._unsharded_versions: list[int] = []
        self._is_checked = False
        """Whether the buffers fit the sharded parameters, and those are on their device."""
        self._is_for_backward_only = False
        """Whether a new forward must gather again, since a write through `.data` bumps no version counter."""
        self._is_pinned = False
        self._members_run: dict[nn.Module, object] = {}
        """For a unit made from a list, the modules that have run so far, each with its forward call."""
        self._awaiting_backward: weakref.WeakSet[object] = weakref.WeakSet()
        """The forward calls that kept the unsharded parameters, and whose backward is still to come."""
        self._was_equalised = self._was_gathered = False

        self.grads = Gradients(params, scope.context, settings.bucket_bytes)
        self.trainable = 0
        """A mask of the parameters that require gradients."""
        self.grad_hook: Callable[[int, torch.Tensor], None] | None = None
        """The hook that autograd calls for each gradient, with the parameter's index and its tensor."""
        self.held_in: object = None
        """Identifies the last backward that left gradients here unreduced.

        Units that share it accumulate together.
        """
        self.is_half_differentiated = False
        """Whether an `autograd.grad` that kept the graph has gone through the unit since its last step."""
        self.is_missed_by_pipeline = False
        """Whether a zero-bubble schedule took the shards for the weights, and so lost their gradients."""
        self._hooked = 0

    def __str__(self) -> str:
        return self.label

    def enclose_in(self, root_id: int, place: int, paths: dict[nn.Module, str]) -> None:
        """Nest this unit in the root `root_id`, and name it and its parameters by their paths there."""
        self.root_id, self.place = root_id, place
        self.name = "+".join(paths.get(module, type(module).__name__) for module in self.modules)
        self.label = f"unit {self.id} ({self.name})"
        for param in self.params:
            holder, name = param.slots[0]
            param.name = f"{paths[holder]}.{name}" if holder in paths else param.name

    # The moves between states.

    def start_fill(self) -> None:
        """Launch the replicas' all-gather into the working copy, if the unit has one. A gather follows it."""
        if not self.has_working_copy:
            return
        if not self._is_checked:
            self.refresh()
        self.finish_gather()
        copy = self.all_gather.working_copy
        with (
            self.scope.agreement.in_step(f"the replicas' all-gather of {self.label}"),
            profiled("replica_all_gather", self.name),
            outside_autograd(),
        ):
            copy.start_fill()
            if self.state >= GATHERED and self.all_gather.views:
                # The unsharded parameters lie in the copy, and may be read at any moment.
                copy.wait()
        copy.versions, copy.is_for_backward_only = self.versions(), False

    def start_gather(self, piece: Piece | None = None, has_met: bool = True) -> None:
        """Launch the all-gather, from the shards or from the `piece` that was kept after forward.

        `has_met` says that the ranks have already confirmed to each other that all are launching it.
        """
        if not self._is_checked:
            self.refresh()
        if self.state is GATHERING:
            self.finish_gather()
        # Values may still be set after sharding, so the first gather makes the replicas equal again.
        if not self._was_gathered and (has_met or not self._was_equalised):
            self.equalise_replicas()
        self._was_gathered = True
        with (
            self.scope.agreement.in_step(f"the all-gather of {self.label}"),
            profiled("all_gather", self.name),
            outside_autograd(),
        ):
            self.all_gather.start(piece, self.settings.all_gather)
        if piece is None:
            versions = self.versions()
            self._is_pinned = self._is_pinned and self.gathered_versions == versions
            is_stale = self.has_working_copy and self.all_gather.working_copy.versions != versions
            self.gathered_versions = None if is_stale else versions
        self.piece, self._is_for_backward_only = None, False
        self.registry.gathering[self.id] = self
        before, self.state = self.state, GATHERING
        if before >= KEPT or self._is_pinned:
            # This rank had the weights and gathers for another. It may read them any moment, so it waits now.
            self.finish_gather()
            self.state = max(before, GATHERED)

    def finish_gather(self, unpack: bool = True) -> None:
        """Make the caller's stream wait for the gather, if one is in flight."""
        if self.state is not GATHERING:
            return
        self.state = GATHERED
        del self.registry.gathering[self.id]
        with (
            self.scope.agreement.in_step(f"the all-gather of {self.label}"),
            profiled("wait_for_all_gather", self.name),
            outside_autograd(),
        ):
            self.all_gather.wait(unpack)
            if unpack and not self._unsharded_versions:
                # An all-gather extension has only now made its unsharded parameter.
                self._unsharded_versions = self._current_unsharded_versions()
                self._follow_requires_grad()

    def to_unsharded(self) -> None:
        """Register the unsharded parameters, which have been gathered or are on their way."""
        if self.state < UNSHARDED:
            assert self.state >= GATHERING
            self.finish_gather()
            for param in self.params:
                param.to_unsharded()
            self.state = UNSHARDED

    def hold(self, as_root: bool = False) -> None:
        """Note that the user has unsharded the unit, and with `as_root` all units within it."""
        self.state = HELD_AS_ROOT if as_root else HELD

    def release(self) -> None:
        """Forget that the user has unsharded the unit, so that its forward reshards as usual."""
        self.state = min(self.state, UNSHARDED)

    def to_sharded(self, keep_attribute: bool = False) -> None:
        """Register the sharded parameters, but keep the memory of the unsharded ones."""
        target = KEPT if keep_attribute else GATHERED
        if self.state is not target and self.state >= KEPT:
            for param in self.params:
                param.to_sharded(keep_attribute)
            self.state = target

    def free(self, keep: bool = False, piece_for: int = 0) -> None:
        """Register the sharded parameters, and free the unsharded ones.

        With `keep`, nothing is freed, since a later step of the schedule counts on the weights. With
        `piece_for`, they stay spread over that many neighbouring ranks.
        """
        self.to_sharded()
        self.times_freed += not self._is_pinned
        if keep or self._is_pinned or self.state is SHARDED:
            return
        keeps_piece = piece_for > 0 and self.state >= GATHERING
        self.finish_gather(unpack=keeps_piece)
        if self._unsharded_versions and self._unsharded_versions != self._current_unsharded_versions():
            self._warn_of_writes()
        with profiled("reshard", self.name):
            self.piece = self.all_gather.cut_piece(piece_for) if keeps_piece else None
            self.all_gather.free()
        self.state = SHARDED_POST_FORWARD if keeps_piece else SHARDED

    def pin(self) -> None:
        """Keep the weights gathered until they are updated, for a graph whose reads bypass our hooks."""
        self._is_pinned = True

    def reshard(self) -> None:
        """Free the unsharded parameters, even if `pin` asked to keep them gathered."""
        self._is_pinned = False
        self.all_gather.working_copy.is_for_backward_only = True
        self.free()

    def register_shards_if_idle(self) -> None:
        if self.state >= UNSHARDED and not self.running and compat.backward_id() == -1:
            self.to_sharded(keep_attribute=True)

    # What a forward, a backward and the optimizer's step do to the weights.

    def pre_forward(self) -> None:
        self.to_unsharded()
        self.running += 1

    def post_forward(
        self, module: nn.Module, call: object, is_inner: bool, training: bool, keep: bool
    ) -> None:
        """End a `call` of `module`, and reshard once the whole unit has run. `keep` is as in `free`."""
        self.running -= 1
        if self.running:
            return
        if self.state >= HELD:
            return self._awaiting_backward.add(call)
        self._members_run[module] = call
        if is_inner and len(self._members_run) < len(self.modules):
            return self.to_sharded(keep_attribute=True)
        self._members_run.clear()
        self.reshard_after_forward(training, keep, call)

    def post_recompute(self) -> None:
        """End a recomputation. The unit stays unsharded, since the backward around it will reshard."""
        self.running -= 1

    def reshard_after_forward(self, training: bool, keep: bool, call: object = None) -> None:
        setting = self.settings.reshard_after_forward
        if setting is False or (setting is None and self.root_id == self.id and training):
            self.to_sharded(keep_attribute=True)
            if training and call is not None:
                self._awaiting_backward.add(call)
        elif self._awaiting_backward:
            self.to_sharded()
        else:
            self.free(keep, piece_for=setting if type(setting) is int and training else 0)

    def end_forward_pass(self, training: bool) -> None:
        calls, self._members_run = self._members_run.values(), {}
        if calls and training:
            # The weights of a member that was not called may have been used all the same.
            self._awaiting_backward.update(calls)
        elif calls:
            self.reshard_after_forward(training, keep=False)
        if GATHERING <= self.state < HELD:
            # The next forward may reuse the gathered weights only if the user asked to keep them, and no step
            # is due.
            is_kept = self.settings.reshard_after_forward is False
            self._is_for_backward_only = not is_kept or any(p.sharded.grad is not None for p in self.params)

    def backward_has_come(self, call: object) -> None:
        if self._awaiting_backward:
            self._awaiting_backward.discard(call)

    def post_backward(self, keep: bool = False) -> None:
        self.grads.end_backward()
        if self.running or self._members_run or self.stays_held:
            return
        reshards = self.settings.reshard_after_backward
        if not keep:
            self._is_for_backward_only = reshards
        if self._awaiting_backward or not reshards:
            self.to_sharded()
        else:
            self.free(keep)

    def post_optimizer_step(self) -> None:
        """Free the unsharded parameters after an optimizer's step, which may bump no version counter."""
        self.expire_working_copy()
        if self.running:
            return
        self.gathered_versions = None
        self._awaiting_backward.clear()
        self.reshard()
        if self.grads.is_holding:
            warnings.warn(
                f"The optimizer stepped without the gradients that {self} is holding back. Call "
                "set_requires_gradient_sync(True) before the last backward of a step.",
                stacklevel=2,
            )

    @property
    def is_in_use(self) -> bool:
        return bool(self.running or self._members_run) or self.state >= UNSHARDED

    @property
    def stays_held(self) -> bool:
        """Whether the user's `unshard()` lasts through a backward."""
        return self.state >= HELD and not (self.settings.reshard_after_backward or self.settings.reduce.sync)

    def is_fresh(self) -> bool:
        """Whether the weights are gathered or on their way, and current enough for a new forward."""
        trusts = not self._is_for_backward_only or (self.settings.is_pipelined and self._awaiting_backward)
        return bool(self.state >= GATHERING and trusts) and self.gathered_versions == self.versions()

    def is_copy_current(self) -> bool:
        """Whether the working copy has been filled since the last known change of the parameters."""
        versions = self.all_gather.working_copy.versions
        return versions is not None and versions == self.versions()

    def expire_working_copy(self) -> None:
        """Mark the working copy as stale, so that the next pass fills it again."""
        self.all_gather.working_copy.versions = None

    def can_run_alone(self) -> bool:
        """Whether an evaluation needs no other rank, since the weights are kept gathered."""
        is_kept = self.settings.reshard_after_forward is False
        return is_kept and self.is_fresh() and not self.scope.agreement.has_unchecked

    # Keeping up with what the user does to the parameters.

    def versions(self) -> list[int]:
        """Count the in-place changes of each sharded parameter, made through the DTensor or its shard."""
        return [compat.version(param.sharded) + compat.version(param.local) for param in self.params]

    def refresh(self) -> None:
        """Catch up with the user's changes to the parameters: replaced tensors, and `requires_grad`."""
        self.refresh_buffers()
        self._follow_requires_grad()

    def refresh_buffers(self) -> None:
        """Adopt parameters that `to`, `to_empty` or `load_state_dict` replaced, and refit the buffers."""
        if (event := self.settings.post_optim_event) is not None:
            self.scope.context.platform.current_stream().wait_event(event)
            self.settings.post_optim_event = None
        if any([param.follow_module() for param in self.params]) or not self._is_checked:
            self._is_checked, self.gathered_versions = False, None
            self.expire_working_copy()
            if (specs := tuple(map(self._spec_of, self.params))) != self.specs:
                self._make_buffers(specs)
            self._is_checked = True

    def stored_part(self, index: int) -> torch.Tensor:
        """Return a view of the part of an unsharded parameter that this rank stores."""
        param = self.params[index]
        assert param.unsharded is not None
        whole = compat.local_tensor(param.unsharded).detach()
        return param.sharding.piece_of(shard_of(whole, param.sharding.pack, param.sharding.rank))

    def is_exact_copy(self, index: int) -> bool:
        """Whether an unsharded parameter was gathered from the present shards, with no cast or extension."""
        param = self.params[index]
        if param.unsharded is None or self.specs[index].is_extended:
            return False
        return param.unsharded.dtype == param.local.dtype and self.gathered_versions == self.versions()

    def write_back(self, indices: Iterable[int]) -> None:
        """Copy these unsharded parameters, which were exact copies and have been changed, to their shards."""
        with torch.no_grad():
            for index in indices:
                self.params[index].local.copy_(self.stored_part(index))
        self.gathered_versions, self._unsharded_versions = self.versions(), self._current_unsharded_versions()

    def equalise_replicas(self) -> None:
        """Broadcast the first replica's shards to the other replicas."""
        if tied := {other.unit for param in self.params for other in param.tied}:
            # Another unit's gather may be reading the shard.
            finish_gathers(self.registry, lambda group: group.id in tied)
        with self.scope.agreement.in_step(f"the broadcast of {self}"), outside_autograd():
            for param in self.params:
                param.equalise_replicas(self.scope.context.platform, self.scope.context.launch_lock)
        self._was_equalised = True

    def _spec_of(self, param: ShardedParam) -> ParamSpec:
        param.check_device()
        sharding, policy = param.sharding, policy_for(param.slots, self.settings.mp_policy)
        spec = ParamSpec.under(policy, sharding.pack, param.local.dtype, param.device.offloaded)
        mesh, is_extended = self.meshes.index(sharding.data_mesh), has_extension(param.local)
        return replace(spec, mesh=mesh, is_extended=is_extended, replica_pack=sharding.replica_pack)

    def _make_buffers(self, specs: tuple[ParamSpec, ...]) -> None:
        self.reshard()
        with outside_autograd():
            self.all_gather.working_copy.wait()
            self.all_gather = AllGather(
                self.id, specs, self.params, self.settings.mp_policy, self.scope.context
            )
        self.specs = self.grads.specs = specs
        self.dtypes = " ".join(str(spec.master_dtype) for spec in specs)
        self._hooked, self._unsharded_versions = 0, [] if self.all_gather.extended else [0] * len(specs)

    def _follow_requires_grad(self) -> None:
        self.trainable = sum([param.follow_requires_grad() << at for at, param in enumerate(self.params)])
        if self.grad_hook and (unhooked := self.trainable & ~self._hooked):
            for index, param in enumerate(self.params):
                if unhooked >> index & 1 and param.unsharded is not None:
                    param.unsharded.register_post_accumulate_grad_hook(partial(self.grad_hook, index))
                    self._hooked |= 1 << index

    def _current_unsharded_versions(self) -> list[int]:
        return [compat.version(param.unsharded) for param in self.params]  # type: ignore[arg-type]

    def _warn_of_writes(self) -> None:
        before, self._unsharded_versions = self._unsharded_versions, self._current_unsharded_versions()
        for param, spec, old, new in zip(
            self.params, self.specs, before, self._unsharded_versions, strict=True
        ):
            if old != new:
                fate = (
                    "no other rank sees" if spec.uses_shard and not spec.replica_pack else "resharding drops"
                )
                self.expire_working_copy()
                warnings.warn(
                    f"{param.name} was changed in place while unsharded, and {fate} that change. "
                    "Change the sharded parameter instead.",
                    stacklevel=2,
                )

    # The gradients.

    def reduce_settings(self) -> ReduceSettings:
        """Return the present settings, and give the unsharded parameters their present `requires_grad`."""
        self._follow_requires_grad() if self._is_checked else self.refresh()
        if self.settings.reduce.trainable != self.trainable:
            self.settings.change_reduce(trainable=self.trainable)
        return self.settings.reduce

    def reduce_facts(self, settings: ReduceSettings) -> str:
        """Describe all that ranks must agree on to launch the same reductions."""
        return f"{settings.text}, unfinished sums of {self.grads.unfinished_layouts()}"

    def require_same_reduction(self, settings: ReduceSettings) -> None:
        flags = [f"{p.name} {'trainable' if p.requires_grad else 'frozen'}" for p in self.params]
        lines = [*flags, *settings.as_setters(), self.reduce_facts(settings)]
        self.scope.agreement.require_same(f"how to reduce the gradients of {self}", lines, RuntimeError)

    def collect_grads(self, indices: Iterable[int] | None = None) -> None:
        """Take over the gradients that lie on the unsharded parameters, or on those at `indices`."""
        for index in range(len(self.specs)) if indices is None else indices:
            self.grads.add(index, self.params[index].take_grad())

    def reduce_grads(self, bucket: int | None, also: int, settings: ReduceSettings, reducer: Reducer) -> None:
        """Start reducing `bucket`, or with None all that is left. The mask `also` adds frozen parameters."""
        with (
            self.scope.agreement.in_step(f"the reduce-scatter of {self.label}"),
            profiled("reduce_scatter", self.name),
            outside_autograd(),
        ):
            if bucket is None:
                self.grads.reduce(also, settings, self.settings.all_reduce_hook, reducer, self.label)
            else:
                self.grads.reduce_bucket(bucket, settings, reducer, self.label)

    def discard_grads(self) -> None:
        """Drop the gradients that have not reached the sharded parameters."""
        self.held_in, self.is_missed_by_pipeline = None, False
        with outside_autograd():
            self.grads.discard()


def registry_of(platform: Platform) -> Registry[ParamGroup]:
    return owned_by(None, (Registry, platform), lambda: Registry(platform))


def finish_gathers(registry: Registry[ParamGroup], is_wanted: Callable[[ParamGroup], bool]) -> None:
    """Wait until the all-gather stream has read the wanted units' shards, so that they may be changed."""
    for group in filter(is_wanted, list(registry.gathering.values())):
        group.finish_gather()
    registry.context.finish_reading_host_memory()


def _by_ranks(params: list[ShardedParam]) -> dict[str, int]:
    names = {mesh: digest(sorted(ranks_of(mesh)))[:8] for mesh in {param.sharding.mesh for param in params}}
    masks = dict.fromkeys(names.values(), 0)
    for index, param in enumerate(params):
        masks[names[param.sharding.mesh]] |= 1 << index
    return masks
