"""The methods that `fully_shard` adds to a module. They are FSDP2's, with FSDP2's meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import nn
from torch.distributed import fsdp

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.extensions import CustomComm
from hyper_parallel.hsdp.comm.reduce import AllReduceHook, separate_group
from hyper_parallel.hsdp.hooks import Unit, UnitForward
from hyper_parallel.hsdp.init import UNIT_ATTRIBUTE
from hyper_parallel.hsdp.interop import between_backwards
from hyper_parallel.hsdp.param_group import ParamGroup
from hyper_parallel.hsdp.state import UnshardHandle
from hyper_parallel.platform import Event, Stream

_Module = nn.Module if TYPE_CHECKING else object


class FSDPModule(compat.TorchFSDPModule, _Module):  # type: ignore[misc,valid-type]
    """The methods that `fully_shard` adds to a module. Those without `recurse` act on this unit alone."""

    _hsdp_unit: Unit
    _unsharded_class: ClassVar[type[nn.Module]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a Sequential makes a new object of its class, which is no unit.
        return cls._unsharded_class(*args, **kwargs)

    # Unlike a pair of hooks, this surrounds a compiled forward, and cleans up after any exception.
    @partial(compat.never_compiled, recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with UnitForward(self._hsdp_unit, self) as call:
            args, kwargs = call.pre_forward(args, kwargs)
            return call.post_forward(super().__call__(*args, **kwargs))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A sharded module cannot be copied or pickled. Copy it before fully_shard, or use state_dict()."
        )

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather and register the unsharded parameters. With `async_op`, return at once, with a handle."""
        self._hsdp_unit.model.recover()
        return self._hsdp_unit.state.unshard(async_op)

    def reshard(self) -> None:
        """Register the sharded parameters, and free the unsharded ones."""
        self._hsdp_unit.model.recover()
        self._hsdp_unit.group.reshard()

    def reset_iter_state(self) -> None:
        """Reshard this unit and nested ones, and drop their unreduced gradients.

        Unlike in FSDP2, this is not needed after an exception.
        """
        for group in self._hsdp_groups(recurse=True):
            group.discard_grads()
            group.reshard()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, including those that were accumulated without being reduced."""
        for group in self._hsdp_groups(recurse=True):
            group.discard_grads()
            group.register_shards_if_idle()
        super().zero_grad(set_to_none)

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """Turn gradient reduction on or off. While it is off, each rank accumulates whole gradients."""
        for group in self._hsdp_groups(recurse):
            group.settings.change_reduce(
                sync=bool(requires_gradient_sync), all_reduce=bool(requires_gradient_sync)
            )
        between_backwards(self._hsdp_unit)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Turn the replicas' all-reduce on or off. While off, sharded sums accumulate outside `.grad`."""
        for group in self._hsdp_groups(recurse):
            group.settings.change_reduce(all_reduce=bool(requires_all_reduce))

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Say whether backward is the step's last. If not, reductions that set no `.grad` may outlast it."""
        for group in self._hsdp_unit.model.groups:
            group.settings.is_last_backward = bool(is_last_backward)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Set whether the unsharded parameters are freed after forward, and gathered again for backward."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"set_reshard_after_forward takes True or False, not {reshard_after_forward!r}.")
        for group in self._hsdp_groups(recurse):
            group.settings.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """Set whether backward frees the whole weights. If not, forwards reuse them until an update."""
        for group in self._hsdp_groups(recurse):
            group.settings.reshard_after_backward = bool(reshard_after_backward)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Set whether backward always gathers this unit. If not, it does so only when it reads a weight."""
        self._hsdp_unit.group.settings.unshard_in_backward = bool(unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: Iterable[fsdp.FSDPModule]) -> None:
        """Prefetch `modules` when this unit's forward begins, in place of the recorded next unit."""
        self._hsdp_unit.group.settings.forward_prefetch = [unit_of(each).group for each in modules]

    def set_modules_to_backward_prefetch(self, modules: Iterable[fsdp.FSDPModule]) -> None:
        """Prefetch `modules` when this unit's backward begins, in place of the unit that ran before it."""
        self._hsdp_unit.group.settings.backward_prefetch = [unit_of(each).group for each in modules]

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide this unit's summed gradients by `factor`, in place of the number of ranks."""
        if not math.isfinite(factor) or factor == 0:
            raise ValueError(f"The divide factor must be a finite number other than 0, not {factor!r}.")
        self._hsdp_unit.group.settings.change_reduce(divisor=float(factor))

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Do nothing. FSDP2 has this switch, but our collectives always use a plain sum."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Set whether backward gives zeros, in place of None, to parameters that no rank used."""
        for group in self._hsdp_groups(recurse):
            group.settings.change_reduce(zeros_for_unused=bool(reduce_scatter_unused_params))

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        """Let this many units' reduce-scatters be in flight, each with its buffers."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(
                f"max_input_buffers must be a whole number of 1 or more, not {max_input_buffers!r}."
            )
        for group in self._hsdp_groups(recurse):
            group.settings.change_reduce(depth=max_input_buffers)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: Stream | None = None
    ) -> None:
        """Call `hook` on each flat buffer of reduced, divided gradients. It may change them in place."""
        self._hsdp_unit.group.settings.all_reduce_hook = AllReduceHook(hook, stream)

    def set_post_optim_event(self, event: Event) -> None:
        """Make the next forward wait for `event`, recorded after the optimizer's step."""
        self._hsdp_unit.group.settings.post_optim_event = event

    def set_schedule_replay(self, enabled: bool) -> None:
        """Turn replay on or off for passes through this unit or nested ones. Off, ranks meet at each unit."""
        if not isinstance(enabled, bool):
            raise ValueError(f"set_schedule_replay takes True or False, not {enabled!r}.")
        for group in self._hsdp_groups(recurse=True):
            group.settings.schedule_replay = enabled

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gather this unit by calling `comm`, on buffers from its `allocate`."""
        group = self._hsdp_unit.group
        if type(group.settings.reshard_after_forward) is int:
            raise ValueError(
                "A custom all-gather does not work with a number as reshard_after_forward, since backward "
                "then gathers by an all-to-all. Use True or False."
            )
        group.settings.all_gather = CustomComm(comm, group.scope.context.platform)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Sum this unit's gradients over its shards by calling `comm`, on buffers from its `allocate`."""
        group = self._hsdp_unit.group
        group.settings.change_reduce(custom=CustomComm(comm, group.scope.context.platform))

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Raise `NotImplementedError`, since NCCL's symmetric memory is not supported."""
        _refuse("set_symm_mem_for_comm")

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Accept False, and raise `NotImplementedError` for True, which needs NCCL's own allocator."""
        if enable:
            _refuse("set_allocate_memory_from_process_group_for_comm")

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Give reduce-scatters their own process group, to overlap with gathers. Every rank calls this."""
        for group in self._hsdp_groups(recurse):
            if enable:
                group.scope.agreement.meet(f"set_separate_reduce_scatter_group of {group}")
                shard_groups = filter(None, (param.sharding.shard_group for param in group.params))
                group.process_groups.update(map(separate_group, shard_groups))
            group.settings.change_reduce(separate_group=bool(enable))

    def _as_forward(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return as_forward(self, method)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super()._apply(*args, **kwargs)

    def _hsdp_groups(self, recurse: bool) -> list[ParamGroup]:
        self._hsdp_unit.model.recover()
        modules = self.modules() if recurse else [self]
        return [unit_of(module).group for module in modules if isinstance(module, FSDPModule)]


def unit_of(module: object) -> Unit:
    """Return the `Unit` that `fully_shard` attached to `module`."""
    if not isinstance(module, FSDPModule):
        raise ValueError(f"This {type(module).__name__} is not a unit. Call fully_shard on it first.")
    return vars(module)[UNIT_ATTRIBUTE]


def as_forward(module: FSDPModule, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `module`, so that it runs with the unit's weights in place."""

    @partial(compat.never_compiled, recursive=False)
    @wraps(method)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with UnitForward(unit_of(module), module) as call:
            args, kwargs = call.pre_forward(args, kwargs)
            return call.post_forward(method(*args, **kwargs))

    return forward


@contextmanager
def fixed_weights(model: FSDPModule) -> Iterator[None]:
    """Promise that no weight of `model` changes in this context.

    Under `shard_over_replicas`, its forwards then gather the shards from the replicas only once.
    """
    groups = unit_of(model).model.groups
    for group in groups:
        group.expire_working_copy()
    groups[0].settings.are_weights_fixed = True
    try:
        yield
    finally:
        groups[0].settings.are_weights_fixed = False


def become_sharded(module: nn.Module) -> None:
    """Give `module` a class that inherits from both `FSDPModule` and its own."""
    original: type = type(module)
    try:
        module.__class__ = _sharded_class(original, keeps_layout=False)
    except TypeError:
        # Python takes an object's layout from its first base, which for `(ABC, nn.Module)` differs from ours.
        module.__class__ = _sharded_class(original, keeps_layout=True)


@cache
def _sharded_class(original: type, keeps_layout: bool) -> Any:
    # The name stays, since libraries such as transformers look a model's class up by it.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    first = [type(original.__name__, (original,), names)] if keeps_layout else []
    return type(original.__name__, (*first, FSDPModule, original), {**names, "_unsharded_class": original})


def _refuse(method: str) -> NoReturn:
    raise NotImplementedError(
        f"{method} is not offered, since it needs NCCL's own memory. Remove the call, or allocate such "
        "memory in a comm for set_custom_all_gather and set_custom_reduce_scatter."
    )
