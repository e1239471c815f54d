"""A unit's parameters as a whole: keeping their buffers, flags and hooks in step with the sharded ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.agreement import digest
from hyper_parallel.hsdp.comm.all_gather import AllGather
from hyper_parallel.hsdp.comm.context import CommContext, outside_autograd
from hyper_parallel.hsdp.comm.extension import ExtendedBuffer, Extension, has_extension
from hyper_parallel.hsdp.comm.plan import ParamSpec
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.hsdp.placement import ranks_of
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy


class ParamGroup:
    def __init__(
        self, unit: int, params: list[ShardedParam], policy: MixedPrecisionPolicy, context: CommContext
    ) -> None:
        self.params = params
        self.meshes = list(dict.fromkeys(param.sharding.data_mesh for param in params))
        """That its gradients are reduced over."""
        self.by_ranks = _by_ranks(params)
        """For each set of ranks that share parameters, by a digest of it, a bit for each of those."""
        self.specs: tuple[ParamSpec, ...] = ()
        self.dtypes = ""
        """Of the shards. `to` can change them on one rank alone."""
        self.all_gather = AllGather(unit, (), (), context)
        self.trainable = 0
        """A bit for each parameter."""
        self.on_grad: Callable[[int, torch.Tensor], None] | None = None
        self._unit, self._policy, self._context = unit, policy, context
        self._hooked = 0
        self._unsharded_versions: list[int] = []
        self._lacks_unsharded = False
        """An all-gather extension makes its unsharded parameter only at the first gather."""

    def follow_modules(self) -> bool:
        """Take up what `to`, `to_empty` or `load_state_dict` put in the modules. True if anything was new."""
        return any([param.follow_module() for param in self.params])

    def current_specs(self) -> tuple[ParamSpec, ...]:
        for param in self.params:
            param.check_device()
        return tuple(
            replace(
                ParamSpec.under(self._policy, param.sharding.pack, param.local.dtype),
                mesh=self.meshes.index(param.sharding.data_mesh),
                is_extended=has_extension(param.local),
            )
            for param in self.params
        )

    def make_buffers(self, specs: tuple[ParamSpec, ...]) -> None:
        """And with them, new unsharded parameters."""
        with outside_autograd():
            self.all_gather = AllGather(self._unit, specs, self.params, self._context)
            for index, (param, spec) in enumerate(zip(self.params, specs, strict=True)):
                if spec.is_extended:
                    extension = Extension(param.slots[0][0], self._policy, spec.compute_dtype)
                    self.all_gather.extended[index] = ExtendedBuffer(
                        self._unit, param, extension, self._context
                    )
        self.specs, self.dtypes = specs, " ".join(str(spec.master_dtype) for spec in specs)
        self._hooked, self._unsharded_versions = 0, [0] * len(specs)
        self._lacks_unsharded = bool(self.all_gather.extended)

    def unpack(self) -> None:
        """After a gather."""
        self.all_gather.unpack()
        if self._lacks_unsharded:
            self._lacks_unsharded, self._unsharded_versions = False, self._current_unsharded_versions()
            self.follow_requires_grad()

    def follow_requires_grad(self) -> None:
        self.trainable = sum([param.follow_requires_grad() << at for at, param in enumerate(self.params)])
        if self.on_grad and (unhooked := self.trainable & ~self._hooked):
            for index, param in enumerate(self.params):
                if unhooked >> index & 1 and param.unsharded is not None:
                    param.unsharded.register_post_accumulate_grad_hook(partial(self.on_grad, index))
                    self._hooked |= 1 << index

    def versions(self) -> list[int]:
        """Grows with each in-place change of a sharded parameter, made through the DTensor or its shard."""
        return [compat.version(param.sharded) + compat.version(param.local) for param in self.params]

    def warn_of_lost_writes(self) -> None:
        if self._lacks_unsharded:
            return
        before, self._unsharded_versions = self._unsharded_versions, self._current_unsharded_versions()
        if before == self._unsharded_versions:
            return
        for param, old, new in zip(self.params, before, self._unsharded_versions, strict=True):
            if old != new:
                warnings.warn(
                    f"{param.name} was changed in place while unsharded, and resharding drops that change. "
                    "Change the sharded parameter instead.",
                    stacklevel=2,
                )

    def _current_unsharded_versions(self) -> list[int]:
        return [compat.version(param.unsharded) for param in self.params]  # type: ignore[arg-type]


def _by_ranks(params: list[ShardedParam]) -> dict[str, int]:
    names = {mesh: digest(sorted(ranks_of(mesh)))[:8] for mesh in {param.sharding.mesh for param in params}}
    masks = dict.fromkeys(names.values(), 0)
    for index, param in enumerate(params):
        masks[names[param.sharding.mesh]] |= 1 << index
    return masks
