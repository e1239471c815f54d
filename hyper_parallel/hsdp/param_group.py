"""A unit's parameters as a whole: keeping their buffers, flags and hooks in step with the sharded ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.all_gather import AllGather
from hyper_parallel.hsdp.comm.context import CommContext, outside_autograd
from hyper_parallel.hsdp.comm.plan import ParamSpec
from hyper_parallel.hsdp.param import ShardedParam
from hyper_parallel.hsdp.policies import MixedPrecisionPolicy


class ParamGroup:
    def __init__(
        self, unit: int, params: list[ShardedParam], policy: MixedPrecisionPolicy, context: CommContext
    ) -> None:
        self.params = params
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

    def follow_modules(self) -> bool:
        """Take up what `to`, `to_empty` or `load_state_dict` put in the modules. True if anything was new."""
        return any([param.follow_module() for param in self.params])

    def current_specs(self) -> tuple[ParamSpec, ...]:
        for param in self.params:
            param.check_device()
        return tuple(ParamSpec.under(self._policy, p.sharding.pack, p.local.dtype) for p in self.params)

    def make_buffers(self, specs: tuple[ParamSpec, ...]) -> None:
        """And with them, new unsharded parameters."""
        with outside_autograd():
            self.all_gather = AllGather(self._unit, specs, self.params, self._context)
        self.specs, self.dtypes = specs, " ".join(str(spec.master_dtype) for spec in specs)
        self._hooked, self._unsharded_versions = 0, [0] * len(specs)

    def follow_requires_grad(self) -> None:
        self.trainable = sum([param.follow_requires_grad() << at for at, param in enumerate(self.params)])
        if self.on_grad and (unhooked := self.trainable & ~self._hooked):
            for index, param in enumerate(self.params):
                if unhooked >> index & 1 and param.unsharded is not None:
                    param.unsharded.register_post_accumulate_grad_hook(partial(self.on_grad, index))
            self._hooked |= unhooked

    def versions(self) -> list[int]:
        """Grows with each in-place change of a sharded parameter, made through the DTensor or its shard."""
        return [compat.version(param.sharded) + compat.version(param.local) for param in self.params]

    def warn_of_lost_writes(self) -> None:
        before = self._unsharded_versions
        self._unsharded_versions = [compat.version(p.unsharded) for p in self.params]  # type: ignore[arg-type]
        if before == self._unsharded_versions:
            return
        for param, old, new in zip(self.params, before, self._unsharded_versions, strict=True):
            if old != new:
                warnings.warn(
                    f"{param.name} was changed in place while unsharded, and resharding drops that change. "
                    "Change the sharded parameter instead.",
                    stacklevel=2,
                )
