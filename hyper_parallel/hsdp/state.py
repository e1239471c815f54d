"""`HSDPState`: a unit without its hooks, which shards its modules and moves their weights when told to."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.agreement import same_or_none
from hyper_parallel.distributed.host import either_mask
from hyper_parallel.hsdp.comm.context import outside_autograd
from hyper_parallel.hsdp.init import Options, PlacementFn, data_mesh, shard_params
from hyper_parallel.hsdp.launcher import gather_within_pass, prefetch
from hyper_parallel.hsdp.param_group import GATHERING, UNSHARDED, ParamGroup, Settings, registry_of
from hyper_parallel.hsdp.policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
    as_our_policy,
)
from hyper_parallel.hsdp.registry import ranks_of
from hyper_parallel.platform.lookup import platform_for


class UnshardHandle(fsdp.UnshardHandle):
    """The handle of `unshard(async_op=True)`. Call `wait` before using the parameters."""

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
        shard_over_replicas: bool = False,
    ) -> None:
        data, platform = data_mesh(mesh, dp_mesh_dims), platform_for(mesh.device_type)
        registry = registry_of(platform)
        own = registry.scope_of(data.mesh)
        with own.agreement.all_or_none("fully_shard", ValueError):
            if bucket_bytes is not None and (type(bucket_bytes) is not int or bucket_bytes < 0):
                raise ValueError(
                    f"bucket_bytes must be None or a whole number of 0 or more, not {bucket_bytes!r}."
                )
            if not isinstance(shard_over_replicas, bool):
                raise ValueError(f"shard_over_replicas must be True or False, not {shard_over_replicas!r}.")
            options = Options(
                data,
                as_our_policy("mp_policy", mp_policy, MixedPrecisionPolicy),
                as_our_policy("offload_policy", offload_policy, CPUOffloadPolicy, OffloadPolicy),
                shard_placement_fn,
                list(ignored_params or ()),
                list(replicate_params or ()),
                bucket_bytes,
                shard_over_replicas,
            )
        unit = own.agreement.meet("fully_shard", next(reversed(registry.scope_names), -1) + 1)
        modules = [modules] if isinstance(modules, nn.Module) else list(modules)
        name = "+".join(type(module).__name__ for module in modules)
        params = shard_params(modules, unit, name, options, platform, own.agreement)
        meshes = dict.fromkeys(param.sharding.data_mesh for param in params)
        wider = [registry.scope_of(each) for each in meshes if not ranks_of(each) <= own.ranks[0]]
        scope = registry.scope_over([own, *wider])
        if scope is not own:
            unit = scope.agreement.meet("fully_shard", unit)
        self.group = ParamGroup(unit, name, modules, params, Settings(options.mp_policy, bucket_bytes), scope)
        if not scope.agreement.meet("fully_shard", any(param.local.is_meta for param in params)):
            self.group.equalise_replicas()
        for param in params:
            param.first_values = None

    def __str__(self) -> str:
        return self.group.label

    @property
    def is_unsharded(self) -> bool:
        """Whether the modules hold the unsharded parameters."""
        return self.group.state >= UNSHARDED

    def shard(self) -> None:
        """Register the sharded parameters, and free the unsharded ones."""
        self.group.reshard()

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather and register the unsharded parameters. With `async_op`, return at once, with a handle."""
        if async_op:
            self.prefetch()
            return UnshardHandle(self)
        group = self.group
        by_hand = not gather_within_pass(group)
        if by_hand and not group.scope.agreement.meet(f"the all-gather of {self}", group.is_fresh(), min):
            group.start_fill()
            group.start_gather()
        group.to_unsharded()
        if by_hand:
            # No pass will end and do this before the caller changes an offloaded shard.
            group.scope.context.finish_reading_host_memory()
        if by_hand and not group.running and group.state is UNSHARDED:
            group.hold()
        return None

    def prefetch(self) -> None:
        """Start gathering, without waiting for the device or for any other rank."""
        prefetch(self.group)

    def wait_for_unsharded(self) -> None:
        """Finish a gather that was started, and register its parameters. Without one, do nothing."""
        if self.group.state >= GATHERING:
            self.unshard()

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        """Turn gradient reduction on or off. While it is off, each rank accumulates whole gradients."""
        self.group.settings.change_reduce(sync=bool(requires_grad_sync), all_reduce=bool(requires_grad_sync))

    def set_grad_ready(self, param: torch.Tensor) -> None:
        """Take the gradient of `param`, given as its sharded or its unsharded form, for `reduce_grads`."""
        for index, own in enumerate(self.group.params):
            if param is own.sharded or param is own.unsharded:
                return self.group.collect_grads([index])
        raise ValueError(f"This parameter, of shape {tuple(param.shape)}, does not belong to {self}.")

    def reduce_grads(self) -> None:
        """Reduce the gradients that are ready on any rank, and add them to the sharded parameters'."""
        group, scope = self.group, self.group.scope
        settings = group.reduce_settings()
        own = [group.reduce_facts(settings), group.grads.can_reduce(settings), hex(group.grads.contributed)]
        facts, is_due, used = scope.agreement.meet(f"the reduce-scatter of {self}", own, _combine_reductions)
        if facts is None:
            group.require_same_reduction(settings)
        if is_due:
            group.reduce_grads(None, int(used, 16), settings, scope.reducer)
            with outside_autograd():
                scope.reducer.drain()
                group.grads.attach(int(used, 16))

    def zero_grads(self) -> None:
        """Drop all gradients: the sharded parameters', and those that are not reduced yet."""
        self.group.discard_grads()
        for param in self.group.params:
            param.sharded.grad = None


def _combine_reductions(ours: list, theirs: list) -> list:
    return [same_or_none(ours[0], theirs[0]), ours[1] or theirs[1], either_mask(ours[2], theirs[2])]
