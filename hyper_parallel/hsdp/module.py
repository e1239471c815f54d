"""The methods that `fully_shard` adds to a module. They are FSDP2's, with FSDP2's meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import nn
from torch.distributed import fsdp

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.all_reduce import AllReduceHook
from hyper_parallel.hsdp.comm.custom import CustomComm
from hyper_parallel.hsdp.comm.reducer import separate_group
from hyper_parallel.hsdp.hooks import held
from hyper_parallel.hsdp.hooks.backward import recover
from hyper_parallel.hsdp.hooks.forward import run_forward
from hyper_parallel.hsdp.state import HSDPState, UnshardHandle
from hyper_parallel.platform import Event, Stream

_Module = nn.Module if TYPE_CHECKING else object


class FSDPModule(compat.TorchFSDPModule, _Module):  # type: ignore[misc,valid-type]
    """A module that is, or is part of, a unit. Methods without `recurse` act on this unit alone."""

    _hsdp_state: HSDPState
    _unsharded_class: ClassVar[type[nn.Module]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a Sequential makes a new object of its class, which is no unit.
        return cls._unsharded_class(*args, **kwargs)

    # Unlike a pair of hooks, this surrounds a compiled forward, and cleans up after any exception.
    @partial(compat.disable_compiler, recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_forward(self._hsdp_state, self, super().__call__, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A sharded module cannot be copied or pickled. Copy it before, or use state_dict().")

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather and register the unsharded parameters. With `async_op`, return at once, with a handle."""
        return self._hsdp_state.unshard(async_op)

    def reshard(self) -> None:
        """Register the sharded parameters, and free the unsharded ones."""
        self._hsdp_state.shard()

    def reset_iter_state(self) -> None:
        """Reshard all units below, and drop their unreduced gradients. Not needed after an exception."""
        for state in self._states(recurse=True):
            recover(state)
            state._discard_grads()
            state.shard()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As `nn.Module.zero_grad`, and also drop gradients that were accumulated without being reduced."""
        for state in self._states(recurse=True):
            recover(state)
            state._discard_grads()
            state._register_shards_if_idle()
        super().zero_grad(set_to_none)

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While False, gradients accumulate on each rank, whole, and nothing is reduced."""
        for state in self._states(recurse):
            state.set_requires_grad_sync(requires_gradient_sync)
        held.between_backwards(self._hsdp_state)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While False, gradients are reduce-scattered, but not yet summed over replicas or put in `.grad`."""
        for state in self._states(recurse):
            state._settings.change_reduce(all_reduce=bool(requires_all_reduce))

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """While False, reductions that do not end in `.grad` may still be running when backward returns."""
        self._hsdp_state._root_scope.reducer.is_last_backward = bool(is_last_backward)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change `fully_shard`'s argument of that name."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"set_reshard_after_forward takes True or False, not {reshard_after_forward!r}.")
        for state in self._states(recurse):
            state._settings.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """While False, the next forward reuses the gathered weights, unless they have been updated."""
        for state in self._states(recurse):
            state._settings.reshard_after_backward = bool(reshard_after_backward)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """While False, backward gathers this unit only if it turns out to read a weight."""
        self._hsdp_state._settings.unshard_in_backward = bool(unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: Iterable[fsdp.FSDPModule]) -> None:
        """Gather these when this unit's forward begins, in place of the unit that came next last time."""
        self._hsdp_state._settings.forward_prefetch = list(map(state_of, modules))

    def set_modules_to_backward_prefetch(self, modules: Iterable[fsdp.FSDPModule]) -> None:
        """Gather these when this unit's backward begins, in place of the unit that ran before it."""
        self._hsdp_state._settings.backward_prefetch = list(map(state_of, modules))

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide this unit's summed gradients by `factor`, in place of the number of ranks."""
        if not math.isfinite(factor) or factor == 0:
            raise ValueError(f"The divide factor must be a finite number other than 0, not {factor!r}.")
        self._hsdp_state._settings.change_reduce(divisor=float(factor))

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """True requires, and False allows, that collectives only sum. Ours always only sum."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """While True, backward through a unit gives zeros, not None, to parameters that no rank used."""
        for state in self._states(recurse):
            state._settings.change_reduce(zeros_for_unused=bool(reduce_scatter_unused_params))

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        """Let this many units' reduce-scatters be in flight, each with its buffers."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(
                f"max_input_buffers must be a whole number of 1 or more, not {max_input_buffers!r}."
            )
        for state in self._states(recurse):
            state._settings.change_reduce(depth=max_input_buffers)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: Stream | None = None
    ) -> None:
        """Call `hook` on each flat buffer of reduced, divided gradients. It may change them in place."""
        self._hsdp_state._settings.all_reduce_hook = AllReduceHook(hook, stream)

    def set_post_optim_event(self, event: Event) -> None:
        """Make the next forward wait for `event`, recorded after the optimizer's step."""
        self._hsdp_state._settings.post_optim_event = event

    def set_schedule_replay(self, enabled: bool) -> None:
        """While False, ranks meet at each unit of a pass that has this unit, or one below it."""
        if not isinstance(enabled, bool):
            raise ValueError(f"set_schedule_replay takes True or False, not {enabled!r}.")
        for state in self._states(recurse=True):
            state._settings.schedule_replay = enabled

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gather this unit by calling `comm`, on buffers from its `allocate`."""
        state = self._hsdp_state
        if type(state._settings.reshard_after_forward) is int:
            raise ValueError(
                "With a number as reshard_after_forward, the regather is no all-gather, and would pass by "
                "a custom one. Use True or False."
            )
        state._settings.all_gather = CustomComm(comm, state._registry.context.platform)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Sum this unit's gradients over its shards by calling `comm`, on buffers from its `allocate`."""
        state = self._hsdp_state
        state._settings.change_reduce(custom=CustomComm(comm, state._registry.context.platform))

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Not offered."""
        _refuse("set_symm_mem_for_comm")

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Not offered: only False is accepted."""
        if enable:
            _refuse("set_allocate_memory_from_process_group_for_comm")

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Give reduce-scatters their own process group, so that they overlap with gathers. A collective."""
        for state in self._states(recurse):
            if enable:
                state._scope.agreement.meet(f"set_separate_reduce_scatter_group of {state}")
                groups = filter(None, (param.sharding.shard_group for param in state._params))
                state._process_groups.update(map(separate_group, groups))
            state._settings.change_reduce(separate_group=bool(enable))

    def _as_forward(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def as_forward(*args: Any, **kwargs: Any) -> Any:
            return run_forward(self._hsdp_state, self, method, args, kwargs)

        return as_forward

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super()._apply(*args, **kwargs)

    def _states(self, recurse: bool) -> list[HSDPState]:
        modules = self.modules() if recurse else [self]
        return [module._hsdp_state for module in modules if isinstance(module, FSDPModule)]


def state_of(module: object) -> HSDPState:
    if not isinstance(module, FSDPModule):
        raise ValueError(f"This {type(module).__name__} is not a unit. Call fully_shard on it first.")
    return module._hsdp_state


@cache
def sharded_class(original: type[nn.Module]) -> type:
    # The name stays, since libraries such as transformers look a model's class up by it.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (FSDPModule, original), {**names, "_unsharded_class": original})


def _refuse(method: str) -> NoReturn:
    raise NotImplementedError(
        f"{method} is not offered, since it needs NCCL's own memory. Remove the call, or allocate such "
        "memory in a comm for set_custom_all_gather and set_custom_reduce_scatter."
    )
